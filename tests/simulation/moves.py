"""Movable pods and their controllers, and what must hold of their moves."""

import asyncio
from collections import Counter

from gpulease.kube.api import LEASES, LEDGERS, PODS
from tests.simulation import books
from tests.simulation.books import status


def moves_of(server):
    return [(ledger, move) for ledger in server.all(LEDGERS) for move in status(ledger).get("moves", ())]


class Controllers:
    """A ReplicaSet replaces a pod as it is told to stop, a StatefulSet once it is gone, and sometimes neither does."""

    def __init__(self, world, create):
        self.replacing = True
        self._world, self._create = world, create
        world.server.listeners.append(self._replace)

    def deploy(self):
        rng = self._world.rng
        kind, memory = rng.choice(("ReplicaSet", "ReplicaSet", "StatefulSet")), rng.choice((2048, 2048, 4096))
        wish = {"memory": f"{memory}Mi", "movable": "true", "policy": "spread"} | (
            {"park": "true", "yield-when-idle": "10s"} if rng.random() < 0.2 else {}
        )
        # A controller makes pods of one template.
        owner = {"kind": kind, "name": "movers", "uid": f"{kind}{memory}-{'park' in wish}", "controller": True}
        if sum("gpulease.io/movable" in pod["metadata"]["annotations"] for pod in self._world.server.all(PODS)) < 6:
            self._make(
                rng.choice(books.NAMESPACES), {f"gpulease.io/{key}": value for key, value in wish.items()}, owner
            )

    def _make(self, namespace, annotations, owner):
        labels, name = {"gpulease.io/managed": "true", "app": "server"}, f"mover-{self._world.server.version}"
        spec = {"containers": [{"name": "main"}]}
        self._create(
            PODS, "Pod", namespace, name, spec, annotations=annotations, labels=labels, ownerReferences=[owner]
        )

    def _replace(self, change):
        pod = change.old
        if change.resource != PODS or not pod or "gpulease.io/movable" not in pod["metadata"]["annotations"]:
            return
        (owner,) = pod["metadata"]["ownerReferences"]
        is_due = (
            change.new is None
            if owner["kind"] == "StatefulSet"
            else books.deleted(change.new) and not books.deleted(pod)
        )
        was_moved = any(move["pod"]["uid"] == books.uid(pod) for _, move in moves_of(self._world.server))
        if is_due and was_moved and self.replacing and self._world.rng.random() < 0.9:
            asked = {
                key: text for key, text in pod["metadata"]["annotations"].items() if key.startswith("gpulease.io/")
            }
            asyncio.get_running_loop().call_soon(self._make, pod["metadata"]["namespace"], asked, owner)


class Checks:
    """What must hold after every write."""

    def __init__(self, world):
        self._world, self._server = world, world.server
        self._may_have_lost_room = False  # with a ledger that was deleted
        world.server.listeners.append(self._check)

    def _check(self, change):
        if change.resource == LEDGERS and change.new is None:
            self._may_have_lost_room = True
        elif change.resource == LEDGERS and self._world.network.caller != "world":
            self._check_ledger(change.old, change.new)
        elif change.resource == PODS and change.new and books.deleted(change.new) and not books.deleted(change.old):
            self._check_eviction(change.new)

    def _check_ledger(self, old, new):
        for move in (move for move in status(new).get("moves", ()) if move not in status(old).get("moves", ())):
            self._world.seen["moves begun" if "begunAt" in move else "moves planned"] += "goneAt" not in move
            self._world.seen["moves to empty a node"] += (
                "waiter" not in move and "begunAt" in move and "goneAt" not in move
            )
            moved = books.all_grants(self._server).get(move["grantId"], {})
            if (
                "movedAt" in moved
                and "begunAt" not in move
                and books.seconds(move["createdAt"])
                < books.seconds(moved["movedAt"]) + self._world.settings.move_interval
            ):
                self._world.fail("moved again too soon", str(move))
        before, after = books.grants(old), books.grants(new)
        succeeded = {grant.get("succeeds") for grant in after.values()}
        kept = Counter()
        for move in (move for move in status(new).get("moves", ()) if move["grantId"] not in succeeded):
            kept.update(books.devices(move))
        self._world.seen["replacements given their room"] += sum(
            "succeeds" in after[key] for key in after.keys() - before.keys()
        )
        has_grown = books.taken(new) - books.taken(old)
        for uuid in has_grown.keys() & kept.keys() if not self._world.network.caller.startswith("agent") else ():
            if books.taken(new)[uuid] + kept[uuid] > books.cards(new)[uuid]["memoryMiB"]:
                self._world.fail("a replacement's room taken", f"on {uuid}")

    def _check_eviction(self, pod):
        leases = (
            lease for lease in self._server.all(LEASES) if lease["spec"].get("podRef", {}).get("uid") == books.uid(pod)
        )
        conditions = status(pod).get("conditions", ())
        is_moved = any(status(lease).get("reason") == "Moved" for lease in leases) and any(
            condition.get("reason") == "Moved" for condition in conditions
        )
        if is_moved and self._world.network.caller != "world" and not self._may_have_lost_room:
            has_room = any(
                move["pod"]["uid"] == books.uid(pod) and "begunAt" in move for _, move in moves_of(self._server)
            )
            is_replaced = any(
                grant.get("succeeds") == books.note(pod, "id") for grant in books.all_grants(self._server).values()
            )
            if not (has_room or is_replaced):
                self._world.fail("moved without room", books.name(pod))


def complaints(world):
    for _, move in moves_of(world.server):
        yield "leaked move", str(move)
    for ledger in world.server.all(LEDGERS):
        if "emptySince" in ledger["spec"]:
            yield "never emptied", books.name(ledger)
