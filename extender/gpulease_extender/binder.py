"""The bind verb. It needs nothing from filter, so any replica can serve it."""

import asyncio
import math
import random

from msgspec.structs import replace

from gpulease.kube.api import LEASES
from gpulease.kube.cluster import Cluster
from gpulease.kube.errors import NotFound
from gpulease.kube.set_aside import parse_or_set_aside
from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.reasons import Reason, Refused
from gpulease.model.shares import Holder, Shares
from gpulease.planner.free_room import fit
from gpulease.protocol.grant import HolderChanged, attempt
from gpulease.protocol.holders import PodState

_FRESH_ATTEMPTS = 2


class CannotBind(Exception):
    """The pod itself rules the bind out. kube-scheduler shows the text in an Event."""


async def bind(cluster: Cluster, holder: Holder, node: str) -> None:
    """Raises CannotBind, Refused or an ApiError."""
    # An attempt on a stale version fails safely, but wastes writes. A pod that has waited changes often: read it live.
    pod = cluster.pod(holder)
    if pod is None or pod.refused or pod.grant_id or not pod.waiting:
        pod = await cluster.read_pod(holder)
    for attempts_left in reversed(range(_FRESH_ATTEMPTS + 1)):
        if pod is None or pod.leaving:
            raise CannotBind("the pod is gone, or is being deleted")
        if pod.node == node and pod.grant_id:
            return
        if pod.node:
            raise CannotBind(f"the pod is already bound to {pod.node}")
        if (ask := pod.ask) is None or not pod.managed:
            raise CannotBind(pod.request_error or "the pod was created without gpulease's webhook; create it again")
        if ask.request.lease and not pod.in_gang:  # a member is told its place only after the gang's commit
            ask = replace(ask, reservation_id=await _reservation_id(cluster, holder.namespace, ask.request.lease, node))
        ask = cluster.as_replacement(ask)
        try:
            prefer = _assume(cluster, ask, node)
            await attempt(cluster, PodState(cluster, pod), ask, node, prefer, lambda: cluster.rooms.forget(holder.uid))
            return
        except HolderChanged:
            if not attempts_left:
                raise
        _assume(cluster, ask, node)
        await asyncio.sleep(random.uniform(0.01, 0.05))  # a rival attempt for the same pod gets to finish
        pod = await cluster.read_pod(holder)


def _assume(cluster: Cluster, ask: Ask, node: str) -> Shares:
    """Assume the room on this node until the bind ends, wherever filter had expected the pod."""
    assumption = cluster.rooms.assumptions.get(ask.holder.uid)
    if assumption and assumption.seat.node == node:
        assumption.expires_at = math.inf
        return assumption.seat.devices
    cluster.rooms.forget(ask.holder.uid)
    if (fits := fit(cluster, ask, [node], cluster.headroom_after_assumptions(ask))) is None:
        return ()
    cluster.rooms.assume(ask, fits.seats, math.inf)
    return fits.seats[0].devices


async def _reservation_id(cluster: Cluster, namespace: str, name: str, node: str) -> str:
    """The ledger learns of an expiry or a deletion only through the operator, which may be down."""
    try:
        lease = parse_or_set_aside(LEASES, Lease.from_json, await cluster.api.get(LEASES, name, namespace))
    except NotFound:
        raise Refused(Reason.WAITING_FOR_RESERVATION) from None
    expired = lease.deadline is not None and cluster.clock() >= lease.deadline
    if lease.phase is not Phase.ACTIVE or lease.deleting or lease.node != node or expired:
        raise Refused(Reason.WAITING_FOR_RESERVATION)
    return lease.grant_id
