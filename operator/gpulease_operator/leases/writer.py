"""Writing leases. Every status write is conditional on the status that was judged."""

import contextlib
from http import HTTPStatus

from gpulease import metrics
from gpulease.kube.api import LEASES, PatchType
from gpulease.kube.errors import ApiError, Conflict, NotFound
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus, Phase
from gpulease.model.names import API_VERSION, Json
from gpulease.model.reasons import ENDED_BY_POD
from gpulease.model.shares import LEASE
from gpulease.model.stored import encode
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.events import Events
from gpulease_operator.executor import Executor
from gpulease_operator.leases.actions import DeleteLease, MarkLease, RepeatEvents


class LeaseWriter:
    """Creates, writes and deletes leases, and posts the Events that a new status calls for."""

    def __init__(self, cluster: OperatorCluster, events: Events) -> None:
        self._cluster, self._events = cluster, events

    def serve(self, executor: Executor) -> None:
        executor.on(MarkLease, self._mark)
        executor.on(DeleteLease, self._delete)
        executor.on(RepeatEvents, self._repeat_events)

    async def create(self, metadata: Json, spec: Json) -> Lease:
        body = {"apiVersion": API_VERSION, "kind": LEASE, "metadata": metadata, "spec": spec}
        try:
            return self._cluster.leases.observe(await self._cluster.api.create(LEASES, body))
        except Conflict:
            await self._cluster.leases.read(metadata["name"], metadata["namespace"])
            raise

    async def write(self, lease: Lease, status: LeaseStatus) -> Lease:
        if lease.has_status(status) or not lease.is_stored:
            return lease
        try:
            body = await self._cluster.api.replace(LEASES, lease.with_status(status), sub="status")
        except (Conflict, NotFound):
            live = await self._cluster.leases.read(lease.name, lease.namespace)
            if live is None or not lease.has_grant or (live.uid, live.status) != (lease.uid, lease.status):
                raise
            body = await self._write_past_owner(lease, status)
        written = self._cluster.leases.observe(body)
        if written.phase is Phase.REVOKING and lease.phase is not Phase.REVOKING and written.reason not in ENDED_BY_POD:
            metrics.REVOCATIONS.labels(written.reason).inc()
        self._events.announce(lease, written)
        return written

    async def _write_past_owner(self, lease: Lease, status: LeaseStatus) -> Json:
        """An owner who kept changing the lease's version could put off its end for ever, so this ignores the version.

        A renewal that was accepted must still stop an expiry. No loop can use that, since none is accepted afterwards.
        """
        stored = await self._cluster.api.get(LEASES, lease.name, lease.namespace)
        live = self._cluster.leases.observe(stored)
        unchanged: Json = {"/metadata/uid": lease.uid, "/status": stored.get("status")}
        has_expired = lease.deadline is not None and lease.deadline <= self._cluster.clock()
        if has_expired:
            unchanged["/spec/renewTime"] = stored["spec"].get("renewTime")
        # The encoded forms are compared, since they also have the fields that only a later build knows.
        has_changed = encode(live.status) != encode(lease.status)
        if has_changed or (has_expired and live.spec.renew_time != lease.spec.renew_time):
            raise Conflict(409, f"the status of {lease.name} has changed, or the lease was renewed")
        steps = [{"op": "test", "path": path, "value": value} for path, value in unchanged.items()]
        steps.append({"op": "replace", "path": "/status", "value": encode(status)})
        try:
            return await self._cluster.api.patch(
                LEASES, lease.name, lease.namespace, steps, sub="status", form=PatchType.JSON
            )
        except ApiError as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
            raise Conflict(409, f"the status of {lease.name} has changed, or the lease was renewed") from error

    async def _mark(self, lease: Lease, action: MarkLease) -> None:
        body = {"metadata": {**action.metadata, "uid": lease.uid}}
        with contextlib.suppress(NotFound):
            self._cluster.leases.observe(await self._cluster.api.patch(LEASES, lease.name, lease.namespace, body))

    async def _delete(self, lease: Lease, action: DeleteLease) -> None:
        with contextlib.suppress(NotFound):
            await self._cluster.api.delete(LEASES, lease.name, lease.namespace, uid=lease.uid)

    async def _repeat_events(self, lease: Lease, action: RepeatEvents) -> None:
        self._events.announce(None, lease)
