"""An elastic grant's bounds, the sizes that it should have, and the ledger's edits for its node's wishes.

The node only wishes. The operator grows or shrinks the grant by an ordinary amendment, or writes a refusal.
"""

import operator
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpulease.model.grant import Elastic, Grant, ParkState
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.names import ELASTIC_FEATURE
from gpulease.model.request import Request
from gpulease.model.shares import POD, Sizes
from gpulease.rules.placement import percent_of

# A growth books this much beyond its need where that is free, so that loading a model takes few amendments.
_AHEAD_SHARE, _LEAST_AHEAD_MIB = 1 / 3, 512
# Less than this is not worth the writes of a trim, and a trim leaves as much to spare.
STEP_MIB = 256


def bounds_of(request: Request, ledger: Ledger, grant: Grant) -> Elastic | None:
    """What a request's sizes come to on a grant's cards. Only the cap's library can hold an allocation."""
    is_offered = ELASTIC_FEATURE in ledger.features or grant.elastic is not None
    if not (request.is_elastic and is_offered and grant.is_capped and grant.holder.kind == POD):
        return None
    certain, maximum = [], []
    for share in grant.entitled:
        card_mib = card.memory_mib if (card := ledger.card(share.uuid)) else share.memory_mib
        certain.append(request.memory_mib or percent_of(card_mib, request.memory_percent or 100))
        most = min(
            request.max_mib or percent_of(card_mib, request.max_percent or 100),
            card_mib,
            grant.admitted_mib or card_mib,
        )
        maximum.append(max(most, certain[-1]))
    return replace(grant.elastic or Elastic((), ()), certain=tuple(certain), maximum=tuple(maximum))


def wanted_bounds(lease: Lease | None, ledger: Ledger, grant: Grant) -> Elastic | None:
    is_resized = lease is not None and lease.spec.resize_time and lease.grant_id == grant.id
    return bounds_of(lease.request, ledger, grant) if lease and lease.request and is_resized else grant.elastic


def within(bounds: Elastic, sizes: Sizes) -> Sizes:
    return tuple(map(min, map(max, sizes, bounds.certain), bounds.maximum))


def target_of(bounds: Elastic, grant: Grant) -> Sizes:
    """A held allocation is served first, so that it does not wait behind a larger `memory` that has no room yet."""
    if grant.holds_a_call:
        return tuple(map(max, grant.sizes, map(min, bounds.wanted, bounds.maximum)))
    return within(bounds, bounds.wanted if bounds.wanted and bounds.held_since is None else grant.sizes)


def steps_ahead(grant: Grant, need: Sizes) -> Iterator[Sizes]:
    """The sizes beyond its need to try for a held allocation, from the largest."""
    assert grant.elastic is not None
    cards = zip(need, grant.sizes, strict=True)
    ahead = [max(int(mib * _AHEAD_SHARE), _LEAST_AHEAD_MIB) if mib > size else 0 for mib, size in cards]
    while any(ahead):
        yield tuple(map(max, need, map(min, map(operator.add, need, ahead), grant.elastic.maximum)))
        ahead = [mib // 2 for mib in ahead]


def covering(grant: Grant, used_mib: Mapping[str, int]) -> Sizes:
    """The sizes, in whole steps and with some to spare, that hold this much on each of its cards."""
    return tuple((used_mib.get(share.uuid, 0) + 64) // STEP_MIB * STEP_MIB + STEP_MIB for share in grant.devices)


def held(ledger: Ledger, grant_id: str, uuid: str, need_mib: int, now: float) -> Ledger:
    """Records that an allocation waits for this size on one card."""
    if (grant := ledger.grant(grant_id)) is None or grant.vacated:
        return ledger
    wanted = tuple(need_mib if share.uuid == uuid else 0 for share in grant.devices)
    return _wishing(ledger, grant, wanted, now)


def withdrawn(ledger: Ledger, seen: Grant) -> Ledger:
    """The allocation no longer waits."""
    return _wishing(ledger, grant) if (grant := _same_wish(ledger, seen)) else ledger


def refused(ledger: Ledger, seen: Grant, why: str) -> Ledger:
    """An amendment that has begun for the allocation stands, since another operator has found room."""
    grant = _same_wish(ledger, seen)
    if grant is None or grant.elastic is None or not grant.holds_a_call or (grant.amendment and grant.amendment.target):
        return ledger
    return ledger.changed(grant.id, elastic=replace(grant.elastic, refusal=why))


def trimmed(ledger: Ledger, grant: Grant, used_mib: Mapping[str, int]) -> Ledger:
    """Asks for the sizes that hold what it has lately used. That is more than it has if a trim came too soon."""
    if grant.elastic is None or grant.holds_a_call or grant.park_state is not ParkState.AWAKE:
        return ledger
    if grant.amendment and not grant.amendment.in_use:
        return ledger
    cards = zip(grant.devices, grant.sizes, within(grant.elastic, covering(grant, used_mib)), strict=True)
    wanted = tuple(
        min(enough, share.memory_mib)
        if enough <= size - STEP_MIB or enough == least or used_mib.get(share.uuid, 0) > size
        else size
        for (share, size, enough), least in zip(cards, grant.elastic.certain, strict=True)
    )
    is_asked = grant.elastic.held_since is None and grant.elastic.wanted
    return ledger if wanted == (is_asked or grant.sizes) else _wishing(ledger, grant, wanted)


def once_amended(grant: Grant) -> Elastic | None:
    """Its wish is over once a committed amendment has met it."""
    return grant.elastic if grant.elastic is None or grant.holds_a_call else _without_wish(grant.elastic)


def _without_wish(elastic: Elastic) -> Elastic:
    return replace(elastic, wanted=(), held_since=None, refusal="")


def _wishing(ledger: Ledger, grant: Grant, wanted: Sizes = (), held_since: float | None = None) -> Ledger:
    elastic = grant.elastic and replace(_without_wish(grant.elastic), wanted=wanted, held_since=held_since)
    return ledger.changed(grant.id, elastic=elastic)


def _same_wish(ledger: Ledger, seen: Grant) -> Grant | None:
    grant = ledger.grant(seen.id)
    is_same = grant and grant.elastic and seen.elastic and grant.elastic.held_since == seen.elastic.held_since
    return grant if is_same else None
