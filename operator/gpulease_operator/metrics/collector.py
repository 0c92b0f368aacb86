"""The state of the cluster's GPUs, read from the caches at each scrape. Every replica reports the same values."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpulease.model.card import Health
from gpulease.model.cards import CARD
from gpulease.model.grant import ParkState
from gpulease.model.lease_fields import Phase
from gpulease.model.usage import CARD_PRICE, CARD_SECONDS, METERED_UNTIL, WORKLOAD_CARD_SECONDS
from gpulease.rules.accounts import is_charged
from gpulease.rules.stalls import stall_of
from gpulease.settings import InvalidSettings, Settings
from gpulease_operator.accounts.team_reporter import waiting_by_team
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.metrics.meter import Meter

_MIB = 2**20
_CARD = ("node", "uuid", "model")
_QUOTA = ("namespace", "quota")

_ENTRY = ("team", "models")
GAUGES = {
    "gpulease_gpu_capacity_bytes": ("Memory that a card can grant.", _CARD),
    "gpulease_gpu_booked_bytes": ("Memory that is granted on a card.", _CARD),
    "gpulease_gpu_used_bytes": ("Memory in use on a card, where it is known.", _CARD),
    "gpulease_gpu_unaccounted_bytes": ("Memory in use on a card that no grant covers.", _CARD),
    "gpulease_gpu_utilisation_ratio": ("The share of the time that a card worked lately, in coarse steps.", _CARD),
    "gpulease_gpu_healthy": ("1 if a card is Healthy, else 0.", _CARD),
    "gpulease_ledger_closed": ("1 if a node's plugin allows no new grants, else 0.", ("node",)),
    "gpulease_self_test_failed": ("1 if a node's last self-test on a model of card failed, else 0.", ("node", "model")),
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
    "gpulease_stalled_leases": ("Holders that wait for room to wake or to grow.", ("namespace", "purpose", "reason")),
    "gpulease_longest_stall_seconds": ("The longest of those waits.", ("namespace", "purpose")),
    "gpulease_namespace_booked_bytes": ("Memory that is granted to a namespace.", ("namespace",)),
    "gpulease_elastic_bytes": (
        "Memory of elastic pods: what is certain, what is booked, and their maximum.",
        ("namespace", "size"),
    ),
    "gpulease_parked_leases": ("Pods that are parked, and whether they want to wake.", ("namespace", "waking")),
    "gpulease_parked_bytes": ("Memory that parked pods have given up.", ("namespace",)),
    "gpulease_over_budget_leases": ("Pods that use more than they were granted.", ("namespace",)),
    METERED_UNTIL: ("The time up to which the replica that `started` then has counted card-seconds.", ("started",)),
    CARD_PRICE: ("The chart's price of a card.", ("models", "currency")),
}
_BYTE_SECONDS = "gpulease_memory_byte_seconds_total"
COUNTERS = {
    _BYTE_SECONDS: ("Granted memory times time.", ("namespace",)),
    CARD_SECONDS: (
        "Cards times time that were granted, used, idle, parked or borrowed, since the replica `started` to count.",
        ("state", "team", "namespace", "model", "started"),
    ),
    WORKLOAD_CARD_SECONDS: (
        "The same by workload. A series ends once it has stopped growing, and the next has another `since`.",
        ("state", "team", "namespace", "model", "started", "workload", "since"),
    ),
}

Sample = tuple[str, tuple[str, ...], float]


class ClusterCollector(Collector):
    """It exports nothing until the caches are full."""

    def __init__(self, cluster: OperatorCluster, settings_file: Path | None) -> None:
        self._cluster, self._settings_file = cluster, settings_file
        self._priced = cluster.settings
        self._meter = Meter(cluster)

    def describe(self) -> list[Metric]:
        return list(_empty_families().values())

    def collect(self) -> Iterator[Metric]:
        if not self._cluster.ready:
            return
        families = _empty_families()
        for source in (
            self._metered,
            self._cards,
            self._quotas,
            self._namespaces,
            self._stalls,
            self._parked,
            self._elastic,
            self._teams,
        ):
            for name, labels, value in source():
                families[name].add_metric(labels, value)
        yield from families.values()

    def _metered(self) -> Iterator[Sample]:
        # The kubelet keeps the file current. During an upgrade it may already be a later version's.
        with contextlib.suppress(InvalidSettings):
            self._priced = Settings.load(self._settings_file)
        meter, settings = self._meter, self._priced
        meter.read()
        started = f"{meter.started_at:.3f}"
        yield METERED_UNTIL, (started,), meter.read_at
        for (use, team), total in meter.card_seconds.items():
            labels = use.state.value, team, use.namespace, use.model, started
            if use.workload:
                yield WORKLOAD_CARD_SECONDS, (*labels, use.workload, f"{total.since:.0f}"), total.seconds
            else:
                yield CARD_SECONDS, labels, total.seconds
        yield from ((_BYTE_SECONDS, (namespace,), amounts * _MIB) for namespace, amounts in meter.mib_seconds.items())
        yield from ((CARD_PRICE, (name, settings.currency), float(price)) for name, price in settings.prices.items())

    def _cards(self) -> Iterator[Sample]:
        for ledger in self._cluster.ledgers.values():
            yield "gpulease_ledger_closed", (ledger.name,), bool(ledger.closed)
            for result in ledger.self_tests:
                yield "gpulease_self_test_failed", (ledger.name, result.model), bool(result.failure)
            for card in ledger.cards:
                labels = ledger.name, card.uuid, card.model
                yield "gpulease_gpu_capacity_bytes", labels, card.memory_mib * _MIB
                yield "gpulease_gpu_booked_bytes", labels, ledger.booked.get(card.uuid, (0, 0))[0] * _MIB
                yield "gpulease_gpu_unaccounted_bytes", labels, card.unaccounted_mib * _MIB
                yield "gpulease_gpu_utilisation_ratio", labels, card.utilisation / 100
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
            for entry, used, borrowed in {amount[0].title: amount for amount in reversed(amounts)}.values():
                labels = team.name, entry.title
                yield "gpulease_team_guaranteed_cards", labels, entry.guaranteed / CARD
                yield "gpulease_team_used_cards", labels, used / CARD
                yield "gpulease_team_borrowed_cards", labels, borrowed / CARD
                if entry.limit < math.inf:
                    yield "gpulease_team_limit_cards", labels, entry.limit / CARD

    def _stalls(self) -> Iterator[Sample]:
        cluster, counts, longest = self._cluster, Counter[tuple[str, str, str]](), dict[tuple[str, str], float]()
        for _, grant in cluster.bookings.values():
            longest.setdefault((grant.holder.namespace, "wake"), 0)
            if (lease := cluster.lease(grant.holder)) and not grant.gang and (stall := stall_of(lease, grant)):
                counts[lease.namespace, stall.purpose, stall.reason] += 1
                key = lease.namespace, stall.purpose
                longest[key] = max(longest.get(key, 0), cluster.clock() - stall.since)
        yield from (("gpulease_stalled_leases", labels, count) for labels, count in counts.items())
        yield from (("gpulease_longest_stall_seconds", labels, seconds) for labels, seconds in longest.items())

    def _parked(self) -> Iterator[Sample]:
        leases, mib = Counter[tuple[str, str]](), Counter[str]()
        for _, grant in self._cluster.bookings.values():
            if grant.parking:  # a namespace with such pods has its zeros too
                namespace, parked = grant.holder.namespace, grant.park_state is ParkState.PARKED
                for waking in (False, True):
                    leases[namespace, str(waking).lower()] += parked and waking == (grant.parking.wake_at is not None)
                mib[namespace] += sum(grant.parking.sizes) if grant.vacated else 0
        yield from (("gpulease_parked_leases", labels, count) for labels, count in leases.items())
        yield from (("gpulease_parked_bytes", (namespace,), amounts * _MIB) for namespace, amounts in mib.items())

    def _elastic(self) -> Iterator[Sample]:
        mib = Counter[tuple[str, str]]()
        for _, grant in self._cluster.bookings.values():
            if bounds := grant.elastic:
                sizes = {"certain": bounds.certain, "booked": grant.booked, "maximum": bounds.maximum}
                mib.update({(grant.holder.namespace, size): sum(amounts) for size, amounts in sizes.items()})
        yield from (("gpulease_elastic_bytes", labels, amount * _MIB) for labels, amount in mib.items())

    def _namespaces(self) -> Iterator[Sample]:
        cluster, now = self._cluster, self._cluster.clock()
        pending = [lease for lease in cluster.leases.values() if lease.phase is Phase.PENDING and lease.reason]
        for labels, count in Counter((lease.namespace, lease.reason) for lease in pending).items():
            yield "gpulease_waiters", labels, count
        newest_first = sorted(pending, key=lambda lease: -lease.created_at)
        for namespace, created_at in {lease.namespace: lease.created_at for lease in newest_first}.items():
            yield "gpulease_longest_wait_seconds", (namespace,), max(now - created_at, 0)
        over = Counter(grant.holder.namespace for _, grant in cluster.bookings.values() if grant.over_since is not None)
        booked = Counter(dict.fromkeys(self._meter.mib_seconds, 0))
        for _, grant in cluster.bookings.values():
            booked[grant.holder.namespace] += grant.memory_mib if is_charged(grant) else 0
        for namespace, mib in booked.items():
            yield "gpulease_namespace_booked_bytes", (namespace,), mib * _MIB
            yield "gpulease_over_budget_leases", (namespace,), over[namespace]


def _empty_families() -> dict[str, GaugeMetricFamily | CounterMetricFamily]:
    kinds = ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS))
    return {name: kind(name, text, labels=labels) for kind, table in kinds for name, (text, labels) in table.items()}
