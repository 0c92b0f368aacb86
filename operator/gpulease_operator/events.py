"""Every Event that gpulease posts. Each is on the lease, which outlives its pod, and on the pod, where its owner looks.

An Event's name follows from what happened, so posting it again, from any replica, makes no second one.
"""

import asyncio
import logging
from collections.abc import Iterator
from typing import NamedTuple

from gpulease.kube.api import EVENTS, Api
from gpulease.kube.errors import ApiError, Conflict, Throttled, Unavailable
from gpulease.model import lease_status
from gpulease.model.labels import digest, suffixed_name
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import API_VERSION, Json
from gpulease.model.reasons import ENDED_BY_POD, HOPELESS, Reason
from gpulease.model.shares import LEASE, Holder
from gpulease.model.times import Clock, format_time

log = logging.getLogger(__name__)

_BACKLOG = 10_000
_TRIES = 6


class Notice(NamedTuple):
    """One thing to say in an Event."""

    reason: str
    occasion: str  # tells two notices of one reason apart
    message: str
    warning: bool = True


def notices(lease: Lease) -> Iterator[Notice]:
    """What there is to say of a lease as it stands. kube-scheduler already reports a pod that waits or is placed."""
    message = lease.status.message
    if lease.phase is Phase.REVOKING and lease.reason not in ENDED_BY_POD:
        yield Notice(lease.reason, _occasion(lease.status.revoked_at), message)
    elif pin := lease.status.nomination:
        yield Notice("Nominated", pin.id, message, warning=False)
    if lease.is_reservation and lease.phase is Phase.ACTIVE:
        yield Notice(lease.reason, lease.grant_id, message, warning=False)
    elif lease.is_reservation and lease.phase is Phase.PENDING and lease.reason:
        yield Notice(lease.reason, "", message, warning=lease.reason in (*HOPELESS, Reason.GRANT_LOST))
    resize = lease.status.condition(lease_status.RESIZING)
    if resize and lease.phase is Phase.ACTIVE and resize.reason != lease_status.RESIZE_IN_PROGRESS:
        reason = "ResizeWaiting" if resize.is_true else resize.reason
        occasion = f"{_occasion(lease.spec.resize_time)}/{resize.reason}"
        yield Notice(reason, occasion, resize.message, warning=resize.reason in HOPELESS)
    yield from _parking_notices(lease)
    for kind in lease_status.WARNINGS:
        if (found := lease.status.condition(kind)) and found.is_true:
            occasion = _occasion(
                lease.status.expires_at if kind == lease_status.EXPIRING else found.last_transition_time
            )
            yield Notice(kind, occasion, found.message)


def _occasion(time: float | None) -> str:
    return "" if time is None else format_time(time)


def _parking_notices(lease: Lease) -> Iterator[Notice]:
    able, step = (lease.status.condition(kind) for kind in (lease_status.PARKABLE, lease_status.PARKED))
    if lease.phase is Phase.REVOKING or not able or not step:
        return
    if not able.is_true:
        yield Notice(able.reason, able.message, able.message)
    if step.reason not in (lease_status.ORDERED, lease_status.AWAKE):
        occasion = f"{_occasion(step.last_transition_time)}/{step.message}"
        yield Notice(step.reason, occasion, step.message, warning=step.reason == lease_status.NOT_PARKED)


class Events:
    """Posts Events in the background, so that a reconcile never waits for one."""

    def __init__(self, api: Api, clock: Clock) -> None:
        self._api, self._clock = api, clock
        self._queue: asyncio.Queue[Json] = asyncio.Queue(_BACKLOG)

    def announce(self, before: Lease | None, after: Lease) -> None:
        """Post what is new since `before`."""
        told = {notice[:2] for notice in notices(before)} if before else set()
        for notice in notices(after):
            if notice[:2] not in told:
                self._post(after, notice)
        if before and before.phase is Phase.REVOKING and after.phase is Phase.ACTIVE:
            message = f"It keeps its grant: the cause ({before.reason}) has passed."
            self._post(after, Notice("Reprieved", _occasion(before.status.revoked_at), message, warning=False))

    def tell(self, subject: Holder, notice: Notice) -> None:
        try:
            self._queue.put_nowait(_event(subject, notice, self._clock()))
        except asyncio.QueueFull:
            log.warning("dropped the Event %s of %s: too many are queued", notice.reason, subject)

    async def run(self) -> None:
        while True:
            await self._send(await self._queue.get())

    def _post(self, lease: Lease, notice: Notice) -> None:
        itself = Holder(LEASE, lease.namespace, lease.name, lease.uid)
        if lease.is_reservation:
            self.tell(itself, notice)
        else:
            self.tell(itself, notice._replace(message=f"Pod {lease.holder.name}: {notice.message}"))
            self.tell(lease.holder, notice)

    async def _send(self, event: Json) -> None:
        for tries in range(_TRIES):
            try:
                await self._api.create(EVENTS, event)
                return
            except (Unavailable, Throttled):
                await asyncio.sleep(0.5 * 2**tries)
            except ApiError as error:
                log.log(logging.DEBUG if isinstance(error, Conflict) else logging.INFO, "Event not posted: %s", error)
                return


def _event(subject: Holder, notice: Notice, now: float) -> Json:
    name = suffixed_name(subject.name, digest(f"{subject.uid}/{notice.reason}/{notice.occasion}", 16))
    api_version, timestamp = API_VERSION if subject.kind == LEASE else "v1", format_time(int(now))
    reference = {"kind": subject.kind, "namespace": subject.namespace, "name": subject.name, "uid": subject.uid}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": subject.namespace, "name": name},
        "involvedObject": {"apiVersion": api_version, **reference},
        "type": "Warning" if notice.warning else "Normal",
        "reason": notice.reason,
        "message": notice.message,
        "source": {"component": "gpulease-operator"},
        "firstTimestamp": timestamp,
        "lastTimestamp": timestamp,
        "count": 1,
    }
