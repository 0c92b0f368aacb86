"""Where the cap and parking are offered, why not, and what the cap's library does for a new grant.

A pod that asks for one itself goes only to cards that offer it. That is decided when it is placed: a grant that exists
is resized and woken whatever its node offers by then.
"""

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.card import SELF_TESTING, Card
from gpulease.model.grant import Grant, Library
from gpulease.model.ledger import Ledger
from gpulease.model.names import CAP_FEATURE, ELASTIC_FEATURE, FOR_CAP, PARK_FEATURE

OFFERABLE = CAP_FEATURE, PARK_FEATURE, ELASTIC_FEATURE
SANDBOXED = "it runs under a sandboxed runtime, where the node sees neither its processes nor what they allocate"


def offered_on(ledger: Ledger, card: Card) -> tuple[str, ...]:
    """Nobody has seen the cap's library work on a MIG instance, and the driver cannot checkpoint one."""
    if card.instance:
        return ()
    if ledger.closed == SELF_TESTING:  # nothing can be granted yet, and a waiter must not be told to give up
        return OFFERABLE
    return tuple(feature for feature in OFFERABLE if feature in ledger.features)


def why_not_offered(ledger: Ledger, card: Card, feature: str) -> str:
    """A clause that goes on from "because", or nothing if the card offers the feature."""
    if feature in offered_on(ledger, card):
        return ""
    if card.instance:
        return "a MIG instance has neither the cap nor parking"
    return why_node_lacks(ledger, feature)


def why_node_lacks(ledger: Ledger, feature: str) -> str:
    if feature == ELASTIC_FEATURE:
        is_too_old = CAP_FEATURE in ledger.features
        return (
            "the node's device plugin is too old for elastic memory"
            if is_too_old
            else why_node_lacks(ledger, CAP_FEATURE)
        )
    subject = "the cap" if feature == CAP_FEATURE else "parking"
    for test in ledger.self_tests:
        if failure := test.cap_failure if feature == CAP_FEATURE else test.failure:
            return f"the node's self-test of {subject} failed: {failure.rstrip('.')}"
    if feature == CAP_FEATURE:
        return "the node's device plugin has no usable library for the cap, or has not tested it yet"
    return "parking.enabled is off, or the node's device plugin has not tested parking yet"


def with_library(ledger: Ledger, ask: Ask, grant: Grant) -> Grant:
    """A new grant, with the decision that its pod's fraction, its containers' files and its lease all follow."""
    if not ask.wants_library:
        return grant
    if ask.wants_library != FOR_CAP and not may_yield(ledger, grant):
        return replace(grant, library=Library.ABSENT)
    cards = filter(None, (ledger.card(share.uuid) for share in grant.devices))
    causes = (why_not_offered(ledger, card, CAP_FEATURE) for card in cards)
    obstacle = SANDBOXED if grant.sandboxed else next(filter(None, causes), "")
    if obstacle:
        return replace(grant, library=Library.ABSENT, uncapped=obstacle)
    return replace(grant, library=Library.CAPS if ask.wants_library == FOR_CAP else Library.WATCHES)


def may_yield(ledger: Ledger, grant: Grant) -> bool:
    """A pod inside a reservation yields only together with that."""
    return (ledger.grant(grant.reservation) or grant).yield_after is not None
