"""What must hold once faults and users have stopped for a while. Each check yields (kind, detail)."""

import math
from collections import Counter

from gpulease.kube.api import BUDGETS, LEASES, LEDGERS, PODS, QUOTAS, TEAMS
from gpulease_device_plugin.machine import Mode
from tests.simulation import books, gangs, moves, serving, teams
from tests.simulation.books import status
from tests.simulation.driver import CHECKPOINTED, RUNNING
from tests.simulation.loop import clock
from tests.simulation.scheduler import offered_nodes
from tests.simulation.users import PRIORITIES


def complaints(world):
    for check in (
        _grants,
        _resizes,
        _parking,
        _charges,
        _waiters,
        _leases,
        _machines,
        teams.complaints,
        gangs.complaints,
        serving.complaints,
        moves.complaints,
    ):
        yield from check(world)


def _reservations(server):
    leases = [lease for lease in server.all(LEASES) if "podRef" not in lease["spec"]]
    return [each for lease in leases for each in books.as_reservations(lease) or [lease]]


def _grants(world):
    server = world.server
    grants = books.all_grants(server)
    held = {books.held_id(holder): holder for holder in (*server.all(PODS), *_reservations(server))}
    for key, grant in grants.items():
        if key not in held:
            yield "leaked grant", f"{key} of {grant['holder']}"
        elif grant.get("closing") or grant.get("stranded"):
            yield "stuck ending", f"{key} of {grant['holder']}"
    for key, holder in held.items():
        if key and key not in grants:
            yield "holder without a grant", f"{books.name(holder)} names {key}"
    waiting = {books.uid(waiter) for waiter in _waiting(server)}
    waiting |= {f"{grant['holder']['uid']}/growth" for grant in grants.values() if "wakeAt" in grant.get("parking", ())}
    for ledger in server.all(LEDGERS):
        for nomination in status(ledger).get("nominations", ()):
            if nomination["holder"]["uid"] not in waiting:
                yield "leaked nomination", f"{nomination['id']} of {nomination['holder']}"
        if refusals := status(ledger).get("refusals"):
            yield "leaked refusal", str(refusals)


def _resizes(world):
    server = world.server
    for lease in server.all(LEASES):
        ledger = server.find(LEDGERS, status(lease).get("node"))
        if (grant := books.grants(ledger).get(status(lease).get("grantId"))) is None:
            continue
        if books.park_state(grant) != "Awake":
            continue
        allowed, booked, inside = books.allowed(grant), books.devices(grant), grant.get("reservation")
        sandboxes = [
            each for each in world.hosts[books.name(ledger)].sandboxes.values() if each.grant_id == grant["id"]
        ]
        used = books.taken(ledger, grant["id"]) + sum((Counter(each.held) for each in sandboxes), Counter())
        if "targetMiB" in grant.get("amendment", ()) or any(
            booked[uuid] > max(allowed[uuid], used[uuid]) for uuid in booked
        ):
            yield "stuck resize", f"{grant} uses {used}"
        if any(each.limits not in (None, allowed) for each in sandboxes):
            yield "stale cap", str(grant)
        if elastic := grant.get("elastic"):
            for (uuid, mib), certain in zip(allowed.items(), elastic["certainMiB"], strict=True):
                if mib > max(certain, used[uuid] + 600):
                    yield "never trimmed", f"{grant} uses {used}"
            continue
        if "resizeTime" not in lease["spec"] or not lease["spec"]["memory"].endswith("Mi"):
            continue
        wanted, taken = books.mib(lease["spec"]["memory"]), books.taken(ledger, inside)
        taken.update(books.unaccounted(ledger) if not inside else ())
        for nomination in () if inside else status(ledger).get("nominations", ()):
            taken.update(books.devices(nomination))
        if not inside:
            taken += serving.kept_by_rights(world, ledger, grant.get("priority", 0), gives_way=serving.parks(grant))[0]
        sizes = books.allowed(books.grants(ledger)[inside]) if inside else world.hosts[books.name(ledger)].sizes
        more = {uuid: wanted - mib for uuid, mib in booked.items() if wanted > mib}
        affordable = inside or sum(more.values()) <= _quota_left(server, grant["holder"]["namespace"], leases=0)
        within_limit = teams.cards(ledger, more) <= teams.limit_left(server, grant["holder"]["namespace"], ledger)
        affordable = inside or (affordable and within_limit)
        fits = all(taken[uuid] + mib <= sizes[uuid] for uuid, mib in more.items()) and (affordable or not more)
        if set(allowed.values()) != {wanted} and fits and len(set(booked.values())) == 1:
            yield "stuck resize", f"{books.name(lease)} could have {wanted} MiB: {status(lease)}"


