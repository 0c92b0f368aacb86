"""Which accounts a request is charged to, what they admit, and the charge itself.

An account is a GPUQuota, which counts MiB and leases, or a GPUTeam with a limit, which counts cards by model.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.ledger import Grant, Ledger
from gpulease.model.quota import Quota
from gpulease.model.reasons import Reason, Refused
from gpulease.model.team import Cards, Team, cards_of

Account = Quota | Team
# MiB for a quota, and `Cards` for a team. Either kind can be compared with itself.
Amount = Any

# These bound a quota and a team at about 500 KiB.
MAX_CHARGES, MAX_TEAM_CHARGES = 20_000, 8_000


class CardBudget(Struct, frozen=True):
    """What is left of a team's limit or of its guarantee, for each of its entries."""

    team: Team
    left: tuple[float, ...]

    def less(self, cards: Cards, sign: int = 1) -> "CardBudget":
        taken = self.team.by_entry(cards)
        return CardBudget(self.team, tuple(left - sign * each for left, each in zip(self.left, taken, strict=True)))

    def at_least(self, cards: Cards) -> "CardBudget":
        return CardBudget(self.team, tuple(map(max, self.left, self.team.by_entry(cards))))

    def admits(self, cards: Cards) -> bool:
        return all(not need or need <= left for need, left in zip(self.team.by_entry(cards), self.left, strict=True))


class Headroom(Struct, frozen=True):
    """What the tightest of a request's quotas still admits, and what its team does."""

    memory_mib: float = math.inf
    leases: float = math.inf
    limit_mib: float = math.inf  # the most that one request could ever get
    untrackable: bool = False
    limit: CardBudget | None = None
    guarantee: CardBudget | None = None  # it refuses nothing; beyond it, a request borrows
    members: Collection[str] = ()  # the namespaces that share `limit`

    @property
    def budget_mib(self) -> float:
        return 0 if self.leases < 1 or self.untrackable else self.memory_mib

    def less(self, memory_mib: int, leases: int, cards: Cards = (), sign: int = 1) -> "Headroom":
        limit = self.limit.less(cards, sign) if self.limit and cards else self.limit
        return replace(
            self, memory_mib=self.memory_mib - sign * memory_mib, leases=self.leases - sign * leases, limit=limit
        )

    def least(self, other: "Headroom") -> "Headroom":
        """`other` is of the same accounts."""
        limit = self.limit
        if limit and other.limit:
            limit = CardBudget(limit.team, tuple(map(min, limit.left, other.limit.left)))
        memory_mib, leases = min(self.memory_mib, other.memory_mib), min(self.leases, other.leases)
        return replace(self, memory_mib=memory_mib, leases=leases, limit=limit)

    @property
    def within_guarantee(self) -> "Headroom":
        """With its team's guarantee for a limit."""
        return replace(self, limit=self.guarantee).least(self) if self.guarantee else self

    def guarantees(self, cards: Cards) -> bool:
        return self.guarantee is not None and self.guarantee.admits(cards)

    def refusal(self, memory_mib: int, cards: Cards = ()) -> Reason | None:
        over_limit = self.limit if self.limit and not self.limit.admits(cards) else None
        if memory_mib > self.limit_mib:
            return Reason.EXCEEDS_QUOTA
        if over_limit and not _unused(over_limit.team).admits(cards):
            return Reason.EXCEEDS_TEAM_LIMIT
        if self.untrackable:
            return Reason.TOO_MANY_CHARGES
        if memory_mib > self.budget_mib:
            return Reason.WAITING_FOR_QUOTA
        return Reason.WAITING_FOR_TEAM_LIMIT if over_limit else None


UNLIMITED = Headroom()


def is_chargeable(ask: Ask) -> bool:
    """A pod inside a reservation is not, since the reservation has been charged for that room."""
    return ask.request.lease is None


def is_charged(grant: Grant) -> bool:
    """Whether it counts against its namespace's accounts while its holder lives."""
    return not grant.reservation and not grant.stranded


def accounts(ask: Ask, quotas: Iterable[Quota], team: Team | None = None) -> list[Account]:
    """Quotas in name order, and then the team, so that two attempts cannot each take one and both lose."""
    own = (quota.refunded({ask.replaces}) for quota in quotas if quota.namespace == ask.holder.namespace)
    if ask.grows:  # it needs no further lease
        own = (replace(quota, leases=quota.leases + 1) for quota in own)
    limited = [team.refunded({ask.replaces})] if team and team.has_limit else []
    return [*sorted(own, key=lambda quota: quota.name), *limited] if is_chargeable(ask) else []


def headroom(charged_to: Sequence[Account]) -> Headroom:
    left = UNLIMITED
    for each in charged_to:
        if isinstance(each, Team):
            used = each.charged if each.swept else [math.inf] * len(each.entries)
            rest = (
                entry.limit - taken if entry.limit < math.inf else math.inf
                for entry, taken in zip(each.entries, used, strict=True)
            )
            full = left.untrackable or len(each.charges) >= MAX_TEAM_CHARGES
            left = replace(left, limit=CardBudget(each, tuple(rest)), untrackable=full)
        else:
            left = Headroom(
                memory_mib=min(left.memory_mib, each.memory_mib - each.used_mib if each.swept else -math.inf),
                leases=min(left.leases, each.leases - len(each.charges)),
                limit_mib=min(left.limit_mib, each.memory_mib if each.leases else 0),
                untrackable=left.untrackable or len(each.charges) >= MAX_CHARGES,
            )
    return left


def amount_of(grant: Grant, ledger: Ledger, account: Account) -> Amount:
    return cards_of(ledger, grant.devices) if isinstance(account, Team) else grant.memory_mib


def charge(account: Account, grant_id: str, amount: Amount) -> Account:
    """Checks the limits even if a sweep has added this charge already, since a sweep checks none."""
    others = account.refunded({grant_id})
    left = headroom([others])
    if reason := left.refusal(0, amount) if isinstance(account, Team) else left.refusal(amount):
        raise Refused(reason)
    return with_charges(others, {grant_id: amount})


def with_charges(account: Account, amounts: Mapping[str, Amount]) -> Account:
    charges: Any = {**account.charges, **amounts}
    return replace(account, charges=charges)


def charge_growth(account: Account, grant_id: str, amount: Amount, amendment_id: str) -> Account:
    """Only a sweep lowers a charge, and only on the version that it judged. The id makes sure that this is another."""
    charged = charge(account, grant_id, max(amount, account.charges.get(grant_id, amount)))
    return replace(charged, amendment_id=amendment_id)


def _unused(team: Team) -> CardBudget:
    return CardBudget(team, tuple(entry.limit for entry in team.entries))
