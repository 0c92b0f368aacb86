"""Which quotas a request is charged to, what they admit, and the charge itself."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from gpulease.model.ask import Ask
from gpulease.model.ledger import Grant
from gpulease.model.quota import Quota
from gpulease.model.reasons import Reason, Refused

# Bounds a quota at about 500 KiB.
MAX_CHARGES = 20_000


@dataclass(frozen=True, slots=True)
class Headroom:
    """What the tightest of a request's quotas still admits."""

    memory_mib: float = math.inf
    leases: float = math.inf
    limit_mib: float = math.inf  # the most that one request could ever get
    untrackable: bool = False

    @property
    def budget_mib(self) -> float:
        return 0 if self.leases < 1 or self.untrackable else self.memory_mib

    def less(self, memory_mib: int, leases: int) -> "Headroom":
        return replace(self, memory_mib=self.memory_mib - memory_mib, leases=self.leases - leases)

    def refusal(self, memory_mib: int) -> Reason | None:
        if memory_mib > self.limit_mib:
            return Reason.EXCEEDS_QUOTA
        if self.untrackable:
            return Reason.TOO_MANY_CHARGES
        return Reason.WAITING_FOR_QUOTA if memory_mib > self.budget_mib else None


UNLIMITED = Headroom()


def is_chargeable(ask: Ask) -> bool:
    """A pod inside a reservation is not, since the reservation has been charged for that room."""
    return ask.request.lease is None


def is_charged(grant: Grant) -> bool:
    """Whether it counts against its namespace's quotas while its holder lives."""
    return not grant.reservation and not grant.stranded


def accounts(ask: Ask, quotas: Iterable[Quota]) -> list[Quota]:
    """The quotas to charge. They are in name order, so that two attempts cannot each take one and both lose."""
    own = (quota.refunded({ask.replaces}) for quota in quotas if quota.namespace == ask.holder.namespace)
    if ask.grows:  # it needs no further lease
        own = (replace(quota, leases=quota.leases + 1) for quota in own)
    return sorted(own, key=lambda quota: quota.name) if is_chargeable(ask) else []


def headroom(quotas: Iterable[Quota]) -> Headroom:
    left = UNLIMITED
    for quota in quotas:
        left = Headroom(
            memory_mib=min(left.memory_mib, quota.memory_mib - quota.used_mib if quota.swept else -math.inf),
            leases=min(left.leases, quota.leases - len(quota.charges)),
            limit_mib=min(left.limit_mib, quota.memory_mib if quota.leases else 0),
            untrackable=left.untrackable or len(quota.charges) >= MAX_CHARGES,
        )
    return left


def charge(quota: Quota, grant_id: str, memory_mib: int) -> Quota:
    """Checks the limits even if a sweep has added this charge already, since a sweep checks none."""
    others = quota.refunded({grant_id})
    if reason := headroom([others]).refusal(memory_mib):
        raise Refused(reason)
    return replace(quota, charges={**others.charges, grant_id: memory_mib})


def charge_growth(quota: Quota, grant_id: str, memory_mib: int, amendment_id: str) -> Quota:
    """Only a sweep lowers a charge, and only on the version that it judged. The id makes sure that this is another."""
    charged = charge(quota, grant_id, max(memory_mib, quota.charges.get(grant_id, 0)))
    return replace(charged, amendment_id=amendment_id)
