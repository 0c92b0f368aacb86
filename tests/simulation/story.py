"""One line of trace for each write."""

from gpulease.kube.api import EVENTS, LEASES, LEDGERS, PODS
from tests.simulation import books
from tests.simulation.books import status


def tell(change):
    body = change.new or change.old
    subject = f"{change.resource.plural} {books.name(body)} ({books.uid(body)} v{change.version})"
    if change.new is None:
        return f"{subject} deleted"
    if change.resource == EVENTS:
        return f"{subject} {body.get('reason')}: {body.get('message')}"
    if change.resource == LEDGERS:
        return f"{subject} {_difference(_ledger_facts(change.old), _ledger_facts(body))}"
    return f"{subject} {_difference(_facts(change.old, change.resource), _facts(body, change.resource))}"


def _facts(body, resource):
    if body is None:
        return {}
    state = {key: value for key, value in status(body).items() if key != "conditions" or resource != LEASES}
    facts = {**(body.get("spec") or {}), **state}
    if resource == PODS:
        facts |= {key.partition("/")[2]: value for key, value in body["metadata"]["annotations"].items()}
        facts["deleting"] = "deletionTimestamp" in body["metadata"]
    return facts


def _ledger_facts(ledger):
    facts = {**(ledger or {}).get("spec", {}), **{key: status(ledger).get(key) for key in ("closed", "refusals")}}
    for uuid, card in books.cards(ledger).items():
        facts[uuid] = f"{card['health']}, {card.get('usedMiB')} used, {card['unaccountedMiB']} unaccounted"
    for entry in (*status(ledger).get("grants", ()), *status(ledger).get("nominations", ())):
        rest = {key: value for key, value in entry.items() if key not in ("id", "holder", "devices", "grantedAt")}
        holder = entry["holder"]
        facts[entry["id"]] = f"{holder['namespace']}/{holder['name']} {holder['uid']} {books.devices(entry)} {rest}"
    return facts


def _difference(old, new):
    return ", ".join(f"{key}={new.get(key)}" for key in old | new if old.get(key) != new.get(key))
