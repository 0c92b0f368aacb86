"""Which Xid errors take a card out, and for how long."""

import logging
from collections.abc import Callable

from gpulease_device_plugin import metrics

log = logging.getLogger(__name__)

# These come from a faulty program, not from a faulty card. NVIDIA's own plugin ignores the same ones.
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
QUIET_PERIOD = 300.0


class XidLog:
    """The last fatal Xid of each card."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._last_fatal: dict[str, tuple[int, float]] = {}

    def record(self, uuid: str, xid: int) -> None:
        metrics.XIDS.labels(uuid, xid).inc()
        if xid not in APPLICATION_XIDS:
            log.error("%s reported Xid %d", uuid, xid)
            self._last_fatal[uuid] = (xid, self._clock())

    def fatal(self, uuid: str) -> int | None:
        """The Xid that still counts against this card."""
        if uuid not in self._last_fatal:
            return None
        xid, when = self._last_fatal[uuid]
        return xid if self._clock() - when < QUIET_PERIOD else None
