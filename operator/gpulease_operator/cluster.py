"""What the operator watches: the cluster, the leases and the priority classes, indexed by holder."""

from typing import NamedTuple

from msgspec.structs import replace

from gpulease.kube.api import PRIORITY_CLASSES, RESOURCE_QUOTAS, Api
from gpulease.kube.cache import Cache
from gpulease.kube.cluster import Cluster
from gpulease.kube.leases import LeaseCache
from gpulease.model.ask import Ask
from gpulease.model.grant import Grant
from gpulease.model.labels import safe_label
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import Ledger
from gpulease.model.names import CONTROLLER_LABEL
from gpulease.model.nomination import Nomination
from gpulease.model.pod import Pod
from gpulease.model.priority_class import ClassQuota, PriorityClass
from gpulease.model.shares import LEASE, POD, Holder
from gpulease.model.store import Index, key_of
from gpulease.model.times import Clock
from gpulease.planner.nominations import is_for
from gpulease.rules.asks import class_objection, further_ask, gang_ask, reservation_ask
from gpulease.rules.replacement import demand_at, yields_before
from gpulease.settings import Settings


class Booking(NamedTuple):
    """A grant, and the node whose ledger it is in."""

    node: str
    grant: Grant


class OperatorCluster(Cluster):
    """A `Cluster` that also has the leases and the priority classes, and finds grants by id, holder and namespace."""

    def __init__(self, api: Api, settings: Settings, clock: Clock) -> None:
        super().__init__(api, settings, clock)
        self.leases = LeaseCache(api)
        self.priority_classes = Cache(api, PRIORITY_CLASSES, PriorityClass.from_json)
        self.class_quotas = Cache(api, RESOURCE_QUOTAS, ClassQuota.from_json)
        self.caches += [self.leases.of_pods, self.leases.others, self.priority_classes, self.class_quotas]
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

    async def is_current(self, lease: Lease) -> bool:
        """Whether a live read finds this very version."""
        live = await self.read_lease(lease.holder)
        return live is not None and live.version == lease.version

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
            return self.leases.is_set_aside(key_of(holder.namespace, holder.name))
        if self.leases.is_mentioned_by_set_aside(holder.uid) or holder.uid in self.pods.set_aside.mentioned:
            return True
        pod, lease = self.pod(holder), self.lease(holder)
        nodes = {pod.node} if pod and pod.node else set()
        if lease and not nodes and lease.phase is not Phase.ENDED:
            nodes = lease.nodes or ({pin.node} if (pin := lease.status.nomination) else set())
        if lease and lease.gang and lease.name in self.pods.set_aside.mentioned:
            return True
        return any(node in self.ledgers.set_aside or node in self.nodes.set_aside for node in nodes)

    def gang_holder(self, namespace: str, name: str) -> Holder:
        """It has no UID while the gang has no lease."""
        lease = self.leases.get(name, namespace)
        return lease.holder if lease and lease.gang else Holder(LEASE, namespace, name, "")

    def waiting_ask(self, holder: Holder) -> Ask | None:
        """What the holder waits for, if that is valid: its grant, a growth, or the room to wake."""
        pod, lease = self.pod(holder) if holder.kind == POD else None, self.lease(holder)
        if pod and pod.waiting and (ask := pod.ask):
            after_yield = self.clock() < demand_at(pod, self.yields_before(pod))
            return ask if after_yield == ask.after_yield else replace(ask, after_yield=after_yield)
        if holder.kind != POD and lease and lease.waiting:
            if lease.gang:
                return gang_ask(lease, self.members[key_of(lease.namespace, lease.name)], self.clock())
            return None if self.class_objection(lease) else reservation_ask(lease, self.priority_classes.items)
        booking = self.committed_booking(holder)
        return booking and further_ask(self.ledgers.items[booking.node], booking.grant, lease, pod)

    def committed_booking(self, holder: Holder) -> Booking | None:
        """The grant that a pod or a reservation is committed to."""
        state = self.pod(holder) if holder.kind == POD else self.lease(holder)
        booking = self._bookings_of.get(holder.uid, {}).get(state.grant_id) if state else None
        return booking if state and booking and state.committed(booking.grant.id) else None

    def nominee_ask(self, nomination: Nomination) -> Ask | None:
        """The request that a nomination was made for, while that still waits."""
        ask = self.waiting_ask(nomination.holder)
        return ask if ask and is_for(nomination, ask) else None

    def is_being_granted(self, ask: Ask) -> bool:
        """Whether an attempt has booked room for it. A growth stops being a request as soon as it is booked."""
        return not ask.grows and ask.holder.uid in self._bookings_of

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
            loads = (pod.member.load_on(node) for node, pod in pods if pod and pod.member)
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