def _parking(world):
    """By now, whoever wanted to wake has woken, has met the deadline, or has no room."""
    for host in world.hosts.values():
        grants = books.grants(world.server.find(LEDGERS, host.name))
        for sandbox in host.sandboxes.values():
            grant = grants.get(sandbox.grant_id, {})
            parking, state = grant.get("parking", {}), books.park_state(grant)
            expected = {"Awake": (Mode.AWAKE, RUNNING), "Parked": (Mode.PARKED, CHECKPOINTED)}.get(state)
            if not expected or sandbox.mode is not expected[0] or set(sandbox.states.values()) - {expected[1]}:
                yield "left locked", f"{grant} is in mode {sandbox.mode.name} with {sandbox.states}"
            waits = "wakeAt" in parking or (host.driver.has_call(sandbox) and not parking.get("held"))
            must_wake = world.settings.wake_deadline < math.inf or _can_wake(world.server, host, grant)
            if state == "Parked" and ((waits and must_wake) or books.size(grant)):
                yield "never woken", str(grant)


def _can_wake(server, host, grant):
    if "sizesMiB" not in grant.get("parking", ()):
        return False
    ledger, namespace = server.find(LEDGERS, host.name), grant["holder"]["namespace"]
    sizes = dict(zip(books.devices(grant), grant["parking"]["sizesMiB"], strict=True))
    taken, compute = books.taken(ledger) + Counter(books.unaccounted(ledger)), books.taken(ledger, field="compute")
    has_room = all(
        taken[uuid] + mib <= host.sizes[uuid] and compute[uuid] + grant["parking"].get("compute", 0) <= 100
        for uuid, mib in sizes.items()
    )
    within_limit = teams.cards(ledger, sizes) <= teams.limit_left(server, namespace, ledger)
    affordable = within_limit and sum(sizes.values()) <= _quota_left(server, namespace, leases=0)
    return has_room and affordable and not status(ledger).get("nominations")


def _charges(world):
    outer = {key: grant for key, grant in books.all_grants(world.server).items() if "reservation" not in grant}
    for quota in world.server.all(QUOTAS):
        namespace = quota["metadata"]["namespace"]
        due = {key: books.size(grant) for key, grant in outer.items() if grant["holder"]["namespace"] == namespace}
        if (status(quota).get("charges"), status(quota).get("usedMiB")) != (due, sum(due.values())):
            yield "wrong charges", f"{books.name(quota)} has {status(quota)}, and {due} is due"


def _waiting(server):
    pods = [pod for pod in server.all(PODS) if not pod["spec"].get("nodeName")]
    return pods + [lease for lease in _reservations(server) if status(lease).get("phase", "Pending") == "Pending"]


def _waiters(world):
    for waiter in _waiting(world.server):
        if "gang" in waiter["spec"] or books.in_gang(waiter):
            continue
        if waiter["spec"].get("schedulingGates") or (waiter["kind"] == "Pod" and not books.needs_gpu(waiter)):
            yield "stuck waiter", f"{books.name(waiter)} was let go"
            continue
        for node in offered_nodes(world.server, waiter["spec"].get("nodeSelector")):
            if _fits(world, waiter, world.server.find(LEDGERS, node)):
                yield "stuck waiter", f"{waiter['kind']} {books.name(waiter)} would fit on {node}"
            if world.settings.preemption and _fits(world, waiter, _after_preemption(world.server, waiter, node)):
                yield "stuck waiter", f"{waiter['kind']} {books.name(waiter)} could preempt on {node}"

            if world.settings.preemption and _could_reclaim(world, waiter, world.server.find(LEDGERS, node)):
                yield "stuck waiter", f"{waiter['kind']} {books.name(waiter)} could reclaim on {node}"


def _could_reclaim(world, waiter, ledger):
    server = world.server
    namespace, borrowed = waiter["metadata"]["namespace"], teams.borrowed_ids(server)
    if not server.all(TEAMS) or waiter["spec"].get("preemptionPolicy") == "Never" or "lease" in _wish(waiter):
        return False
    if books.note(waiter, "after-yield"):
        return False
    staying = [
        grant
        for grant in books.grants(ledger).values()
        if grant["id"] not in borrowed
        or not teams.is_foreign(server, grant, namespace)
        or server.list(BUDGETS, grant["holder"]["namespace"]).items
    ]
    cleared = {**ledger, "status": {**status(ledger), "grants": staying}}
    return _fits(world, waiter, cleared, teams.guarantee_left(server, namespace, ledger))


def _after_preemption(server, waiter, node):
    ledger, spec = server.find(LEDGERS, node), waiter["spec"]
    if spec.get("preemptionPolicy") == "Never" or "lease" in _wish(waiter):
        return ledger
    priority = spec.get("priority", PRIORITIES.get(spec.get("priorityClassName"), 0))
    after_yield, borrowed = books.note(waiter, "after-yield"), teams.borrowed_ids(server)
    staying = [
        grant
        for grant in books.grants(ledger).values()
        if grant.get("priority", 0) >= priority + (books.has_yielded(grant) and not after_yield)
        or (teams.is_foreign(server, grant, waiter["metadata"]["namespace"]) and grant["id"] not in borrowed)
        or server.list(BUDGETS, grant["holder"]["namespace"]).items
    ]
    return {**ledger, "status": {**status(ledger), "grants": staying}}


