"""The state of the cluster's GPUs, read from the caches at each scrape. Every replica reports the same values."""

import math
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpulease.model.lease import Phase
from gpulease.model.ledger import Health, Ledger, ParkState
from gpulease.model.team import CARD
from gpulease.rules.quota import is_charged
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.teams import waiting_by_team

_MIB = 2**20
_CARD = ("node", "uuid", "model")
_QUOTA = ("namespace", "quota")

_ENTRY = ("team", "models")
GAUGES = {
    "gpulease_gpu_capacity_bytes": ("Memory that a card can grant.", _CARD),
    "gpulease_gpu_booked_bytes": ("Memory that is granted on a card.", _CARD),
    "gpulease_gpu_used_bytes": ("Memory in use on a card, where it is known.", _CARD),
    "gpulease_gpu_unaccounted_bytes": ("Memory in use on a card that no grant covers.", _CARD),
    "gpulease_gpu_healthy": ("1 if a card is Healthy, else 0.", _CARD),
    "gpulease_ledger_closed": ("1 if a node's plugin allows no new grants, else 0.", ("node",)),
    "gpulease_quota_used_bytes": ("Memory charged to a quota.", _QUOTA),
    "gpulease_quota_limit_bytes": ("A quota's limit on memory, if it has one.", _QUOTA),
    "gpulease_quota_used_leases": ("Leases charged to a quota.", _QUOTA),
    "gpulease_quota_limit_leases": ("A quota's limit on leases, if it has one.", _QUOTA),
    "gpulease_team_guaranteed_cards": ("Cards that a team is guaranteed.", _ENTRY),
    "gpulease_team_limit_cards": ("A team's limit, if it has one.", _ENTRY),
    "gpulease_team_used_cards": ("Cards that a team holds.", _ENTRY),
    "gpulease_team_borrowed_cards": ("Of those, the borrowed ones.", _ENTRY),
    "gpulease_team_waiters": ("A team's Pending leases.", ("team",)),
    "gpulease_waiters": ("Pending leases.", ("namespace", "reason")),
    "gpulease_longest_wait_seconds": ("The age of the oldest Pending lease.", ("namespace",)),
    "gpulease_namespace_booked_bytes": ("Memory that is granted to a namespace.", ("namespace",)),
    "gpulease_parked_leases": ("Pods that are parked, and whether they want to wake.", ("namespace", "waking")),
    "gpulease_parked_bytes": ("Memory that parked pods have given up.", ("namespace",)),
    "gpulease_over_budget_leases": ("Pods that use more than they were granted.", ("namespace",)),
}
_BYTE_SECONDS = "gpulease_memory_byte_seconds"

Sample = tuple[str, tuple[str, ...], float]


