"""Which charges a namespace's quotas, or a team, must drop, which they lack, and which have the wrong amount."""

import math
from collections.abc import Collection, Mapping, Sequence
from collections.abc import Set as AbstractSet

from msgspec import Struct
from msgspec.structs import replace

from gpulease.rules.quota import Account, Amount, with_charges

# A charge without a grant most likely means that the ledger's watch is behind the quota's, by less than this.
_WATCH_LAG = 2.0


class QuotaFacts(Struct, frozen=True):
    """One namespace or one team. All keys are grant ids. The quotas were read first, and everything else after them."""

    quotas: Sequence[Account]
    grants: Mapping[str, Amount]  # of each grant that is in a ledger and inside no reservation
    now: float
    sweep_interval: float
    ended: AbstractSet[str] = frozenset()  # of those: stranded, finished, or gone from a node that cannot tell more
    committed: AbstractSet[str] = frozenset()  # of those that lack a charge: committed, as live reads have shown
    # Of those charged with another amount: what a ledger that was read live after the quotas books.
    amounts: Mapping[str, Amount] = {}
    undecided: AbstractSet[str] = frozenset()  # of those: an attempt to resize it may be about to charge for itself
    removed: AbstractSet[str] = frozenset()  # seen to leave their ledger
    orphans: Mapping[str, float] = {}  # from the last `Corrections`
    # Only after a live list of the ledgers: grants that may exist though no ledger shows them, as before an adoption.
    claimed: Collection[str] | None = None
    incomplete: bool = False  # a ledger that is set aside may have more grants, so a new quota cannot be counted


class Corrections(Struct, frozen=True):
    """What to write to a namespace's quotas, and what to remember until the next sweep."""

    refunds: AbstractSet[str]
    charges: Mapping[str, Mapping[str, Amount]]  # by quota name; one that is listed counts as swept
    orphans: Mapping[str, float]  # charges without a grant, each with the time at which to list the ledgers for it

    @property
    def requeue_at(self) -> float:
        return min(self.orphans.values(), default=math.inf)

    def applied(self, quota: Account, judged: Account) -> Account:
        """A charge is added only to the version that was judged. On a later one, it could undo a refund."""
        if quota.version == judged.version and quota.name in self.charges:
            quota = replace(with_charges(quota, self.charges[quota.name]), swept=True)
        return quota.refunded(self.refunds)


def needs_live_list(facts: QuotaFacts) -> bool:
    """A cache cannot prove that a grant does not exist."""
    overdue = any(facts.now >= at for at in _orphans(facts).values())
    return overdue or (not facts.incomplete and any(not quota.swept for quota in facts.quotas))


def decide(facts: QuotaFacts) -> Corrections:
    """A grant is written before its charge, so a charge that has no grant in a later, live list has none for good."""
    charged, orphans = _charged(facts), _orphans(facts)
    refunds = (charged & facts.ended) | ((charged & facts.removed) - facts.grants.keys())
    if facts.claimed is not None:
        refunds |= {key for key in orphans if key not in facts.claimed}
        orphans = dict.fromkeys((key for key in orphans if key not in refunds), facts.now + facts.sweep_interval)
    countable = (quota for quota in facts.quotas if quota.swept or not facts.incomplete)
    return Corrections(refunds, {quota.name: _missing(quota, facts) for quota in countable}, orphans)


def _charged(facts: QuotaFacts) -> set[str]:
    return {key for quota in facts.quotas for key in quota.charges}


def _orphans(facts: QuotaFacts) -> dict[str, float]:
    without_grant = _charged(facts) - facts.grants.keys() - facts.removed
    return {key: facts.orphans.get(key, facts.now + _WATCH_LAG) for key in without_grant}


def _missing(quota: Account, facts: QuotaFacts) -> dict[str, Amount]:
    """Once a quota is swept, an attempt under way charges for itself. Doing it here could make two rivals both lose."""
    live = (key for key in facts.grants if key not in quota.charges and key not in facts.ended)
    missing = {key: facts.grants[key] for key in live if not quota.swept or key in facts.committed}
    charged = ((key, due, quota.charges.get(key, due)) for key, due in facts.amounts.items())
    return missing | {key: due for key, due, now in charged if now > due or (now < due and key not in facts.undecided)}
