"""When a lease is warned that its ttl is running out."""


def warning_time(expires_at: float, ttl: float, notice: float) -> float:
    """`notice` seconds ahead, but not in the first half of the ttl, or a short lease would be warned as it starts."""
    return expires_at - min(notice, ttl / 2)