class Chargeback:
    """Granted memory times time, by namespace. It is added up at every change, so no grant is too short to count."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self.booked_mib: Counter[str] = Counter()
        self._clock = cluster.clock
        self._mib_seconds: dict[str, tuple[float, float]] = {}  # the sum, and up to when
        cluster.ledgers.listen(self._ledger_changed)

    def mib_seconds(self, namespace: str) -> float:
        now = self._clock()
        total, until = self._mib_seconds.get(namespace, (0.0, now))
        total += self.booked_mib[namespace] * max(now - until, 0)
        self._mib_seconds[namespace] = total, now
        return total

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        change: Counter[str] = Counter()
        for ledger, sign in ((old, -1), (new, 1)):
            for grant in ledger.outer_grants if ledger else ():
                change[grant.holder.namespace] += sign * grant.memory_mib if is_charged(grant) else 0
        for namespace, mib in change.items():
            self.mib_seconds(namespace)
            self.booked_mib[namespace] += mib


class ClusterCollector(Collector):
    """Exports the gauges and the chargeback counter. It exports nothing until the caches are full."""

    def __init__(self, cluster: OperatorCluster) -> None:
        self._cluster = cluster
        self._chargeback = Chargeback(cluster)

    def describe(self) -> list[Metric]:
        return [*_empty_gauges().values(), _empty_counter()]

    def collect(self) -> Iterator[Metric]:
        if not self._cluster.ready:
            return
        gauges, counter = _empty_gauges(), _empty_counter()
        for name, labels, value in (
            *self._cards(),
            *self._quotas(),
            *self._namespaces(),
            *self._parked(),
            *self._teams(),
        ):
            gauges[name].add_metric(labels, value)
        for namespace in self._chargeback.booked_mib:
            counter.add_metric([namespace], self._chargeback.mib_seconds(namespace) * _MIB)
        yield from (*gauges.values(), counter)

    def _cards(self) -> Iterator[Sample]:
        for ledger in self._cluster.ledgers.values():
            yield "gpulease_ledger_closed", (ledger.name,), bool(ledger.closed)
            for card in ledger.cards:
                labels = ledger.name, card.uuid, card.model
                yield "gpulease_gpu_capacity_bytes", labels, card.memory_mib * _MIB
                yield "gpulease_gpu_booked_bytes", labels, ledger.booked.get(card.uuid, (0, 0))[0] * _MIB
                yield "gpulease_gpu_unaccounted_bytes", labels, card.unaccounted_mib * _MIB
                yield "gpulease_gpu_healthy", labels, card.health is Health.HEALTHY
                if card.used_mib is not None:
                    yield "gpulease_gpu_used_bytes", labels, card.used_mib * _MIB

    def _quotas(self) -> Iterator[Sample]:
        quotas = self._cluster.quotas
        for quota in (quota for key, quota in quotas.items.items() if key not in quotas.set_aside):
            labels = quota.namespace, quota.name
            yield "gpulease_quota_used_bytes", labels, quota.used_mib * _MIB
            yield "gpulease_quota_used_leases", labels, len(quota.charges)
            if quota.memory_mib < math.inf:
                yield "gpulease_quota_limit_bytes", labels, quota.memory_mib * _MIB
            if quota.leases < math.inf:
                yield "gpulease_quota_limit_leases", labels, quota.leases

    def _teams(self) -> Iterator[Sample]:
        cluster = self._cluster
        waiting = waiting_by_team(cluster) if cluster.standings.active else Counter[str]()
        for team in cluster.teams.values():
            position = cluster.standings.position(team)
            yield "gpulease_team_waiters", (team.name,), waiting[team.name]
            amounts = list(zip(team.entries, position.used, position.by_entry(position.borrowed), strict=True))
            # An entry that repeats an earlier one counts nothing, and would repeat its series.
            for entry, used, borrowed in {each[0].title: each for each in reversed(amounts)}.values():
                labels = team.name, entry.title
                yield "gpulease_team_guaranteed_cards", labels, entry.guaranteed / CARD
                yield "gpulease_team_used_cards", labels, used / CARD
                yield "gpulease_team_borrowed_cards", labels, borrowed / CARD
                if entry.limit < math.inf:
                    yield "gpulease_team_limit_cards", labels, entry.limit / CARD

    def _parked(self) -> Iterator[Sample]:
        leases, mib = Counter[tuple[str, str]](), Counter[str]()
        for _, grant in self._cluster.bookings.values():
            if grant.parking:  # a namespace with such pods has its zeros too
                namespace, parked = grant.holder.namespace, grant.park_state is ParkState.PARKED
                for waking in (False, True):
                    leases[namespace, str(waking).lower()] += parked and waking == (grant.parking.wake_at is not None)
                mib[namespace] += sum(grant.parking.sizes) if grant.vacated else 0
        yield from (("gpulease_parked_leases", labels, count) for labels, count in leases.items())
        yield from (("gpulease_parked_bytes", (namespace,), each * _MIB) for namespace, each in mib.items())

    def _namespaces(self) -> Iterator[Sample]:
        cluster, now = self._cluster, self._cluster.clock()
        pending = [lease for lease in cluster.leases.values() if lease.phase is Phase.PENDING and lease.reason]
        for labels, count in Counter((lease.namespace, lease.reason) for lease in pending).items():
            yield "gpulease_waiters", labels, count
        newest_first = sorted(pending, key=lambda lease: -lease.created_at)
        for namespace, created_at in {lease.namespace: lease.created_at for lease in newest_first}.items():
            yield "gpulease_longest_wait_seconds", (namespace,), max(now - created_at, 0)
        over = Counter(grant.holder.namespace for _, grant in cluster.bookings.values() if grant.over_since is not None)
        for namespace, mib in self._chargeback.booked_mib.items():
            yield "gpulease_namespace_booked_bytes", (namespace,), mib * _MIB
            yield "gpulease_over_budget_leases", (namespace,), over[namespace]


def _empty_gauges() -> dict[str, GaugeMetricFamily]:
    return {name: GaugeMetricFamily(name, text, labels=labels) for name, (text, labels) in GAUGES.items()}


def _empty_counter() -> CounterMetricFamily:
    return CounterMetricFamily(_BYTE_SECONDS, "Granted memory times time, for chargeback.", labels=["namespace"])
