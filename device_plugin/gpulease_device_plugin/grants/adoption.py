"""Putting back the grants of holders that are on this node and not in its ledger, as after the ledger was deleted."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpulease.kube.api import LEASES, PODS, Api, pages
from gpulease.kube.set_aside import parse_or_set_aside, strings_in
from gpulease.model import names
from gpulease.model.grant import Grant
from gpulease.model.grant_annotations import from_annotations
from gpulease.model.lease import Lease
from gpulease.model.lease_status import recorded_grants
from gpulease.model.ledger import Ledger, Refusal
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason
from gpulease.model.shares import LEASE, Holder, Share, per_card
from gpulease.rules.room import misfit, open_reservation, room_inside, room_of


class Claims(Struct, frozen=True):
    """What holders say that they hold. A pod whose annotations name no grant has None."""

    reservations: list[Grant] = []
    pods: list[tuple[Holder, Grant | None]] = []

    reservation_names: dict[str, str] = {}  # of the pods inside one, by UID
    unstarted: set[str] = msgspec.field(default_factory=set)  # the UIDs of the pods that are still Pending


def needs_grant(pod: Pod) -> bool:
    return pod.managed and pod.request is not None and not pod.finished


def holds_grant(pod: Pod, ledger: Ledger) -> bool:
    grant = ledger.grant(pod.grant_id)
    return grant is not None and grant.holder.uid == pod.uid


async def read_claims(api: Api, node: str, *, reservations: bool) -> Claims:
    """From live lists: a stale one would bring back the grant of a pod that has left."""
    claims = Claims()
    if reservations:
        async for listing in pages(api, LEASES, labels=f"!{names.POD_LABEL}"):
            # Only one that mentions this node is parsed, so that an unreadable one elsewhere does not keep it closed.
            nearby = (body for body in listing.items if node in strings_in(body))
            leases = (parse_or_set_aside(LEASES, Lease.from_json, body) for body in nearby)
            holders = (lease for lease in leases if lease.is_reservation)
            claims.reservations.extend(grant for lease in holders for grant in recorded_grants(lease, node))
    async for listing in pages(api, PODS, fields=f"spec.nodeName={node}"):
        for body in listing.items:
            if needs_grant(pod := parse_or_set_aside(PODS, Pod.from_json, body)):
                claims.pods.append((pod.holder, from_annotations(body)))
                if pod.phase == "Pending":
                    claims.unstarted.add(pod.uid)
                if name := pod.outer_lease:
                    claims.reservation_names[pod.uid] = name
    return claims


def with_adopted(ledger: Ledger, claims: Claims, now: float) -> Ledger:
    """Oldest first. Cordons do not count. Nor does unaccounted memory, since most of it is what these pods use."""
    occupied = {grant.reservation for _, grant in claims.pods if grant}
    for reservation in claims.reservations:
        if reservation.closing and reservation.id not in occupied:
            continue  # its lease still names it, but it may have been freed, and its room given to another
        if not ledger.grant(reservation.id) and not _objection(ledger, reservation):
            ledger = ledger.with_grant(reservation)
    refusals = []
    for holder, grant in sorted(claims.pods, key=lambda claim: _turn(claim[1], claims)):
        if grant is None:
            refusals.append(Refusal(holder, "it was bound without a grant, and so not by gpulease's scheduler"))
        elif named := ledger.grant(grant.id):
            if named.holder.uid != holder.uid:
                refusals.append(Refusal(holder, "the grant that it names belongs to another holder"))
        else:
            housed, grant = _housed(ledger, grant, claims.reservation_names.get(holder.uid, ""), now)
            if objection := _objection(housed, grant):
                refusals.append(Refusal(holder, f"its grant is missing from the ledger, and {objection}"))
            else:
                ledger = housed.with_grant(grant)
    stored = {refusal.holder: refusal for refusal in ledger.refusals}
    kept = (replace(stored.get(refusal.holder, refusal), message=refusal.message) for refusal in refusals)
    return replace(ledger, refusals=tuple(kept))


def _turn(grant: Grant | None, claims: Claims) -> tuple[bool, float]:
    """A pod that was parked before it started has left no trace of that, and its room may be another's by now."""
    if grant is None:
        return False, 0
    return grant.parking is not None and grant.holder.uid in claims.unstarted, grant.granted_at


def _housed(ledger: Ledger, grant: Grant, name: str, now: float) -> tuple[Ledger, Grant]:
    """Finds a pod its reservation. Where no lease claims one, an orphaned one is made that is just large enough."""
    if not grant.reservation:
        return ledger, grant
    namespace, outer = grant.holder.namespace, ledger.grant(grant.reservation)
    # One that took the pod over has another id than the pod's annotations say.
    if outer is None and (heir := open_reservation(ledger, namespace, name)):
        return ledger, replace(grant, reservation=heir.id)
    if (outer and not outer.orphaned) or _objection(ledger, replace(grant, reservation="")):
        return ledger, grant
    if outer is None:
        namesakes = (
            reservation
            for reservation in ledger.reservations
            if (reservation.holder.namespace, reservation.holder.name) == (namespace, name)
        )
        nobody = Holder(LEASE, namespace, name, f"lost-{grant.reservation}")
        new = Grant(grant.reservation, nobody, (), round(now, 3), grant.priority, closing=Reason.GRANT_LOST.value)
        outer = next((reservation for reservation in namesakes if reservation.orphaned), new)
        ledger = ledger.with_grant(new) if outer is new else ledger
    devices = tuple(Share(uuid, *amounts) for uuid, amounts in per_card([*outer.devices, *grant.devices]).items())
    return ledger.changed(outer.id, devices=devices), replace(grant, reservation=outer.id)


def _objection(ledger: Ledger, grant: Grant) -> str:
    if grant.reservation:
        outer = ledger.grant(grant.reservation)
        if outer is None or outer.holder.namespace != grant.holder.namespace:
            return "its reservation is gone"
        room = room_inside(ledger, outer)
    else:
        room = room_of(replace(ledger, cards=tuple(replace(card, unaccounted_mib=0) for card in ledger.cards)))
    if (uuid := misfit(room.all_cards, grant.devices, already_there=True)) is None:
        return ""
    known = any(card.uuid == uuid for card in room.all_cards)
    return f"card {uuid} has no room for it" if known else f"the node has no card {uuid}"
