"""What the operator watches: the cluster, the leases and the priority classes, indexed by holder."""

from typing import NamedTuple

from msgspec.structs import replace

from gpulease.kube.api import LEASES, PRIORITY_CLASSES, RESOURCE_QUOTAS, Api
from gpulease.kube.cache import Cache, Index, key_of
from gpulease.kube.cluster import Cluster
from gpulease.model.ask import Ask
from gpulease.model.demands import Load
from gpulease.model.labels import safe_label
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import LEASE, POD, Grant, Holder, Ledger
from gpulease.model.names import CONTROLLER_LABEL
from gpulease.model.pod import Pod
from gpulease.model.priority_class import ClassQuota, PriorityClass
from gpulease.model.times import Clock
from gpulease.rules.amending import growth_ask, real_holder, wants_room
from gpulease.rules.queue import class_objection, reservation_ask
from gpulease.settings import Settings
from gpulease_operator.decide.gang_wait import gang_ask
from gpulease_operator.decide.replacement import demand_at, yields_before


class Booking(NamedTuple):
    """A grant, and the node whose ledger it is in."""

    node: str
    grant: Grant


class OperatorCluster(Cluster):
    """A `Cluster` that also has the leases and the priority classes, and finds grants by id, holder and namespace."""

    def __init__(self, api: Api, settings: Settings, clock: Clock) -> None:
        super().__init__(api, settings, clock)
        self.leases = Cache(api, LEASES, Lease.from_json)
        self.priority_classes = Cache(api, PRIORITY_CLASSES, PriorityClass.from_json)
        self.class_quotas = Cache(api, RESOURCE_QUOTAS, ClassQuota.from_json)
        self.caches += [self.leases, self.priority_classes, self.class_quotas]
        self.pods_inside = Index(self.pods, _reservation_key, lambda pod: pod.uid)  # by `key_of` the reservation
        self._class_quotas_in = Index(self.class_quotas, lambda quota: quota.namespace, lambda quota: quota.name)
        self._leases_by_controller = Index(self.leases, _controller_key, lambda lease: lease.uid)
        self.bookings: dict[str, Booking] = {}  # by grant id
        self._bookings_of: dict[str, dict[str, Booking]] = {}  # by holder UID
        self._bookings_in: dict[str, dict[str, Booking]] = {}  # by namespace
        self._leases_of = Index(self.leases, lambda lease: lease.holder.uid, lambda lease: lease.name)
        self.ledgers.listen(self._index_grants)

        self.leases.listen(self._expect_members)

    def lease(self, holder: Holder) -> Lease | None:
        return next((lease for lease in self._leases_of[holder.uid] if lease.holder == holder), None)

    async def read_lease(self, holder: Holder) -> Lease | None:
        if known := self.lease(holder):
            await self.leases.read(known.name, known.namespace)
        elif holder.kind != POD:
            await self.leases.read(holder.name, holder.namespace)
        return self.lease(holder)

    def bookings_of(self, holder: Holder) -> list[Booking]:
        return list(self._bookings_of.get(holder.uid, {}).values())

    def bookings_in(self, namespace: str) -> list[Booking]:
        return list(self._bookings_in.get(namespace, {}).values())

    def is_down(self, node: str) -> bool:
        known = self.nodes.get(node)
        return known is None or not known.ready

    def is_set_aside(self, holder: Holder) -> bool:
        """Whether this build cannot read the holder, its lease, or the node where it has a grant or its nomination."""
        if not holder.uid:
            return key_of(holder.namespace, holder.name) in self.leases.set_aside
        if holder.uid in self.leases.set_aside.mentioned or holder.uid in self.pods.set_aside.mentioned:
            return True
        pod, lease = self.pod(holder), self.lease(holder)
        nodes = {pod.node} if pod and pod.node else set()
        if lease and not nodes and lease.phase is not Phase.ENDED:
            nodes = lease.nodes or {lease.status.get("nomination", {}).get("node", "")}
        if lease and lease.gang and lease.name in self.pods.set_aside.mentioned:
            return True
        return any(node in self.ledgers.set_aside or node in self.nodes.set_aside for node in nodes)

    def gang_holder(self, namespace: str, name: str) -> Holder:
        """It has no UID while the gang has no lease."""
        lease = self.leases.get(name, namespace)
        return lease.holder if lease and lease.gang else Holder(LEASE, namespace, name, "")

    def waiting_ask(self, holder: Holder) -> Ask | None:
        """The holder's request, if it is valid and waits for a grant. For a `growth_holder`, its wish to wake."""
        if (real := real_holder(holder)) != holder:
            return self._waking_ask(real)
        if holder.kind == POD:
            pod = self.pod(holder)
            if pod is None or not pod.waiting or (ask := pod.ask) is None:
                return None
            after_yield = self.clock() < demand_at(pod, self.yields_before(pod))
            return ask if after_yield == ask.after_yield else replace(ask, after_yield=after_yield)
        lease = self.lease(holder)
        if lease and lease.gang:
            members = self.members[key_of(lease.namespace, lease.name)]
            return gang_ask(lease, members, self.clock()) if lease.waiting else None
        if lease is None or not lease.waiting or self.class_objection(lease):
            return None
        return reservation_ask(lease, self.priority_classes.items)

    def _waking_ask(self, holder: Holder) -> Ask | None:
        pod, lease = self.pod(holder), self.lease(holder)
        if pod is None or pod.leaving or (lease and lease.phase is Phase.REVOKING):
            return None
        node, grant = self._bookings_of.get(holder.uid, {}).get(pod.grant_id) or ("", None)
        if grant is None or grant.parking is None or not wants_room(grant):
            return None
        ask = growth_ask(self.ledgers.items[node], grant, grant.parking.sizes, grant.parking.wake_at or 0)
        return ask and replace(ask, may_preempt=pod.may_preempt)

    def class_objection(self, lease: Lease) -> str:
        return class_objection(lease, self.priority_classes.items, self._class_quotas_in[lease.namespace])

    def yields_before(self, pod: Pod) -> int:
        if pod.yields or not (pod.controller and pod.waiting):
            return pod.yields
        siblings = self._leases_by_controller[key_of(pod.namespace, safe_label(pod.controller))]
        return yields_before(pod, siblings, lambda holder: self.pod(holder) is None)

    def _expect_members(self, old: Lease | None, new: Lease | None) -> None:
        """Until they are bound, only their gang's lease says where they will take CPU and RAM."""
        if old and old.gang:
            self.loads.expect(f"{old.uid}/placed", ())
        if new and new.gang and new.gang.start_by and new.phase is Phase.ACTIVE:
            pods = ((place.node, self.pod(place.occupant(new.namespace))) for place in new.gang.places)
            loads = (Load(0, pod.uid, node, pod.member.demands.amounts) for node, pod in pods if pod and pod.member)
            self.loads.expect(f"{new.uid}/placed", loads)

    def _index_grants(self, old: Ledger | None, new: Ledger | None) -> None:
        for grant in old.grants if old else ():
            self.bookings.pop(grant.id, None)
            _drop(self._bookings_of, grant.holder.uid, grant.id)
            _drop(self._bookings_in, grant.holder.namespace, grant.id)
        if new:
            for grant in new.grants:
                booking = self.bookings[grant.id] = Booking(new.name, grant)
                self._bookings_of.setdefault(grant.holder.uid, {})[grant.id] = booking
                self._bookings_in.setdefault(grant.holder.namespace, {})[grant.id] = booking


def _reservation_key(pod: Pod) -> str:
    return key_of(pod.namespace, pod.request.lease) if pod.request and pod.request.lease else ""


def _controller_key(lease: Lease) -> str:
    return key_of(lease.namespace, lease.labels.get(CONTROLLER_LABEL, ""))


def _drop(index: dict[str, dict[str, Booking]], group: str, grant_id: str) -> None:
    index.get(group, {}).pop(grant_id, None)
    if not index.get(group):
        index.pop(group, None)
