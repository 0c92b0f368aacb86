"""A holder at one resourceVersion, and the conditional writes that commit a grant to it or fence an attempt off."""

from typing import Protocol

from msgspec.structs import replace

from gpulease.kube.api import LEASES, PODS
from gpulease.kube.cluster import Cluster
from gpulease.kube.leases import LeaseCache
from gpulease.model.grant import Grant
from gpulease.model.grant_annotations import fence_annotations, size_annotations, to_annotations
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus, Phase
from gpulease.model.lease_status import granted_status
from gpulease.model.ledger import Ledger
from gpulease.model.names import GRANT_AMENDMENT, GRANT_FENCE, GRANT_PLACE, SERVING_LABEL, Json
from gpulease.model.pod import Pod
from gpulease.protocol import ids


class HolderState(Protocol):
    """All that the grant protocol needs of a holder, so that pods and reservations share one protocol."""

    @property
    def committed_to(self) -> str | None:
        """The id that it is committed under, or None while it is uncommitted."""

    def holds(self, grant_id: str) -> bool:
        """Whether it is committed to this grant. A gang is to several."""

    @property
    def amended_to(self) -> str:
        """The id of the last amendment that was committed to it."""

    async def read_again(self) -> "HolderState | None":
        """A live read. None if the holder is gone, finished or ended."""

    async def prepare(self, grant: Grant, ledger: Ledger) -> "HolderState":
        """Whatever must be written before the commit. Returns the version that this write made."""

    async def commit(self, grant: Grant, node: str) -> None: ...

    async def amend(self, grant: Grant, amendment_id: str, ledger: Ledger) -> None:
        """Commits an amendment. `grant` is as it will then be."""

    async def fence(self) -> None:
        """Change the holder, so that no attempt that began on this version or an older one can commit."""

    async def fence_any_version(self) -> "HolderState | None":
        """The same, whatever has been written since. Returns what a live read would show just afterwards."""

    def names(self, grant_id: str) -> bool:
        """Whether `prepare` has left this grant's id on it."""


class PodState:
    """A pod. `prepare` writes the grant into its annotations, and its Binding commits."""

    def __init__(self, cluster: Cluster, pod: Pod) -> None:
        self._cluster, self._pod = cluster, pod

    @property
    def committed_to(self) -> str | None:
        return self._pod.grant_id if self._pod.node else None

    def holds(self, grant_id: str) -> bool:
        return self._pod.committed(grant_id)

    @property
    def amended_to(self) -> str:
        return self._pod.amendment_id

    async def read_again(self) -> "PodState | None":
        pod = await self._cluster.read_pod(self._pod.holder)
        return None if pod is None or pod.finished else PodState(self._cluster, pod)

    async def prepare(self, grant: Grant, ledger: Ledger) -> "PodState":
        settings = self._cluster.settings
        metadata = to_annotations(
            grant, ledger, settings.device_name_prefix, settings.context_mib, self._pod.capped, self._pod.split
        )
        return PodState(self._cluster, await self._patch(metadata))

    async def commit(self, grant: Grant, node: str) -> None:
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"namespace": self._pod.namespace, "name": self._pod.name, **self._preconditions},
            "target": {"apiVersion": "v1", "kind": "Node", "name": node},
        }
        await self._cluster.api.create(PODS, binding, sub="binding")

    async def amend(self, grant: Grant, amendment_id: str, ledger: Ledger) -> None:
        sizes = size_annotations(grant, ledger, self._cluster.settings.context_mib, self._pod.capped, self._pod.split)
        # A wake's commit brings the label back, so a pod that is awake has it whatever becomes of the operator.
        await self._patch({"annotations": {**sizes, GRANT_AMENDMENT: amendment_id}, "labels": {SERVING_LABEL: "true"}})

    async def fence(self) -> None:
        """A bound pod keeps its grant, since the fence is then against an amendment."""
        fence = ids.new_id()
        await self._patch({"annotations": {GRANT_FENCE: fence}} if self._pod.node else fence_annotations(fence))

    async def fence_any_version(self) -> "PodState | None":
        """It may have been bound by now, so the annotations of its grant must stay."""
        body = {"metadata": {"uid": self._pod.uid, "annotations": {GRANT_FENCE: ids.new_id()}}}
        pod = self._cluster.pods.observe(await self._cluster.api.patch(PODS, self._pod.name, self._pod.namespace, body))
        return None if pod.finished else PodState(self._cluster, pod)

    async def seat(self, place: str, node: str) -> None:
        """Tells a gang's member its place and lifts its gate. With no place, it is fenced."""
        member, spec = self._pod.member, dict[str, object]()
        metadata: Json = {"annotations": {}} if place else fence_annotations(ids.new_id())
        metadata["annotations"][GRANT_PLACE] = place or None
        if member and member.gated and place:
            spec["schedulingGates"] = [{"name": gate} for gate in member.other_gates]
            spec |= member.demands.pinned_to(node) if node else {}
        await self._patch(metadata, spec)

    def names(self, grant_id: str) -> bool:
        return self._pod.grant_id == grant_id

    @property
    def _preconditions(self) -> Json:
        return {"uid": self._pod.uid, "resourceVersion": str(self._pod.version)}

    async def _patch(self, metadata: Json, spec: Json | None = None) -> Pod:
        body = {"metadata": {**metadata, **self._preconditions}} | ({"spec": spec} if spec else {})
        return self._cluster.pods.observe(
            await self._cluster.api.patch(PODS, self._pod.name, self._pod.namespace, body)
        )


class ReservationState:
    """A reservation or a gang. One write of its status commits, so there is nothing to prepare."""

    def __init__(self, leases: LeaseCache, lease: Lease, committing: LeaseStatus | None = None) -> None:
        """`committing` is the status that commits a gang, with all of its places."""
        self._leases, self._lease, self._committing = leases, lease, committing

    @property
    def committed_to(self) -> str | None:
        return self._lease.grant_id if self._lease.has_grant else None

    def holds(self, grant_id: str) -> bool:
        return self._lease.committed(grant_id)

    @property
    def amended_to(self) -> str:
        return self._lease.status.amendment_id

    async def read_again(self) -> "ReservationState | None":
        return self._unless_over(await self._leases.read(self._lease.name, self._lease.namespace))

    async def prepare(self, grant: Grant, ledger: Ledger) -> "ReservationState":
        return self

    async def commit(self, grant: Grant, node: str) -> None:
        await self._write(self._committing or granted_status(self._lease, grant, node, grant.granted_at))

    async def amend(self, grant: Grant, amendment_id: str, ledger: Ledger) -> None:
        status = granted_status(self._lease, grant, ledger.name, grant.granted_at)
        await self._write(replace(status, amendment_id=amendment_id))

    async def fence(self) -> None:
        await self._write(replace(self._lease.status, fence=ids.new_id()))

    async def fence_any_version(self) -> "ReservationState | None":
        lease, body = self._lease, {"status": {"fence": ids.new_id()}}
        fenced = await self._leases.api.patch(LEASES, lease.name, lease.namespace, body, sub="status")
        return self._unless_over(self._leases.observe(fenced))

    def names(self, grant_id: str) -> bool:
        return False

    def _unless_over(self, lease: Lease | None) -> "ReservationState | None":
        if lease is None or lease.uid != self._lease.uid or lease.phase is Phase.ENDED:
            return None
        return ReservationState(self._leases, lease)

    async def _write(self, status: LeaseStatus) -> None:
        self._leases.observe(await self._leases.api.replace(LEASES, self._lease.with_status(status), sub="status"))
