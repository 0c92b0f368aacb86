"""Which change in the cluster calls for which reconcile, and how urgently."""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from gpulease.model.account import Account, AccountKey
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import Ledger
from gpulease.model.names import ENABLED_LABEL
from gpulease.model.node import Node
from gpulease.model.pod import Pod
from gpulease.model.priority_class import ClassQuota
from gpulease.model.shares import LEASE, Holder
from gpulease.rules.expiry import warning_time
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.work import WorkQueue

# This many pods created, bound or first refused within this many seconds are a burst.
_BURST_PODS = 12
_BURST_TIME = 1.0
# Changes to one namespace's charges that come this close together are swept together.
_SWEEP_GATHER = 0.05
# And so are changes to one gang's members.
_MEMBERS_GATHER = 0.05


class Bursts:
    """Tells whether pods are being created, bound or refused so fast that keeping their leases current should wait."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self._clock = cluster.clock
        self._times: deque[float] = deque(maxlen=_BURST_PODS)
        cluster.pods.listen(self._pod_changed)

    def in_progress(self) -> bool:
        return len(self._times) == _BURST_PODS and self._clock() - self._times[0] < _BURST_TIME

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and (old is None or old.node != new.node or (new.refused and not old.refused)):
            self._times.append(self._clock())


class Triggers:
    """Listens to the caches, and puts on the work queues what each change concerns."""

    def __init__(
        self,
        cluster: OperatorCluster,
        holders: WorkQueue[Holder],
        accounts: WorkQueue[AccountKey],
        ledgers: WorkQueue[str],
    ) -> None:
        self._cluster, self._holders, self._accounts, self._ledgers = cluster, holders, accounts, ledgers
        self._pending: dict[Holder, None] = {}  # reservations
        self._gangs: dict[Holder, set[str]] = {}  # with the nodes of their places
        cluster.pods.listen(self._pod_changed)
        cluster.leases.listen(self._lease_changed)
        cluster.ledgers.listen(self._ledger_changed)
        cluster.nodes.listen(self._node_changed)
        cluster.quotas.listen(self._account_changed)
        cluster.teams.listen(self._account_changed)
        cluster.standings.on_new_terms.append(self._sweep_teams)
        cluster.priority_classes.listen(lambda old, new: self._enqueue(self._pending))

        cluster.class_quotas.listen(self._class_quota_changed)

    def resync(self) -> None:
        cluster = self._cluster
        pods, leases = (
            (pod.holder for pod in cluster.pods.values()),
            (lease.holder for lease in cluster.leases.values()),
        )
        for holder in (*pods, *leases, *(booking.grant.holder for booking in cluster.bookings.values())):
            self._holders.add_deferred(holder)
        self._enqueue(
            cluster.gang_holder(pod.namespace, pod.member.gang) for pod in cluster.pods.values() if pod.member
        )
        for ledger in cluster.ledgers.values():
            self._enqueue(nomination.holder for nomination in ledger.nominations)

    def _enqueue(self, holders: Iterable[Holder]) -> None:
        for holder in holders:
            self._holders.add(holder)

    def _enqueue_by_urgency(self, holder: Holder) -> None:
        urgent = holder.kind == LEASE or holder.uid in self._cluster.nominations
        (self._holders.add if urgent else self._holders.add_deferred)(holder)

    def _sweep(self, namespace: str) -> None:
        for account in self._cluster.accounts_of(namespace):
            self._accounts.add_at(account.key, self._cluster.clock() + _SWEEP_GATHER)

    def sweep_accounts(self) -> None:
        for quota in self._cluster.quotas.values():
            self._accounts.add(quota.key)
        self._sweep_teams()

    def _sweep_teams(self) -> None:
        for team in self._cluster.teams.values():
            self._accounts.add(team.key)

    def _account_changed(self, old: Account | None, new: Account | None) -> None:
        if (account := new or old) and (new is None or (new.has_limit and not new.swept)):
            self._accounts.add(account.key)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (old, new)):
            self._enqueue_by_urgency(pod.holder)
            if pod.member:
                gang = self._cluster.gang_holder(pod.namespace, pod.member.gang)
                self._holders.add_at(gang, self._cluster.clock() + _MEMBERS_GATHER)
        if old and (new is None or (new.uid, new.deleting, new.finished) != (old.uid, old.deleting, old.finished)):
            self._sweep(old.namespace)
            self._enqueue_reservation_of(old.holder)
            if old.node and (self._cluster.is_down(old.node) or (old.request and old.request.park)):
                self._holders.add(old.holder)

    def _lease_changed(self, old: Lease | None, new: Lease | None) -> None:
        if old:
            self._pending.pop(old.holder, None)
            self._gangs.pop(old.holder, None)
            self._enqueue_by_urgency(old.holder)
            if old.gang and new is None:
                self._holders.add(self._cluster.gang_holder(old.namespace, old.name))
        if new:
            self._enqueue_by_urgency(new.holder)
            if old and old.generation != new.generation:  # somebody waits for the answer
                self._holders.add(new.holder)
            self._enqueue_reservation_of(new.holder)
            if new.gang:
                self._gangs[new.holder] = new.nodes
            if new.is_reservation and new.phase is Phase.PENDING:
                self._pending[new.holder] = None
            if pin := new.status.nomination:
                nodes = self._cluster.nominations.get(new.uid, ()) if new.gang else [pin.node]
                for ledger in filter(None, map(self._cluster.ledgers.get, nodes)):
                    self._enqueue_victims(ledger, ledger)

    def _enqueue_reservation_of(self, holder: Holder) -> None:
        for _, grant in self._cluster.bookings_of(holder):
            if outer := self._cluster.bookings.get(grant.reservation):
                self._holders.add(outer.grant.holder)

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        name = next(ledger.name for ledger in (new, old) if ledger)
        before, after = old or Ledger(name), new or Ledger(name)
        if old is None or new is None:
            self._ledgers.add(name)
            if len(self._cluster.ledgers.items) <= 1:
                self._enqueue(self._pending)
        if _card_wide_causes(before) != _card_wide_causes(after):
            self._enqueue(grant.holder for grant in (*before.grants, *after.grants))
            self._enqueue(refusal.holder for refusal in after.refusals)
            self._enqueue(holder for holder, nodes in self._gangs.items() if name in nodes)
        if before.moves != after.moves:
            for move in (*before.moves, *after.moves):
                self._enqueue(filter(None, (move.pod, move.waiter)))
        if before.parked != after.parked:  # a pod that cannot be parked is warned if it has a parked one's room
            self._enqueue(grant.holder for grant in after.grants if grant.parking and not grant.parks)
        if before.nominations != after.nominations:
            self._enqueue_victims_of_gangs(after)
        for ledger in (before, after):
            self._enqueue(nomination.holder for nomination in ledger.nominations)
            self._enqueue_victims(ledger, after)
        known = {grant.id: grant for grant in before.grants}
        for grant in after.grants:
            if (earlier := known.pop(grant.id, None)) != grant:
                self._grant_changed(earlier, grant, after)
        for grant in known.values():
            self._enqueue_by_urgency(grant.holder)
            self._sweep(grant.holder.namespace)
            if outer := after.grant(grant.reservation):
                self._holders.add(outer.holder)

    def _enqueue_victims_of_gangs(self, ledger: Ledger) -> None:
        """Nobody stops for a gang until its last part is seen, so that part concerns the victims of all."""
        for part in (nomination for nomination in ledger.nominations if nomination.parts):
            if len(nodes := self._cluster.nominations[part.holder.uid]) >= part.parts:
                for other in map(self._cluster.ledgers.items.__getitem__, nodes):
                    self._enqueue_victims(other, other)

    def _enqueue_victims(self, naming: Ledger, current: Ledger) -> None:
        victims = {victim for nomination in naming.nominations for victim in nomination.victims}
        self._enqueue(grant.holder for grant in current.grants if grant.id in victims or grant.reservation in victims)

    def _grant_changed(self, old: Grant | None, new: Grant, ledger: Ledger) -> None:
        self._enqueue_by_urgency(new.holder)
        if new.expires_at is not None:
            # After a renewal this is more than the ttl, so the reconcile comes early and sets the exact time itself.
            ttl = new.expires_at - new.granted_at
            self._holders.add_at(new.holder, warning_time(new.expires_at, ttl, self._cluster.settings.expiry_warning))
        if (new.over_since, new.bypassed_since) != ((old.over_since, old.bypassed_since) if old else (None, None)):
            self._holders.add(new.holder)
        if new.amendment != (old and old.amendment) or (
            old and (new.parking, new.elastic) != (old.parking, old.elastic)
        ):
            self._holders.add(new.holder)
        if old and (old.booked, old.amendment) != (new.booked, new.amendment):
            self._sweep(new.holder.namespace)
        if old and new.reservation != old.reservation:
            self._holders.add(new.holder)
        if new.closing != (old.closing if old else ""):
            if new.orphaned and (heir := self._cluster.leases.get(new.holder.name, new.holder.namespace)):
                self._holders.add(heir.holder)
            self._enqueue(inner.holder for inner in ledger.inside(new.id))
        if new.stranded != bool(old and old.stranded):
            self._sweep(new.holder.namespace)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        name = next(node.name for node in (new, old) if node)
        if old is None or new is None or _offer(old) != _offer(new):
            self._enqueue(self._pending)
        if old is None or new is None or (old.down_since, old.usable) != (new.down_since, new.usable):
            self._ledgers.add(name)
            if self._cluster.ready:
                self._enqueue_all_on(name)

        elif (old.cordoned, old.labels.get(ENABLED_LABEL)) != (new.cordoned, new.labels.get(ENABLED_LABEL)):
            self._enqueue_all_on(name)

    def _enqueue_all_on(self, node: str) -> None:
        self._enqueue(holder for holder, nodes in self._gangs.items() if node in nodes)
        ledger = self._cluster.ledgers.get(node)
        if ledger and ledger.cards:
            self._enqueue(grant.holder for grant in ledger.grants)
            self._enqueue(nomination.holder for nomination in ledger.nominations)
        else:  # its holders are in no ledger
            self._enqueue(pod.holder for pod in self._cluster.pods.values() if pod.node == node)
            self._enqueue(
                lease.holder for lease in self._cluster.leases.values() if lease.has_grant and lease.node == node
            )

    def _class_quota_changed(self, old: ClassQuota | None, new: ClassQuota | None) -> None:
        if (quota := new or old) and not (old and new and replace(old, version=new.version) == new):
            self._enqueue(holder for holder in self._pending if holder.namespace == quota.namespace)


def _offer(node: Node) -> object:
    """What decides whether a reservation or a gang can use it."""
    return node.labels, node.taints, node.allocatable, node.ready


def _card_wide_causes(ledger: Ledger) -> object:
    """What can end the holders of a whole card or node, or changes what their leases say."""
    return ledger.drain, ledger.refusals, ledger.features, [(card.uuid, card.health) for card in ledger.cards]
