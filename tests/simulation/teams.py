"""The teams' rules, worked out again from the stored JSON, and what must hold of them."""

import math
from collections import Counter
from fractions import Fraction

from gpulease.kube.api import LEASES, LEDGERS, TEAMS
from tests.simulation import books
from tests.simulation.books import status


def team_of(server, namespace):
    """Each team here has one namespace or two, by name or by the label that bears its own."""
    for team in server.all(TEAMS):
        labelled = team["spec"].get("namespaceSelector", {}).get("matchLabels", {}).values()
        if namespace in (*team["spec"].get("namespaces", ()), *labelled):
            return team
    return {"metadata": {"name": namespace}, "spec": {"gpus": []}}


def entry_of(team, model):
    matching = (each for each in team["spec"]["gpus"] if each.get("models", [""])[0] in model)
    return next(matching, {})


def cards(ledger, sizes):
    return sum(Fraction(mib, books.cards(ledger)[uuid]["memoryMiB"]) for uuid, mib in sizes.items())


def model_of(ledger):
    return next(iter(books.cards(ledger).values()))["model"]


def held(server, team):
    """Its grants by priority and then age, each with its entry and its cards."""
    found = [
        (grant, str(entry_of(team, model_of(ledger))), cards(ledger, books.devices(grant)))
        for ledger in server.all(LEDGERS)
        for grant in books.grants(ledger).values()
        if "reservation" not in grant and not grant.get("stranded")
        if books.name(team_of(server, grant["holder"]["namespace"])) == books.name(team)
    ]
    return sorted(found, key=lambda e: (-e[0].get("priority", 0), books.seconds(e[0]["grantedAt"]), e[0]["id"]))


def guaranteed(server, team):
    left, found = Counter({str(each): Fraction(each.get("guaranteed", 0)) for each in team["spec"]["gpus"]}), []
    wholes = {}
    for each in held(server, team):
        wholes.setdefault(each[0]["holder"]["uid"] if "gang" in each[0] else each[0]["id"], []).append(each)
    for parts in wholes.values():
        needs = sum((Counter({entry: amount}) for _, entry, amount in parts), Counter())
        if all(amount <= left[entry] for entry, amount in needs.items()):
            left.subtract(needs)
            found += parts
    return found


def borrowed_ids(server):
    teams = {books.name(team): team for team in (team_of(server, each) for each in books.NAMESPACES)}.values()
    every = {grant["id"] for team in teams for grant, *_ in held(server, team)}
    return every - {grant["id"] for team in teams for grant, *_ in guaranteed(server, team)}


def is_foreign(server, grant, namespace):
    names = {books.name(team_of(server, each)) for each in (namespace, grant["holder"]["namespace"])}
    return bool(server.all(TEAMS)) and len(names) > 1


def limit_left(server, namespace, ledger):
    entry = entry_of(team := team_of(server, namespace), model_of(ledger))
    return entry.get("limit", math.inf) - sum(amount for _, key, amount in held(server, team) if key == str(entry))


def guarantee_left(server, namespace, ledger):
    """For its lowest priority, and with every nomination counted, so never more than the product finds."""
    entry = entry_of(team := team_of(server, namespace), model_of(ledger))
    nominated = (
        cards(each, books.devices(nomination))
        for each in server.all(LEDGERS)
        for nomination in status(each).get("nominations", ())
        if "target" not in nomination
        and books.name(team_of(server, nomination["holder"]["namespace"])) == books.name(team)
    )
    taken = sum(amount for _, key, amount in guaranteed(server, team) if key == str(entry))
    return entry.get("guaranteed", 0) - taken - sum(nominated)


def complaints(world):
    server = world.server
    for team in server.all(TEAMS):
        limited = any("limit" in each for each in team["spec"]["gpus"])
        due = {grant["id"]: amount for grant, _, amount in held(server, team) if limited}
        charged = {key: sum(each.values()) / 10**6 for key, each in status(team).get("charges", {}).items()}
        if charged.keys() != due.keys() or any(abs(charged[key] - due[key]) > 1e-5 for key in due):
            yield "wrong charges", f"{books.name(team)} has {charged}, and {due} is due"
        reported = sum(float(each["used"]) for each in status(team).get("gpus", ()))
        if abs(reported - sum(amount for *_, amount in held(server, team))) > 0.02:
            yield "stale report", str(team)
    borrowed, grants = borrowed_ids(server) if server.all(TEAMS) else (), books.all_grants(server)
    for lease in (each for one in server.all(LEASES) for each in books.as_reservations(one) or [one]):
        grant, said = grants.get(status(lease).get("grantId")), status(lease).get("borrowed", False)
        if grant and books.size(grant) and said != (grant.get("reservation", grant["id"]) in borrowed):
            yield "stale lease", f"{books.name(lease)} says {status(lease)}, and {borrowed} are borrowed"
