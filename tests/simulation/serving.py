"""The rules for serving on parked pods, worked out again from the stored JSON: rights, turns and the serving label."""

import asyncio
from collections import Counter

from gpulease.kube.api import BUDGETS, LEDGERS, PODS, QUOTAS, TEAMS
from tests.simulation import books
from tests.simulation.loop import clock

LABEL = "gpulease.io/serving"
# The most that the simulated driver and the steps between add to one swap, once faults have stopped.
SWAP = 60


def parks(grant):
    parking = grant.get("parking")
    if parking is None or books.park_state(grant) == "Lost":
        return False
    return books.park_state(grant) != "Awake" or not {"obstacle", "failure"} & parking.keys()


def is_off_card(grant):
    return books.park_state(grant) == "Parked" and not books.size(grant)


def entitled(grant):
    """Memory and compute by card, once it is awake."""
    if not is_off_card(grant):
        return Counter(books.devices(grant)), Counter({d["uuid"]: d.get("compute", 0) for d in grant["devices"]})
    sizes = dict(zip(books.devices(grant), grant["parking"]["sizesMiB"], strict=True))
    return Counter(sizes), Counter(dict.fromkeys(sizes, grant["parking"].get("compute", 0)))


def kept_by_rights(world, ledger, priority, *, gives_way):
    """The most memory and compute that rights of return could keep from a request. The product may keep less."""
    memory, compute = Counter(), Counter()
    for grant in filter(parks, books.grants(ledger).values()):
        takes_turns = gives_way and world.settings.preemption and grant["parking"].get("mayPreempt", True)
        if world.server.all(TEAMS) or (grant.get("priority", 0) >= priority and not takes_turns):
            own_memory, own_compute = entitled(grant)
            memory, compute = memory + own_memory, compute + own_compute
    return memory, compute


def may_take_turn(world, nomination, victim, ledger):
    """Whether an equal that has not yielded may be a victim of this wake."""
    uid = nomination["holder"]["uid"].removesuffix("/growth")
    sleeper = next((grant for grant in books.grants(ledger).values() if grant["holder"]["uid"] == uid), {})
    if uid == nomination["holder"]["uid"] or "parking" not in victim or "wakeAt" not in sleeper.get("parking", ()):
        return False
    is_untouched = "id" not in victim["parking"] and not any(share.get("usedMiB") for share in victim["devices"])
    turn, now = world.settings.parking_turn, clock() + 2 * world.skew
    has_run = not parks(victim) or now >= books.seconds(victim["parking"].get("since", victim["grantedAt"])) + turn
    has_run |= "id" not in victim["parking"] and now >= books.seconds(victim["grantedAt"]) + turn
    return (is_untouched and parks(victim)) or (now >= books.seconds(sleeper["parking"]["wakeAt"]) + turn and has_run)


def siblings(server, pod):
    owners = pod["metadata"].get("ownerReferences")
    neighbours = (other for other in server.all(PODS) if other["metadata"]["namespace"] == pod["metadata"]["namespace"])
    return [other for other in neighbours if owners and other["metadata"].get("ownerReferences") == owners]


def serves(pod):
    return LABEL in pod["metadata"].get("labels", ())


