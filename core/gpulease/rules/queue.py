"""The one order in which waiting requests are served, and a reservation's place in it."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger, Nomination, Share
from gpulease.model.priority_class import ClassQuota, PriorityClass
from gpulease.model.quantities import quoted

_NO_CLASS = PriorityClass(version=0, value=0, default=True, may_preempt=True)


class Queueable(Protocol):
    """Whatever has a place in the queue."""

    @property
    def priority(self) -> int: ...

    @property
    def created_at(self) -> float: ...


def queue_key(request: Queueable) -> tuple[int, float]:
    """Lower goes first: by priority, then by age."""
    return -request.priority, request.created_at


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


def nominations_ahead(ledger: Ledger, uid: str, priority: int) -> list[Nomination]:
    """The nominations whose room a request must leave alone.

    Among equal priorities, a nominee gives way only to earlier nominations; otherwise two could block each other.
    """
    ahead, passed_own = [], False
    for nomination in ledger.nominations:
        if nomination.holder.uid == uid:
            passed_own = True
        elif nomination.holder.uid not in ledger.holder_uids and nomination.priority >= priority + passed_own:
            ahead.append(nomination)
    return ahead


def nominated_ahead(ledger: Ledger, uid: str, priority: int) -> list[Share]:
    return [share for nomination in nominations_ahead(ledger, uid, priority) for share in nomination.devices]
