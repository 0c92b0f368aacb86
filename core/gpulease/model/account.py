"""An account limits what some namespaces hold. It is a GPUQuota, or a GPUTeam that has a limit.

Charges are kept by grant id, so a repeated charge or refund changes nothing.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.cards import CardBudget, Cards, added, as_cards
from gpulease.model.ledger import Ledger
from gpulease.model.names import Json
from gpulease.model.reasons import Reason, Refused
from gpulease.model.shares import Share
from gpulease.model.stored import Kind, Requires, Stored


class Cost(NamedTuple):
    """What a grant or a request takes, in every measure that an account can limit."""

    memory_mib: int = 0
    leases: int = 0
    cards: Cards = ()

    @classmethod
    def of(cls, ledger: Ledger, shares: Collection[Share], leases: int = 1) -> "Cost":
        return cls(sum(share.memory_mib for share in shares), leases, cards_of(ledger, shares))

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        parts = list(costs)
        memory_mib, leases = sum(cost.memory_mib for cost in parts), sum(cost.leases for cost in parts)
        return cls(memory_mib, leases, added(cost.cards for cost in parts))

    def __neg__(self) -> "Cost":
        return Cost(-self.memory_mib, -self.leases, tuple((model, -amount) for model, amount in self.cards))


def cards_of(ledger: Ledger, shares: Iterable[Share]) -> Cards:
    return as_cards(
        (card.model, share.memory_mib, card.whole_mib) for share in shares if (card := ledger.card(share.uuid))
    )


class Headroom(Struct, frozen=True):
    """What all of a request's accounts still admit, and what is left of its team's guarantee."""

    memory_mib: float = math.inf
    leases: float = math.inf
    limit_mib: float = math.inf  # the most that one request could ever get
    untrackable: bool = False  # an account has as many charges as it can store
    limit: CardBudget | None = None
    guarantee: CardBudget | None = None  # it refuses nothing; beyond it, a request borrows
    members: Collection[str] = ()  # the namespaces that share `limit`

    @property
    def budget_mib(self) -> float:
        return 0 if self.leases < 1 or self.untrackable else self.memory_mib

    @property
    def is_bounded(self) -> bool:
        """Whether any account could refuse anything. If none could, nothing need be counted."""
        return self.memory_mib < math.inf or self.leases < math.inf or self.limit is not None

    @property
    def within_guarantee(self) -> "Headroom":
        """The same, with its team's guarantee for a further limit."""
        return self.least(Headroom(limit=self.guarantee)) if self.guarantee else self

    def less(self, cost: Cost) -> "Headroom":
        if not self.is_bounded:
            return self
        limit = self.limit.less(cost.cards) if self.limit and cost.cards else self.limit
        return replace(
            self, memory_mib=self.memory_mib - cost.memory_mib, leases=self.leases - cost.leases, limit=limit
        )

    def less_of(self, cost: Cost, of_namespace: str, own_namespace: str) -> "Headroom":
        """Takes off another holder's cost, from those of the accounts that its namespace shares."""
        in_quotas = cost if of_namespace == own_namespace else Cost()
        return self.less(in_quotas._replace(cards=cost.cards if of_namespace in self.members else ()))

    def least(self, other: "Headroom") -> "Headroom":
        return replace(
            self,
            memory_mib=min(self.memory_mib, other.memory_mib),
            leases=min(self.leases, other.leases),
            limit_mib=min(self.limit_mib, other.limit_mib),
            untrackable=self.untrackable or other.untrackable,
            limit=self.limit.least(other.limit) if self.limit and other.limit else self.limit or other.limit,
        )

    def guarantees(self, cards: Cards) -> bool:
        return self.guarantee is not None and self.guarantee.admits(cards)

    def refusal(self, cost: Cost) -> Reason | None:
        over_limit = self.limit if self.limit and not self.limit.admits(cost.cards) else None
        if cost.memory_mib > self.limit_mib:
            return Reason.EXCEEDS_QUOTA
        if over_limit and not over_limit.limit_admits(cost.cards):
            return Reason.EXCEEDS_TEAM_LIMIT
        if self.untrackable:
            return Reason.TOO_MANY_CHARGES
        if cost.memory_mib > self.budget_mib or cost.leases > max(self.leases, 0):
            return Reason.WAITING_FOR_QUOTA
        return Reason.WAITING_FOR_TEAM_LIMIT if over_limit else None


