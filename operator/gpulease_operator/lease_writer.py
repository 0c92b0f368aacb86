"""Writing leases. Every status write is conditional on the status that was judged."""

import contextlib
from http import HTTPStatus

from gpulease import metrics
from gpulease.kube.api import LEASES, PatchType
from gpulease.kube.errors import ApiError, Conflict, NotFound
from gpulease.model.labels import lease_name
from gpulease.model.lease import Lease, Phase
from gpulease.model.ledger import LEASE, Holder
from gpulease.model.names import API_VERSION, NO_BACKUP_LABEL, Json
from gpulease.model.parsing import NO_LIMIT, spec_of
from gpulease.model.pod import Pod
from gpulease.model.quantities import format_duration, format_mib
from gpulease.model.reasons import ENDED_BY_POD
from gpulease_operator.cluster import OperatorCluster
from gpulease_operator.decide.pod import marks_of
from gpulease_operator.events import Events


class LeaseWriter:
    """Creates, writes and deletes leases, and posts the Events that a new status calls for."""

    def __init__(self, cluster: OperatorCluster, events: Events) -> None:
        self._cluster, self._events = cluster, events

    def draft(self, pod: Pod) -> Json:
        name = lease_name(pod.name, pod.uid)
        while taken := self._cluster.leases.get(name, pod.namespace):
            name = lease_name(pod.name, pod.uid + taken.uid)  # a reservation has that name
        spec = spec_of(pod.request) if pod.request else {}
        if pod.resized_mib:  # its earlier lease was deleted
            spec["memory"] = format_mib(pod.resized_mib[0])
        if pod.renewal and (pod.renewal.ttl or "ttl" in spec):
            spec["ttl"] = format_duration(pod.renewal.ttl) if pod.renewal.ttl else NO_LIMIT
        return {
            "apiVersion": API_VERSION,
            "kind": LEASE,
            "metadata": {"namespace": pod.namespace, "name": name, **marks_of(pod)},
            "spec": {**spec, "podRef": {"name": pod.name, "uid": pod.uid}},
        }

    async def create(self, pod: Pod) -> Lease:
        return await self._create(self.draft(pod))

    async def create_for_gang(self, holder: Holder) -> Lease:
        metadata = {"namespace": holder.namespace, "name": holder.name, "labels": {NO_BACKUP_LABEL: "true"}}
        return await self._create(
            {"apiVersion": API_VERSION, "kind": LEASE, "metadata": metadata, "spec": {"gang": True}}
        )

    async def _create(self, body: Json) -> Lease:
        try:
            return self._cluster.leases.observe(await self._cluster.api.create(LEASES, body))
        except Conflict:
            await self._cluster.leases.read(body["metadata"]["name"], body["metadata"]["namespace"])
            raise

    async def write(self, lease: Lease, status: Json) -> Lease:
        if status == lease.status or not lease.is_stored:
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

    async def _write_past_owner(self, lease: Lease, status: Json) -> Json:
        """An owner who kept changing the lease's version could put off its end for ever, so this ignores the version.

        A renewal that was accepted must still stop an expiry. No loop can use that, since none is accepted afterwards.
        """
        unchanged: Json = {"/metadata/uid": lease.uid, "/status": lease.status}
        if lease.deadline is not None and lease.deadline <= self._cluster.clock():
            unchanged["/spec/renewTime"] = lease.spec.get("renewTime")
        steps = [{"op": "test", "path": path, "value": value} for path, value in unchanged.items()]
        steps.append({"op": "replace", "path": "/status", "value": status})
        try:
            return await self._cluster.api.patch(
                LEASES, lease.name, lease.namespace, steps, sub="status", form=PatchType.JSON
            )
        except ApiError as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
            raise Conflict(409, f"the status of {lease.name} has changed, or the lease was renewed") from error

    async def mark(self, lease: Lease, metadata: Json) -> None:
        body = {"metadata": {**metadata, "uid": lease.uid}}
        with contextlib.suppress(NotFound):
            self._cluster.leases.observe(await self._cluster.api.patch(LEASES, lease.name, lease.namespace, body))

    async def delete(self, lease: Lease) -> None:
        with contextlib.suppress(NotFound):
            await self._cluster.api.delete(LEASES, lease.name, lease.namespace, uid=lease.uid)
