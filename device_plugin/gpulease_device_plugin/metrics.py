"""What only the node can measure. Capacity and bookings are in the ledger, and the operator reports those."""

from prometheus_client import Counter, Histogram

PROBE_SECONDS = Histogram(
    "gpulease_plugin_probe_duration_seconds", "Time to read all cards.", buckets=(0.01, 0.05, 0.25, 1, 5, 15)
)
PROBE_FAILURES = Counter("gpulease_plugin_probe_failures_total", "Probes that could read no card.")
XIDS = Counter("gpulease_plugin_xids_total", "Xid errors, harmless ones included.", ["uuid", "xid"])
REGISTRATIONS = Counter("gpulease_plugin_registrations_total", "Registrations with the kubelet.")
STARTS = Counter("gpulease_plugin_starts_total", "Containers at the start gate, admitted or refused.", ["result"])