def _wish(waiter):
    if waiter["kind"] != "Pod":
        return {**waiter["spec"], "models": (waiter["spec"].get("models") or [""])[0]}
    return {key.removeprefix("gpulease.io/"): value for key, value in waiter["metadata"]["annotations"].items()}


def _fits(world, waiter, ledger, most_cards=math.inf):
    server = world.server
    wish, namespace, cards = _wish(waiter), waiter["metadata"]["namespace"], books.cards(ledger)
    sizes, inside, count = {uuid: card["memoryMiB"] for uuid, card in cards.items()}, None, int(wish.get("gpus", 1))
    if "park" in wish and "park" not in status(ledger).get("features", ()):
        return False
    if "lease" in wish:
        inside = books.held_id(server.find(LEASES, wish["lease"], namespace))
        if inside not in books.grants(ledger):
            return False
        sizes = books.allowed(books.grants(ledger)[inside])
        count = 1 if "memory" in wish else len(sizes)
    memory, compute = books.taken(ledger, inside), books.taken(ledger, inside, "compute")
    memory.update(books.unaccounted(ledger) if not inside else ())
    for nomination in status(ledger).get("nominations", ()):
        if nomination["holder"]["uid"] != books.uid(waiter) and not inside:
            memory.update(books.devices(nomination))
            compute.update({device["uuid"]: device.get("compute", 0) for device in nomination["devices"]})
    if not inside:
        priority = waiter["spec"].get("priority", PRIORITIES.get(waiter["spec"].get("priorityClassName"), 0))
        stored = server.find(LEDGERS, books.name(ledger))
        kept = serving.kept_by_rights(world, stored, priority, gives_way="park" in wish)
        memory, compute = memory + kept[0], compute + kept[1]
    needs, most_cards = [], min(most_cards, teams.limit_left(server, namespace, ledger))
    for uuid, size in sizes.items():
        asked = wish.get("memory", "100%")
        need = size * int(asked[:-1]) // 100 if asked.endswith("%") else books.mib(asked)
        if wish.get("models", "") in cards[uuid]["model"] and need <= size - memory[uuid]:
            affordable = inside or count * teams.cards(ledger, {uuid: need}) <= most_cards
            needs += [need] * bool(affordable and compute[uuid] + int(wish.get("compute", 0)) <= 100)
    return len(needs) >= count and (inside or sum(sorted(needs)[:count]) <= _quota_left(server, namespace))


def _quota_left(server, namespace, leases=1):
    left = math.inf
    for quota in server.list(QUOTAS, namespace).items:
        charges = status(quota).get("charges", {})
        if len(charges) + leases > quota["spec"].get("leases", math.inf):
            return 0
        if "memory" in quota["spec"]:
            left = min(left, books.mib(quota["spec"]["memory"]) - sum(charges.values()))
    return left


def _leases(world):
    server = world.server
    pods = {books.uid(pod): pod for pod in server.all(PODS)}
    leases = {lease["spec"]["podRef"]["uid"]: lease for lease in server.all(LEASES) if "podRef" in lease["spec"]}
    for uid, pod in pods.items():
        if books.finished(pod) or not books.needs_gpu(pod):
            continue
        state, key = status(leases.get(uid)), books.held_id(pod)
        phase = "Parked" if books.park_state(books.all_grants(server).get(key, {})) == "Parked" else "Active"
        if (state.get("phase"), state.get("grantId"), state.get("node")) != (
            (phase, key, books.node_of(pod)) if key else ("Pending", None, None)
        ):
            yield "stale lease", f"{books.name(pod)} holds {key}, and its lease says {state}"
    for uid, lease in leases.items():
        if uid not in pods or books.finished(pods[uid]):
            yield "stale lease", f"{books.name(lease)} outlives its pod and its retention: {status(lease)}"
    for lease in server.all(LEASES):
        phase = status(lease).get("phase")
        if phase in (None, "Revoking") or status(lease)["reason"] in ("Scheduling", "WaitingForPreemption"):
            yield "stale lease", f"{books.name(lease)} says {status(lease)}"
        elif phase in ("Active", "Parked") and "ttl" in lease["spec"] and books.deadline(lease) < clock():
            yield "never expired", books.name(lease)


def _machines(world):
    for host in world.hosts.values():
        ledger = world.server.find(LEDGERS, host.name)
        # A pod that is adopted in the middle of a shrink can use more than its grant for good.
        grants = books.grants(ledger)
        booked = (
            (each.held, books.devices(grants.get(each.grant_id, {"devices": []}))) for each in host.sandboxes.values()
        )
        beyond = sum((Counter(held) - Counter(devices) for held, devices in booked), Counter())
        usable = [
            uuid
            for uuid, card in books.cards(ledger).items()
            if books.is_open(ledger, uuid) and card["unaccountedMiB"] <= beyond[uuid]
        ]
        if usable != list(host.sizes):
            yield "cards out of use", f"{host.name} publishes {status(ledger)}"
        yield from host.tester.complaints()
        for sandbox in host.sandboxes.values():
            if not sandbox.grant_id:
                yield "stuck at the gate", books.name(sandbox.pod)
