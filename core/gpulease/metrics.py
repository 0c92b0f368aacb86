"""The counters and histograms of scheduling. Each process exports its own share, so sum them over pods."""

from prometheus_client import Counter, Gauge, Histogram

GRANTS = Counter("gpulease_grants", "Grants committed, by the kind of holder.", ["kind"])
CONFLICTS = Counter("gpulease_conflicts", "Writes that lost a resourceVersion race and were redone.", ["resource"])
ROLLBACKS = Counter("gpulease_rollbacks", "Grant attempts that failed and were undone.")
SETTLED = Counter("gpulease_settled_grants", "Uncommitted grants removed after a live read of their holder.")
BIND_FAILURES = Counter("gpulease_bind_failures", "Binds that the extender refused or could not finish.")
NOMINATIONS = Counter("gpulease_nominations", "Nominations recorded, for preemption or starvation.", ["reason"])
REVOCATIONS = Counter(
    "gpulease_revocations", "Leases told to end: Preempted, Yielded, Expired, Drained and so on.", ["reason"]
)
SET_ASIDE = Gauge(
    "gpulease_set_aside_objects",
    "Objects that this process cannot read or lacks a feature for. The device plugin reports it too.",
    ["resource"],
)
VERB_SECONDS = Histogram(
    "gpulease_verb_duration_seconds",
    "Time that the extender takes to answer kube-scheduler.",
    ["verb"],
    buckets=(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
)
WAIT_SECONDS = Histogram(
    "gpulease_wait_duration_seconds",
    "Time from a pod's or reservation's creation to its grant.",
    buckets=(1, 2, 5, 15, 60, 300, 900, 3600, 4 * 3600, 24 * 3600),
)

# A series that first appears with the value 1 would show no increase.
for _kind in ("Pod", "GPULease"):
    GRANTS.labels(_kind)
for _reason in ("Expired", "Preempted", "Yielded", "Drained", "NodeLost", "GPUFailed", "OverBudget", "GrantLost"):
    REVOCATIONS.labels(_reason)
for _reason in ("Preemption", "Starvation"):
    NOMINATIONS.labels(_reason)
for _resource in ("gpuledgers", "gpuquotas"):
    CONFLICTS.labels(_resource)
