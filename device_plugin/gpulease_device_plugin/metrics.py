"""What only the node can measure. Capacity and bookings are in the ledger, and the operator reports those."""

from prometheus_client import Counter, Histogram

PROBE_SECONDS = Histogram(
    "gpulease_plugin_probe_duration_seconds", "Time to read all cards.", buckets=(0.01, 0.05, 0.25, 1, 5, 15)
)
PROBE_FAILURES = Counter("gpulease_plugin_probe_failures_total", "Probes that could read no card.")
XIDS = Counter("gpulease_plugin_xids_total", "Xid errors, harmless ones included.", ["uuid", "xid"])
REGISTRATIONS = Counter("gpulease_plugin_registrations_total", "Registrations with the kubelet.")
STARTS = Counter("gpulease_plugin_starts_total", "Containers at the start gate, admitted or refused.", ["result"])
CAP_REFUSALS = Counter("gpulease_plugin_cap_refusals_total", "Allocations that the cap refused.", ["namespace"])
_PARKING_BUCKETS = (0.25, 1, 2.5, 5, 10, 30, 60, 300, 1800)
MOVE_SECONDS = Histogram(
    "gpulease_plugin_move_duration_seconds",
    "Time to park a pod, or to restore one, and whether that was done or failed.",
    ["move", "result"],
    buckets=_PARKING_BUCKETS,
)
WAKE_SECONDS = Histogram(
    "gpulease_plugin_wake_wait_seconds", "From a parked pod's wish to wake until it runs.", buckets=_PARKING_BUCKETS
)
