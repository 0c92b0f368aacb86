"""When the ledger of a deleted node goes too. Until then it keeps the books for the node's return."""

import math
from typing import NamedTuple

from msgspec import Struct


class LedgerFacts(Struct, frozen=True):
    """One node's name, as the caches show it."""

    has_ledger: bool
    has_node: bool
    node_gone_since: float | None  # from the last `Retention`
    retention: float
    now: float


class Retention(NamedTuple):
    """Whether to delete the ledger now, and what to remember if not."""

    delete: bool = False
    node_gone_since: float | None = None
    requeue_at: float = math.inf


def decide_retention(facts: LedgerFacts) -> Retention:
    if facts.has_node or not facts.has_ledger:
        return Retention()
    since = facts.now if facts.node_gone_since is None else facts.node_gone_since
    delete_at = since + facts.retention
    return Retention(True, since) if facts.now >= delete_at else Retention(False, since, delete_at)
