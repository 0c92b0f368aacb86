"""Which charges an account must drop, which it lacks, and which have the wrong amount."""

import math
from collections.abc import Collection, Mapping
from collections.abc import Set as AbstractSet

from msgspec import Struct

from gpulease.model.account import Account, Charge

# A charge without a grant most likely means that the ledger's watch is behind the account's, by less than this.
_WATCH_LAG = 2.0


class AccountFacts(Struct, frozen=True):
    """One quota or one team. All keys are grant ids. The account was read first, and everything else after it."""

    account: Account
    grants: Mapping[str, Charge]  # of each grant that is in a ledger and inside no reservation
    now: float
    sweep_interval: float
    ended: AbstractSet[str] = frozenset()  # of those: stranded, finished, or gone from a node that cannot tell more
    committed: AbstractSet[str] = frozenset()  # of those that lack a charge: committed, as live reads have shown
    # Of those charged with another amount: what a ledger that was read live after the account books.
    amounts: Mapping[str, Charge] = {}
    undecided: AbstractSet[str] = frozenset()  # of those: an attempt to resize it may be about to charge for itself
    removed: AbstractSet[str] = frozenset()  # seen to leave their ledger
    orphans: Mapping[str, float] = {}  # from the last `Corrections`
    # Only after a live list of the ledgers: grants that may exist though no ledger shows them, as before an adoption.
    claimed: Collection[str] | None = None
    incomplete: bool = False  # a ledger that is set aside may have more grants, so a new account cannot be counted


class Corrections(Struct, frozen=True):
    """What to write to an account, and what to remember until its next sweep."""

    refunds: AbstractSet[str]
    charges: Mapping[str, Charge] | None  # None if it cannot be counted yet; otherwise it is swept from now on
    orphans: Mapping[str, float]  # charges without a grant, each with the time at which to list the ledgers for it

    @property
    def requeue_at(self) -> float:
        return min(self.orphans.values(), default=math.inf)

    def applied(self, live: Account, judged: Account) -> Account:
        """A charge is added only to the version that was judged. On a later one, it could undo a refund."""
        if live.version == judged.version and self.charges is not None:
            live = live.with_status(charges={**live.charges, **self.charges}, swept=True)
        return live.refunded(self.refunds)


def needs_live_list(facts: AccountFacts) -> bool:
    """A cache cannot prove that a grant does not exist."""
    overdue = any(facts.now >= at for at in _orphans(facts).values())
    return overdue or not (facts.incomplete or facts.account.swept)


def decide_corrections(facts: AccountFacts) -> Corrections:
    """A grant is written before its charge, so a charge that has no grant in a later, live list has none for good."""
    charged, orphans = set(facts.account.charges), _orphans(facts)
    refunds = (charged & facts.ended) | ((charged & facts.removed) - facts.grants.keys())
    if facts.claimed is not None:
        refunds |= {key for key in orphans if key not in facts.claimed}
        orphans = dict.fromkeys((key for key in orphans if key not in refunds), facts.now + facts.sweep_interval)
    return Corrections(refunds, _missing(facts) if facts.account.swept or not facts.incomplete else None, orphans)


def _orphans(facts: AccountFacts) -> dict[str, float]:
    without_grant = facts.account.charges.keys() - facts.grants.keys() - facts.removed
    return {key: facts.orphans.get(key, facts.now + _WATCH_LAG) for key in without_grant}


def _missing(facts: AccountFacts) -> dict[str, Charge]:
    """Once it is swept, an attempt under way charges for itself. Doing that here could make two rivals both lose."""
    account = facts.account
    live = (key for key in facts.grants if key not in account.charges and key not in facts.ended)
    missing = {key: facts.grants[key] for key in live if not account.swept or key in facts.committed}
    for key, due in facts.amounts.items():
        charged = account.charges.get(key, due)
        if charged != due and (account.size_of(charged) > account.size_of(due) or key not in facts.undecided):
            missing[key] = due
    return missing