class Checks:
    """What must hold after every write."""

    def __init__(self, world):
        self._world, self._server = world, world.server
        self._unlabelled = set()  # pod UIDs
        self._erased = set()  # nodes whose ledger was deleted
        world.server.listeners.append(self._check)

    def _check(self, change):
        if change.resource == PODS and change.old and change.new and serves(change.old) and not serves(change.new):
            self._check_unlabelled(change.new)
        elif change.resource == LEDGERS and change.new is None:
            self._erased.add(books.name(change.old))
        elif change.resource == LEDGERS and not self._world.network.caller.startswith("world"):
            before = books.grants(change.old)
            for key, grant in books.grants(change.new).items():
                if key in before and books.park_state(grant) != books.park_state(before[key]):
                    self._check_moved(grant)
                elif key not in before and not self._world.network.caller.startswith("agent"):
                    self._check_rights(grant, change.new)

    def _check_unlabelled(self, pod):
        self._world.seen["parked pods taken out of their Service"] += 1
        self._unlabelled.add(books.uid(pod))
        # Only a sibling that its owner has just deleted can leave them all without it.
        family = siblings(self._server, pod)
        if not any(map(serves, family)) and not self._has_lost_a_sibling(pod):
            self._world.fail("nobody serves", f"{books.name(pod)} was the last of its controller's with the label")

    def _has_lost_a_sibling(self, pod):
        gone = (change.old for change in self._server.history[PODS] if change.new is None)
        return any(
            serves(old) and old["metadata"].get("ownerReferences") == pod["metadata"].get("ownerReferences", 0)
            for old in gone
        )

    def _check_moved(self, grant):
        message, pod = grant["parking"].get("message", ""), books.holder_of(self._server, grant)
        if books.park_state(grant) == "Parking":
            self._world.seen["turns taken"] += message.startswith("Its turn is over")
            self._world.seen["pods parked ahead"] += message.startswith("Parked ahead")
        elif books.park_state(grant) == "Awake" and pod and books.uid(pod) in self._unlabelled and not serves(pod):
            self._world.fail("awake and out of its Service", books.name(pod))

    def _check_rights(self, grant, ledger):
        """Only where no account or team could have taken the right away, and nobody else has its room."""
        if "parking" in grant or "reservation" in grant or self._server.all(TEAMS):
            return
        grants, priority = books.grants(ledger).values(), grant.get("priority", 0)
        firm = [
            other
            for other in grants
            if "parking" not in other and "reservation" not in other and other.get("priority", 0) == priority
        ]
        for sleeper in filter(is_off_card, grants):
            pod, parking = books.holder_of(self._server, sleeper), sleeper["parking"]
            ever_limited = any(
                change.new["metadata"]["namespace"] == sleeper["holder"]["namespace"]
                for change in self._server.history.get(QUOTAS, ())
                if change.new
            )
            has_right = not (books.deleted(pod) or books.finished(pod) or parking.get("held") or ever_limited)
            if has_right and sleeper.get("priority", 0) == priority and self._world.settings.return_for > 10_000:
                taken = sum((Counter(books.devices(other)) for other in firm), entitled(sleeper)[0])
                shared = books.devices(grant).keys() & books.devices(sleeper).keys()
                if any(taken[uuid] > books.cards(ledger)[uuid]["memoryMiB"] for uuid in shared):
                    self._world.fail("right of return taken", f"{grant['id']} has the room of {sleeper['id']}")


async def await_wakes(world):
    """Once faults have stopped, each wake that waits with its right of return must be served within the bound."""
    since = {}
    waiting = {key for key, _ in _wakes_with_a_right(world)}
    while waiting:
        bounds = {key: bound for key, bound in _wakes_with_a_right(world) if key in waiting}
        waiting = set(bounds)
        for key, bound in bounds.items():
            first, longest = since.get(key, (clock(), 0))
            since[key] = first, max(longest, bound)
            if clock() > sum(since[key]):
                world.fail("wake past its bound", f"{key} has waited {clock() - first:.0f} s")
        await asyncio.sleep(5)


def _wakes_with_a_right(world):
    server = world.server
    if server.all(TEAMS) or server.all(BUDGETS) or not world.settings.preemption:
        return
    for ledger in server.all(LEDGERS):
        grants = [grant for grant in books.grants(ledger).values() if "reservation" not in grant]
        parkings = [grant["parking"] for grant in grants if "parking" in grant]
        copies = [(parking.get("parkMs", 0) * 1.4 + parking.get("restoreMs", 0)) / 1000 for parking in parkings]
        # An unmeasured pod is judged by a neighbour that may be an eighth of its size.
        hold = max(world.settings.parking_turn, 10 * 8 * max([*copies, 2]))
        for grant in filter(is_off_card, grants):
            parking, priority = grant["parking"], grant.get("priority", 0)
            if (
                "wakeAt" not in parking
                or not parking.get("mayPreempt", True)
                or server.list(QUOTAS, grant["holder"]["namespace"]).items
            ):
                continue
            firm = [other for other in grants if (other.get("priority", 0), not parks(other)) > (priority, False)]
            memory, compute = (sum(amounts, Counter()) for amounts in zip(*map(entitled, (grant, *firm)), strict=True))
            cards = books.cards(ledger)
            is_outranked = any(kept["priority"] > priority for kept in books.status(ledger).get("nominations", ()))
            if not is_outranked and all(
                memory[uuid] + cards[uuid]["unaccountedMiB"] <= cards[uuid]["memoryMiB"] and compute[uuid] <= 100
                for uuid in books.devices(grant)
            ):
                yield (grant["id"], parking["wakeAt"]), len(parkings) * (hold + SWAP)


def complaints(world):
    grants = books.all_grants(world.server)
    for pod in (pod for pod in world.server.all(PODS) if books.held_id(pod) in grants and books.needs_gpu(pod)):
        family = [other for other in siblings(world.server, pod) if books.held_id(other) in grants] or [pod]
        ready = [other for other in family if books.is_ready(other)]
        awake = [other for other in ready if not is_off_card(grants[books.held_id(other)])]
        if not is_off_card(grants[books.held_id(pod)]):
            if not serves(pod):
                yield "awake and out of its Service", books.name(pod)
        elif awake and serves(pod):
            yield "parked and in its Service", books.name(pod)
        elif ready and not awake and sum(map(serves, ready)) != 1:
            yield (
                "nobody serves",
                f"{sum(map(serves, ready))} of the parked siblings of {books.name(pod)} have the label",
            )
