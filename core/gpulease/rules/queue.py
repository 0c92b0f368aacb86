"""The one order in which waiting requests are served, and a reservation's place in it."""

from collections.abc import Mapping
from typing import Protocol

from gpulease.model.ask import Ask
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger, Nomination, Share
from gpulease.model.priority_class import PriorityClass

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
    if name := lease.spec.get("priorityClassName"):
        chosen = classes.get(name)
    else:
        defaults = (each for each in classes.values() if each.default)
        chosen = min(defaults, key=lambda each: each.value, default=_NO_CLASS)
    if chosen is None or lease.request is None:
        return None
    return Ask(lease.holder, lease.request, chosen.value, lease.created_at, chosen.may_preempt)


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
