"""Decides, for the pods of one controller that park, which get traffic, which are woken, and which go first."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from gpulease.model.grant import Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.pod import Pod
from gpulease.planner.answers import Fits, FitsAfter
from gpulease.planner.plan import plan
from gpulease.planner.snapshot import Snapshot
from gpulease.rules.asks import wake_ask
from gpulease.rules.parking import last_worked

# A ReplicaSet removes the pod with the lowest cost first. These values are odd so that no owner's is taken for ours.
_COST_WHILE_SERVING, _COST_OTHERWISE = "-4801", "-4802"


class Outlook(IntEnum):
    """How soon a pod could answer a request, from the soonest."""

    AWAKE = 0
    RESTORING = 1
    HAS_ROOM = 2
    AFTER_OTHERS = 3  # they must give way first, and need not be waited for
    UNCERTAIN = 4
    HELD = 5
    NEVER = 6  # it is not Ready, or is leaving, so no Service sends it anything


class Replica(NamedTuple):
    """One bound pod of the controller."""

    pod: Pod
    node: str
    grant: Grant
    outlook: Outlook


def replica_of(snapshot: Snapshot, pod: Pod) -> Replica | None:
    ledger = snapshot.ledgers.get(pod.node)
    grant = ledger.grant(pod.grant_id) if ledger else None
    return Replica(pod, pod.node, grant, _outlook(snapshot, pod, ledger, grant)) if ledger and grant else None


def _outlook(snapshot: Snapshot, pod: Pod, ledger: Ledger, grant: Grant) -> Outlook:
    if pod.leaving or not pod.ready or grant.park_state is ParkState.LOST:
        return Outlook.NEVER
    if grant.parking is None or grant.park_state is ParkState.AWAKE:
        return Outlook.AWAKE
    if grant.parking.held:
        return Outlook.HELD
    if not grant.is_off_card:
        return Outlook.RESTORING if grant.park_state is ParkState.PARKED else Outlook.UNCERTAIN
    ask = wake_ask(ledger, grant, grant.parking.wake_at or snapshot.clock())
    if ask.holder.uid in snapshot.rooms.assumptions:
        return Outlook.RESTORING
    answer = plan(snapshot, ask, [ledger.name], keep=False)
    return (
        Outlook.HAS_ROOM
        if isinstance(answer, Fits)
        else Outlook.AFTER_OTHERS
        if isinstance(answer, FitsAfter)
        else Outlook.UNCERTAIN
    )


def soonest(replicas: Sequence[Replica]) -> Replica:
    """The one that answers for those without the label. Among equals the label stays where it is."""
    return min(replicas, key=lambda replica: (replica.outlook, not replica.pod.serving, replica.pod.name))


def should_serve(replica: Replica, stand_in: Replica) -> bool:
    """Only a pod that is off its cards is without the label, and only while a sibling can answer in its place."""
    return replica is stand_in or not replica.grant.is_off_card or stand_in.outlook is Outlook.NEVER


def deletion_cost(replica: Replica, *, serves: bool) -> str | None:
    """What its annotation should say. A scale-down takes parked pods first, and of those the serving one last."""
    pod = replica.pod
    is_owners = pod.deletion_cost not in (None, _COST_WHILE_SERVING, _COST_OTHERWISE)
    if is_owners or not pod.workload.startswith(("Deployment/", "ReplicaSet/")):
        return pod.deletion_cost
    if not replica.grant.is_off_card:
        return None
    return _COST_WHILE_SERVING if serves else _COST_OTHERWISE


def reinforcement(replicas: Sequence[Replica]) -> Replica | None:
    """The parked pod to wake because all of its siblings that are awake work without a pause. They come one by one."""
    awake = [replica.grant for replica in replicas if replica.outlook is Outlook.AWAKE]
    stretches = [grant.parking.busy_since for grant in awake if grant.parking and grant.parking.busy_since]
    is_one_waking = any(replica.grant.parking and replica.grant.parking.wake_at for replica in replicas)
    if not awake or len(stretches) < len(awake) or is_one_waking:
        return None

    def would_help(replica: Replica) -> bool:
        # One that has gone idle while they were busy gets no share of their work, as in a StatefulSet of notebooks.
        was_needless = last_worked(replica.grant, math.inf) > max(stretches)
        takes_their_turn = replica.outlook is Outlook.UNCERTAIN and any(map(replica.grant.shares_a_card_with, awake))
        can_wake = replica.grant.is_off_card and replica.outlook < Outlook.HELD and not replica.pod.is_of_job
        return can_wake and not (was_needless or takes_their_turn)

    candidates = list(filter(would_help, replicas))
    return soonest(candidates) if candidates else None
