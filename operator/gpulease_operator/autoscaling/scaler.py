"""Keeps the placeholder pods in step with the waiters. `planner.scaling` counts the nodes."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.kube.api import NODES, PODS, Resource
from gpulease.kube.cache import Cache
from gpulease.kube.errors import ApiError, Conflict, NotFound, Throttled, Unavailable
from gpulease.model import names
from gpulease.model.account import Headroom
from gpulease.model.ask import Ask
from gpulease.model.card import SELF_TESTING, Health
from gpulease.model.demands import placement_objection
from gpulease.model.ledger import Ledger
from gpulease.model.names import Json
from gpulease.model.node import Node
from gpulease.model.nomination import NominationReason
from gpulease.model.pod import Pod
from gpulease.model.shape import Shape
from gpulease.planner.scaling import ScalingPlan, empty_site, turn_of_doubtful
from gpulease.planner.seating import Site
from gpulease.rules.ranking import queue_key
from gpulease.rules.room import room_of
from gpulease.wakeup import Wakeup
from gpulease_operator.autoscaling.node_marks import NodeMarks
from gpulease_operator.autoscaling.placeholders import UNSCHEDULABLE, placeholders
from gpulease_operator.cluster import OperatorCluster

log = logging.getLogger(__name__)

_CONFIG_MAPS = Resource("", "v1", "configmaps", True)
# The chart makes it only while autoscaling is on, so Kubernetes removes the placeholders when that is turned off.
_OWNER = "gpulease-autoscaling"
_SHORTEST_REST, _LONGEST_REST, _REST_FACTOR = 0.5, 10.0, 10


class _Placeholder(NamedTuple):
    version: int
    name: str
    uid: str
    seen_by_autoscaler: bool

    @classmethod
    def from_json(cls, body: Json) -> "_Placeholder":
        metadata, has_condition = body["metadata"], bool(body.get("status", {}).get("conditions"))
        return cls(int(metadata["resourceVersion"]), metadata["name"], metadata["uid"], has_condition)


class Scaling:
    """It keeps nothing that matters in memory: each pass works out all that is wanted, and removes the rest."""

    def __init__(self, cluster: OperatorCluster, marks: NodeMarks) -> None:
        self._marks = marks
        self._cluster, self._api, self._settings = cluster, cluster.api, cluster.settings
        self._shapes = [Shape.from_json(written) for written in cluster.settings.node_shapes]
        own = f"metadata.namespace={cluster.settings.own_namespace}"
        self._placeholders = Cache(
            cluster.api, PODS, _Placeholder.from_json, labels=names.PLACEHOLDER_LABEL, fields=own
        )
        self._wanted_before: set[str] = set()
        self._due = Wakeup()

    async def run(self) -> None:
        if not self._settings.autoscaler:
            return
        cluster = self._cluster
        cluster.loads.need()
        cluster.pods.listen(self._pod_changed)
        for cache in (
            self._placeholders,
            cluster.leases,
            cluster.ledgers,
            cluster.nodes,
            cluster.quotas,
            cluster.teams,
        ):
            cache.listen(self._due.set)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._placeholders.run())
            await self._placeholders.synced.wait()
            while True:
                started = cluster.clock()
                await self._try_to_reconcile()
                worked = cluster.clock() - started
                await asyncio.sleep(min(max(_SHORTEST_REST, _REST_FACTOR * worked), _LONGEST_REST))
                await self._due.wait(self._settings.sweep_interval)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if any(pod and pod.waiting for pod in (old, new)):
            self._due.set()

    async def _try_to_reconcile(self) -> None:
        try:
            if self._cluster.current and self._cluster.loads.known:
                await self._reconcile()
            else:
                self._due.set()
        except ApiError as error:
            log.warning("the autoscaler's placeholders are not current: %s", error)
            self._due.set()
        except Exception:  # a bug; one odd pod must not stop the operator
            log.exception("planning for the autoscaler failed")

    async def _reconcile(self) -> None:
        nodes = list(self._cluster.nodes.values())
        plan = await self._plan(nodes)
        wanted = placeholders(plan.new_nodes.values(), nodes, self._settings)
        for stale in [placeholder for placeholder in self._placeholders.values() if placeholder.name not in wanted]:
            with contextlib.suppress(NotFound, Conflict):
                await self._api.delete(PODS, stale.name, self._settings.own_namespace, uid=stale.uid)
        of_shapes = [node for node in nodes if any(shape.has(node) for shape in self._shapes)]
        self._marks.count_on({node.name for node in of_shapes} & plan.counted_on)
        # Only now. Until a new node is labelled as counted, one placeholder seems to fit on it, and causes no other.
        for node in of_shapes if self._settings.autoscaler == names.KARPENTER else ():
            if names.COUNTED_LABEL not in node.labels:
                with contextlib.suppress(NotFound):
                    await self._api.patch(
                        NODES, node.name, None, {"metadata": {"labels": {names.COUNTED_LABEL: "true"}}}
                    )
        # What is wanted only once may come from caches that disagree, or from a waiter that is about to preempt.
        lasting, self._wanted_before = wanted.keys() & self._wanted_before, set(wanted)
        if lasting != wanted.keys():
            self._due.set()
        for name in sorted(lasting):
            try:
                await self._show(wanted[name])
            except (Unavailable, Throttled):
                raise
            except ApiError as refusal:  # what one waiter asks for must not cost the others their nodes
                log.warning("the placeholder %s is refused: %s", name, refusal)

    async def _show(self, pod: Json) -> None:
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        if (known := self._placeholders.get(name, namespace)) is None:
            uid = (await self._api.get(_CONFIG_MAPS, _OWNER, namespace))["metadata"]["uid"]
            pod["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": "ConfigMap", "name": _OWNER, "uid": uid}]
            with contextlib.suppress(Conflict):
                await self._api.create(PODS, pod)
        if not (known and known.seen_by_autoscaler):
            with contextlib.suppress(NotFound):
                await self._api.patch(PODS, name, namespace, {"status": {"conditions": [UNSCHEDULABLE]}}, sub="status")

    async def _plan(self, nodes: Sequence[Node]) -> ScalingPlan:
        asks = sorted(self._waiting(), key=lambda ask: (queue_key(ask), ask.holder.uid))[: self._settings.max_waiters]
        resources = {name for ask in asks for member in ask.members for name, _ in member.demands.amounts}
        shapes = [self._as_it_is(shape, nodes) for shape in self._shapes] if asks else []
        planned = {ask.holder.uid for ask in asks}
        sites = [self._site(node, shapes, resources, planned) for node in nodes] if asks else []
        plan = ScalingPlan(sorted(filter(None, sites), key=lambda site: site.room.free_mib), shapes, resources)
        left: dict[str, Headroom] = {}
        now = self._cluster.clock()
        doubtful = []
        for ask in asks:
            if ask.holder.namespace not in left:
                left[ask.holder.namespace] = replace(self._cluster.headroom(ask), guarantee=None)
            if not plan.add(ask.members, left[ask.holder.namespace]):
                doubtful.append(ask)
            await asyncio.sleep(0)
        plan.allow_doubtful_wishes()
        for ask in sorted(doubtful, key=lambda ask: turn_of_doubtful(ask, self._settings.node_startup_timeout, now)):
            plan.add(ask.members, left[ask.holder.namespace])
            await asyncio.sleep(0)
        return plan

    def _waiting(self) -> Iterator[Ask]:
        """A gated pod has not been refused, and a gang with one has no ask."""
        cluster = self._cluster
        pods = (pod.holder for pod in cluster.pods.values() if pod.waiting and pod.refused)
        leases = (
            lease.holder
            for lease in cluster.leases.values()
            if lease.is_reservation and lease.waiting and lease.reason and not placement_objection(lease.demands)
        )
        for holder in (*pods, *leases):
            nominations = cluster.nominations.get(holder.uid, {}).values()
            preempts = any(nomination.reason is NominationReason.PREEMPTION for nomination in nominations)
            ask = None if preempts or cluster.bookings_of(holder) else cluster.waiting_ask(holder)
            if ask and not (ask.request.lease or ask.after_yield):
                yield ask

    def _as_it_is(self, shape: Shape, nodes: Sequence[Node]) -> Shape:
        """A live node's cards replace what the admin wrote, or a wrong size would call for one node after another."""
        own = [node for node in nodes if shape.has(node)]
        ledgers = (self._cluster.ledgers.get(node.name) for node in sorted(own, key=lambda node: -node.created_at))
        seen = ([card for card in ledger.cards if card.health is not Health.EXCLUDED] for ledger in ledgers if ledger)
        live = next((cards for cards in seen if len(cards) >= len(shape.cards)), shape.cards)
        cards = (replace(card, uuid=f"new-{card.index}", unaccounted_mib=0, health=Health.HEALTHY) for card in live)
        features = self._features_of_new_node(shape, own)
        return replace(shape, cards=tuple(cards), max_nodes=shape.max_nodes - len(own), features=features)

    def _features_of_new_node(self, shape: Shape, own: Sequence[Node]) -> tuple[str, ...]:
        """A new node is expected to pass its self-test, unless all of the shape's nodes that have started lack that."""
        ledgers = ((node, self._cluster.ledgers.get(node.name) or Ledger(node.name)) for node in own)
        started = [ledger for node, ledger in ledgers if ledger.cards and not self._is_starting(node, ledger)]
        return tuple(
            feature
            for feature in shape.features
            if (feature != names.PARK_FEATURE or self._settings.parking_enabled)
            and (not started or any(feature in ledger.features for ledger in started))
        )

    def _is_starting(self, node: Node, ledger: Ledger) -> bool:
        return self._cluster.clock() < node.created_at + self._settings.node_startup_timeout and not ledger.grants

    def _site(self, node: Node, shapes: Sequence[Shape], resources: set[str], planned: set[str]) -> Site | None:
        """The plan seats its waiters afresh, so the room that is kept for them counts as free."""
        cluster = self._cluster
        ledger = cluster.ledgers.get(node.name) or Ledger(node.name)
        is_starting = self._is_starting(node, ledger)
        shut = node.cordoned or ledger.cordon.node or ledger.drain.node
        if (
            is_starting
            and not shut
            and (shape := next((candidate for candidate in shapes if candidate.has(node)), None))
        ):
            return empty_site(shape, shape.new_node(node.name, node.labels), resources)
        if ledger.closed == SELF_TESTING:  # it opens in a moment, so its waiters call for no other node
            ledger = replace(ledger, closed="", features=(names.CAP_FEATURE, names.PARK_FEATURE))
        others = (other for other in ledger.nominations if not other.target and other.holder.uid not in planned)
        kept = [share for other in others for share in other.devices]
        room = room_of(ledger.without_self_test_booking(), kept, usable=node.usable)
        return Site(node, room, cluster.loads.free(node, resources, (), ()), frozenset()) if node.ready else None