UNLIMITED = Headroom()

# A charge as its account stores it: MiB in a quota, and millionths of a card by model in a team.
Charge = Any


class AccountStatus(Stored, frozen=True):
    """What every kind of account stores."""

    requires: Requires = ()
    charges: Mapping[str, Charge] = {}
    swept: Annotated[bool, "Whether the grants older than its limits are counted. Until then they admit nothing."] = (
        False
    )
    amendment_id: Annotated[str, "The last resize that was charged. Writing it keeps a sweep from undoing that."] = ""


class AccountKey(NamedTuple):
    """Names an account. A team has no namespace."""

    namespace: str
    name: str


class Account(Struct, frozen=True, dict=True):
    """One version of an account. Edits return a new one. Each kind says what it measures and how it stores that."""

    KIND: ClassVar[Kind]

    name: str
    uid: str = ""
    version: int = 0
    namespace: str = ""
    status: AccountStatus = AccountStatus()

    @property
    def limits(self) -> Sequence[float]:
        """The most that it admits, in each of its measures."""
        raise NotImplementedError

    @property
    def headroom(self) -> Headroom:
        raise NotImplementedError

    @property
    def holders_give_way(self) -> bool:
        """Whether a request may displace the account's own holders when the account is full."""
        raise NotImplementedError

    def measure(self, cost: Cost) -> Sequence[int]:
        """What the cost takes of each of the `limits`."""
        raise NotImplementedError

    def charge_for(self, cost: Cost) -> Charge:
        raise NotImplementedError

    def size_of(self, charge: Charge) -> int:
        """A figure by which two charges for the same grant can be compared."""
        raise NotImplementedError

    @cached_property
    def has_limit(self) -> bool:
        """Only an account that has one is charged."""
        return True

    @property
    def key(self) -> AccountKey:
        return AccountKey(self.namespace, self.name)

    @property
    def charges(self) -> Mapping[str, Charge]:
        return self.status.charges

    @property
    def swept(self) -> bool:
        return self.status.swept

    def to_json(self) -> Json:
        return self.KIND.status_write(self.namespace, self.name, self.uid, self.version, self.status)

    def with_status(self, **changes: Any) -> Self:
        return replace(self, status=replace(self.status, **changes))

    def charged(self, grant_id: str, cost: Cost) -> Self:
        """Raises Refused. The limits are checked even if a sweep has added this charge, since a sweep checks none."""
        others = self.refunded({grant_id})
        if reason := others.headroom.refusal(cost):
            raise Refused(reason)
        return others.with_status(charges={**others.charges, grant_id: self.charge_for(cost)})

    def charged_for_growth(self, grant_id: str, cost: Cost, amendment_id: str) -> Self:
        """Only a sweep lowers a charge, and only on the version that it judged. The id makes this another version."""
        raised = self.charged(grant_id, cost)
        is_lower = grant_id in self.charges and self.size_of(raised.charges[grant_id]) < self.size_of(
            self.charges[grant_id]
        )
        return (self if is_lower else raised).with_status(amendment_id=amendment_id)

    def refunded(self, grant_ids: Collection[str]) -> Self:
        if not any(grant_id in self.charges for grant_id in grant_ids):
            return self
        return self.with_status(charges={key: charge for key, charge in self.charges.items() if key not in grant_ids})


def headroom_of(accounts: Iterable[Account]) -> Headroom:
    left = UNLIMITED
    for account in accounts:
        left = left.least(account.headroom)
    return left
