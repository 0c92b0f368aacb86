"""Compares ledgers and quotas with the pods and reservations.

The lists are not from one moment, and a grant takes several writes. So a mismatch counts only if it is there at every
look until the time is up.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from typing import NamedTuple

from gpulease.kube.api import LEASES, LEDGERS, PODS, QUOTAS, Api
from gpulease.kube.set_aside import SetAsideObject
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import Ledger
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease.model.quantities import format_mib
from gpulease.model.quota import Quota
from gpulease.model.shares import Holder, per_card
from gpulease.rules.accounts import is_charged
from gpulease_cli.describe import holder_name
from gpulease_cli.doctor.finding import Finding, Status
from gpulease_cli.reading import load
from gpulease_cli.session import Session
from gpulease_cli.words import counted

_OPERATOR = "the operator's sweep mends this; if it stays, see the operator's logs"
_LOOK_SECONDS = 2


class Books(NamedTuple):
    """One look at everything that the audit compares."""

    ledgers: Collection[Ledger]
    quotas: Collection[Quota]
    pods: Collection[Pod]
    leases: Collection[Lease]
    set_aside: Sequence[SetAsideObject] = ()


async def check(session: Session, *, patience: float) -> AsyncIterator[Finding]:
    give_up = time.monotonic() + patience
    books = await _read(session.api)
    lasting = list(mismatches(books))
    while any(finding.status is Status.FAULT for finding in lasting) and time.monotonic() < give_up:
        await asyncio.sleep(_LOOK_SECONDS)
        books = await _read(session.api)
        seen = set(lasting)
        lasting = [mismatch for mismatch in mismatches(books) if mismatch in seen]
    if not any(finding.status is Status.FAULT for finding in lasting):
        grants = counted(sum(len(ledger.grants) for ledger in books.ledgers), "grant")
        yield Finding("books", Status.OK, f"{grants} and {counted(len(books.quotas), 'quota')} match their holders")
    for finding in lasting:
        yield finding


async def _read(api: Api) -> Books:
    ledgers, quotas = await load(api, LEDGERS, Ledger.from_json), await load(api, QUOTAS, Quota.from_json)
    pods, leases = await load(api, PODS, Pod.from_json, labels=MANAGED_PODS), await load(api, LEASES, Lease.from_json)
    set_aside = [entry for cache in (ledgers, quotas, pods, leases) for entry in cache.set_aside.by_key.values()]
    return Books(ledgers.items.values(), quotas.items.values(), pods.items.values(), leases.items.values(), set_aside)


def mismatches(books: Books) -> Iterator[Finding]:
    if books.set_aside:  # what they hold is not known, so any mismatch could be a false one
        fix = "finish the upgrade, of this command too; an older gpulease grants and frees nothing there"
        yield from (_fault(entry.message, fix) for entry in books.set_aside)
        return
    holders: dict[Holder, Pod | Lease] = {pod.holder: pod for pod in books.pods if not pod.finished}
    holders |= {lease.holder: lease for lease in books.leases if lease.is_reservation}
    for ledger in books.ledgers:
        yield from _overbooking(ledger)
        yield from _leaks(ledger, holders)
    booked = {(ledger.name, grant.id, grant.holder) for ledger in books.ledgers for grant in ledger.grants}
    for holder, held in holders.items():
        for node in sorted({node for node, grant_id in _held(held) if (node, grant_id, holder) not in booked}):
            fix = "the node's plugin adopts it if it fits; otherwise the operator evicts it"
            yield _fault(f"{holder_name(holder)} is on {node}, whose ledger has no grant for it", fix)
    grants: dict[str, list[Grant]] = {}
    for grant in (grant for ledger in books.ledgers for grant in ledger.outer_grants):
        grants.setdefault(grant.holder.namespace, []).append(grant)
    for quota in books.quotas:
        yield from _charges(quota, grants.get(quota.namespace, []), holders)


def _held(holder: Pod | Lease) -> list[tuple[str, str]]:
    """The node and the id of each grant that it counts on."""
    if isinstance(holder, Pod):
        needs_none = holder.deleting or (holder.member is not None and holder.request is None)
        return [(holder.node, holder.grant_id)] if holder.node and not needs_none else []
    if holder.gang:
        return [
            (place.node, place.id) for place in holder.gang.places if place.devices and holder.phase is Phase.ACTIVE
        ]
    return [(holder.node, holder.grant_id)] if holder.has_grant else []


def _fault(message: str, fix: str) -> Finding:
    return Finding("books", Status.FAULT, message, fix)


def _overbooking(ledger: Ledger) -> Iterator[Finding]:
    for card in ledger.cards:
        memory, compute = ledger.booked.get(card.uuid, (0, 0))
        if memory > card.memory_mib or compute > 100:
            booked = f"{format_mib(memory)} of {format_mib(card.memory_mib)}, and {compute}% of its compute"
            yield _fault(f"{ledger.name}, GPU {card.index} is overbooked: {booked}", "drain that card")
    for reservation in ledger.reservations:
        reserved = per_card(reservation.devices)
        taken = per_card(share for grant in ledger.inside(reservation.id) for share in grant.devices)
        if any(memory > reserved.get(uuid, (0, 0))[0] for uuid, (memory, _) in taken.items()):
            yield _fault(f"the pods inside {holder_name(reservation.holder)} hold more than it does", "delete one")


def _leaks(ledger: Ledger, holders: dict[Holder, Pod | Lease]) -> Iterator[Finding]:
    for grant in ledger.grants:
        held = f"{ledger.name} keeps {format_mib(grant.memory_mib)} for {holder_name(grant.holder)}"
        holder = holders.get(grant.holder)
        if grant.reservation and ledger.grant(grant.reservation) is None:
            yield _fault(f"{held} inside a reservation that is gone, so it is not booked", "delete that pod")
        elif grant.stranded or (grant.closing and ledger.inside(grant.id)):
            continue  # on its way out, and kept on purpose
        elif holder is None:
            yield _fault(f"{held}, which has ended", "look for its processes on the node, and at the plugin's logs")
        elif not holder.committed(grant.id):
            yield _fault(f"{held} under a grant that was never completed", _OPERATOR)


def _charges(quota: Quota, grants: list[Grant], holders: dict[Holder, Pod | Lease]) -> Iterator[Finding]:
    name = f"the GPUQuota {quota.namespace}/{quota.name}"
    if not quota.swept:
        yield _fault(f"{name} has never been counted, so it admits nothing", _OPERATOR)
        return
    for grant_id in sorted(quota.charges.keys() - {grant.id for grant in grants}):
        yield _fault(f"{name} charges {format_mib(quota.charges[grant_id])} for no grant ({grant_id})", _OPERATOR)
    for grant in grants:
        if grant.holder in holders and is_charged(grant) and quota.charges.get(grant.id) != grant.memory_mib:
            held = f"{format_mib(grant.memory_mib)} of {holder_name(grant.holder)}"
            yield _fault(f"{name} does not charge the {held}", _OPERATOR)
    if quota.used_mib > quota.memory_mib or len(quota.charges) > quota.leases:
        yield Finding("books", Status.WARNING, f"{name} is over its limit, as happens when one is set below the use")
