"""What a waiting reservation, gang, growth or wake asks of the planner. A waiting pod's ask is `Pod.ask`."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpulease.model.ask import Ask, Purpose
from gpulease.model.gang import MAX_MEMBERS, GangRecord, Member
from gpulease.model.grant import Grant, ParkState
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.pod import Pod
from gpulease.model.priority_class import ClassQuota, PriorityClass
from gpulease.model.quantities import quoted
from gpulease.rules.amending import growth_ask, wanted_sizes, wants_room

_NO_CLASS = PriorityClass(version=0, value=0, default=True, may_preempt=True)


def reservation_ask(lease: Lease, classes: Mapping[str, PriorityClass]) -> Ask | None:
    """Returns a reservation's ask, or None if its spec is invalid or its class does not exist.

    Without a class it gets the default, as a pod would.
    """
    name = _class_name(lease, classes)
    chosen = classes.get(name) if name else _NO_CLASS
    if chosen is None or lease.request is None:
        return None
    member = Member(lease.holder, lease.request, lease.demands)
    return Ask(lease.holder, (member,), chosen.value, lease.created_at, chosen.may_preempt)


def class_objection(lease: Lease, classes: Mapping[str, PriorityClass], quotas: Iterable[ClassQuota]) -> str:
    """Why a reservation may not have its class, if a pod of its namespace could not. `quotas` are that namespace's."""
    if not (name := _class_name(lease, classes)):
        return ""
    if name not in classes:
        return f"there is no PriorityClass {quoted(name)}; create it"
    covering = [quota for quota in quotas if quota.covers(name)]
    if forbidding := min((quota.name for quota in covering if quota.admits_none), default=""):
        return f"ResourceQuota {forbidding} allows this namespace no pods of PriorityClass {name}; use another class"
    # An API server can be set to admit a class only where a quota names it. For these, that is usual.
    if name.startswith("system-") and not covering and lease.namespace != "kube-system":
        return (
            f"PriorityClass {name} is for the cluster's own parts; use another, or have a ResourceQuota here allow it"
        )
    return ""


def _class_name(lease: Lease, classes: Mapping[str, PriorityClass]) -> str:
    defaults = (name for name, priority_class in classes.items() if priority_class.default)
    return lease.spec.priority_class_name or min(defaults, key=lambda name: classes[name].value, default="")


def waiting_members(pods: Sequence[Pod]) -> list[tuple[Pod, Member]]:
    """A gang's pods that can still be given a place, the oldest first.

    Once a pod is through its gate, only the extender holds it back, and a pod without a GPU never comes there.
    """
    found = (
        (pod, member) for pod in pods if (member := pod.in_gang) and pod.waiting and (member.gated or member.request)
    )
    return sorted(found, key=lambda pair: (pair[0].created_at, pair[0].name))


def gang_ask(lease: Lease, pods: Sequence[Pod], now: float) -> Ask | None:
    """Returns a gang's ask, or None until the gang is complete.

    It ranks as the least of its members, and has waited as long as the oldest.
    """
    record, waiting = lease.gang or GangRecord(), waiting_members(pods)
    sizes = {member.size for _, member in waiting if member.size} or {record.size}
    # The record has a smaller size where the operator has found that fewer members will ever come.
    size = min(*sizes, record.size or MAX_MEMBERS + 1)
    chosen = [(pod, member) for pod, member in waiting if not member.other_gates][:size]
    if len(sizes) > 1 or not 1 < len(chosen) == size <= MAX_MEMBERS or now < (record.retry_at or 0):
        return None
    return Ask(
        lease.holder,
        tuple(member for _, member in chosen),
        priority=min(pod.priority for pod, _ in chosen),
        created_at=chosen[0][0].created_at,
        may_preempt=all(pod.may_preempt for pod, _ in chosen),
        purpose=Purpose.START_GANG,
        avoid=record.avoid,
    )


def further_ask(ledger: Ledger, grant: Grant, lease: Lease | None, pod: Pod | None) -> Ask | None:
    """The room that a committed grant still needs in order to wake, or to have the size that its lease asks for."""
    if grant.parking and wants_room(grant) and grant.is_off_card:
        if pod is None or pod.leaving or (lease and lease.phase is Phase.REVOKING):
            return None
        return replace(wake_ask(ledger, grant, grant.parking.wake_at or 0), may_preempt=pod.may_preempt)
    if not may_resize(lease, grant):
        return None
    asked_at = grant.elastic.held_since if grant.elastic and grant.holds_a_call else lease and lease.spec.resize_time
    ask = growth_ask(ledger, grant, wanted_sizes(lease, ledger, grant), asked_at or grant.granted_at)
    return ask and replace(ask, may_preempt=pod is None or pod.may_preempt)


def wake_ask(ledger: Ledger, grant: Grant, asked_at: float) -> Ask:
    """What a pod that is off its cards asks for, or would ask for if it wanted to wake."""
    assert grant.parking is not None
    ask = growth_ask(ledger, grant, grant.parking.sizes, asked_at)
    assert ask is not None
    return replace(ask, may_preempt=grant.parking.may_preempt)


def may_resize(lease: Lease | None, grant: Grant) -> bool:
    """An elastic grant follows its pod for as long as that runs, whatever has become of its lease."""
    is_resized = lease and lease.spec.resize_time and lease.phase is Phase.ACTIVE and lease.grant_id == grant.id
    return bool(is_resized or grant.elastic) and grant.park_state is ParkState.AWAKE


def may_have_room_made(ask: Ask) -> bool:
    """The pods inside a reservation do not displace each other."""
    return ask.request.lease is None


def nodes_for(ask: Ask, nodes: Iterable[Node]) -> list[str]:
    """Returns the nodes to offer a request that kube-scheduler has not filtered.

    The planner checks a gang's members itself.
    """
    return [node.name for node in nodes if ask.is_gang or ask.members[0].demands.accept(node)]
