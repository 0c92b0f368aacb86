"""The one order in which waiting requests are served, and a reservation's place in it."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger, Nomination, NominationReason, Share
from gpulease.model.priority_class import ClassQuota, PriorityClass
from gpulease.model.quantities import quoted

_NO_CLASS = PriorityClass(version=0, value=0, default=True, may_preempt=True)


T = TypeVar("T")


def queue_key(ask: Ask) -> tuple[bool, int, float, float]:
    """Lower goes first: the guaranteed, then by priority, then the team that borrows least, then by age."""
    return not ask.guaranteed, -ask.priority, ask.borrowing, ask.created_at


def in_turn(
    lines: Iterable[Sequence[T]], key: Callable[[T], Any], gives_up: Callable[[T], bool] = lambda _: False
) -> Iterator[T]:
    """Merges lines that are each in order. A key may rise meanwhile, as when its team is served.

    Once the head of a line `gives_up`, the rest of that line is passed over.
    """
    waiting = [deque(line) for line in lines if line]
    heads = [(key(line[0]), number) for number, line in enumerate(waiting)]
    heapq.heapify(heads)
    while heads:
        known, number = heapq.heappop(heads)
        line = waiting[number]
        if key(line[0]) == known:
            yield line.popleft()
        if line and not gives_up(line[0]):
            heapq.heappush(heads, (key(line[0]), number))


def reservation_ask(lease: Lease, classes: Mapping[str, PriorityClass]) -> Ask | None:
    """None if its spec is invalid or its class does not exist. Without a class it gets the default, as a pod would."""
    name = _class_name(lease, classes)
    chosen = classes.get(name) if name else _NO_CLASS
    if chosen is None or lease.request is None:
        return None
    return Ask(lease.holder, lease.request, chosen.value, lease.created_at, chosen.may_preempt)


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
    defaults = (name for name, each in classes.items() if each.default)
    return lease.spec.get("priorityClassName") or min(defaults, key=lambda name: classes[name].value, default="")


def nominations_ahead(ledger: Ledger, ask: Ask) -> list[Nomination]:
    """The nominations whose room a request must leave alone. A nominee has the rank that its own was written with.

    Among equal ranks, a nominee gives way only to earlier nominations; otherwise two could block each other.
    """
    uid, ahead, passed_own = ask.holder.uid, [], False
    for_room = [each for each in ledger.nominations if each.reason is not NominationReason.QUOTA]
    guaranteed = ask.guaranteed or any(each.guaranteed for each in for_room if each.holder.uid == uid)
    for each in for_room:
        if each.holder.uid == uid:
            passed_own = True
        elif each.holder.uid not in ledger.holder_uids and _rank(each) >= (guaranteed, ask.priority + passed_own):
            ahead.append(each)
    return ahead


def nominated_ahead(ledger: Ledger, ask: Ask) -> list[Share]:
    return (
        [share for nomination in nominations_ahead(ledger, ask) for share in nomination.devices]
        if ledger.nominations
        else []
    )


def _rank(nomination: Nomination) -> tuple[bool, int]:
    return nomination.guaranteed, nomination.priority
