"""The webhook's own metrics."""

from prometheus_client import Counter, Gauge, Histogram

ADMISSIONS = Counter("gpulease_admissions", "Admission reviews answered, by path and verdict.", ["path", "allowed"])
ADMISSION_SECONDS = Histogram(
    "gpulease_admission_duration_seconds",
    "Time that the webhook takes to decide.",
    ["path"],
    buckets=(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05, 0.25, 1),
)
CERTIFICATE_EXPIRY = Gauge(
    "gpulease_webhook_certificate_expiry_timestamp_seconds", "When the certificate being served expires."
)
