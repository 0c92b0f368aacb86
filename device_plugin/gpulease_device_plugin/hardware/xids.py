"""What an Xid error does to its card, and for how long."""

import logging
from collections.abc import Callable

from gpulease.model.card import Health
from gpulease.settings import Settings
from gpulease_device_plugin import metrics

log = logging.getLogger(__name__)

QUIET_PERIOD = 300.0

Fault = tuple[Health, str]


class XidLog:
    """The Xids that count against each card.

    A fatal one counts until this process ends. A card cannot be reset while the plugin has the driver open, so a reset
    always comes with a new plugin.
    """

    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self._settings, self._clock = settings, clock
        self._fatal: dict[str, int] = {}
        self._last_unknown: dict[str, tuple[int, float]] = {}

    def record(self, uuid: str, xid: int) -> None:
        metrics.XIDS.labels(uuid, xid).inc()
        if xid in self._settings.ignored_xids:
            return
        log.error("%s reported Xid %d", uuid, xid)
        if xid in self._settings.fatal_xids:
            self._fatal.setdefault(uuid, xid)
        else:
            self._last_unknown[uuid] = xid, self._clock()

    def fault(self, uuid: str) -> Fault | None:
        if uuid in self._fatal:
            return Health.FAILED, f"the driver reported Xid {self._fatal[uuid]}; reset the card, and restart the plugin"
        if uuid in self._last_unknown:
            xid, when = self._last_unknown[uuid]
            if self._clock() - when < QUIET_PERIOD:
                return Health.UNKNOWN, f"the driver reported Xid {xid}, which is in neither ignoredXids nor fatalXids"
        return None
