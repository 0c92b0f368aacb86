"""A GPULedger as it is stored. Fields at their default are left out, since every grant rewrites the whole object."""

from sys import intern

from gpulease.model.ledger import (
    Card,
    Grant,
    Health,
    Holder,
    Ledger,
    Nomination,
    NominationReason,
    Refusal,
    Scope,
    Share,
    Shares,
)
from gpulease.model.names import API_VERSION, Json
from gpulease.model.times import format_optional, format_time, optional_time, parse_time


def present(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def read_ledger(body: Json) -> Ledger:
    metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
    return Ledger(
        name=metadata["name"],
        uid=metadata.get("uid", ""),
        version=int(metadata.get("resourceVersion", 0)),
        cordon=_read_scope(spec.get("cordon") or {}),
        drain=_read_scope(spec.get("drain") or {}),
        cards=tuple(map(_read_card, status.get("gpus", ()))),
        grants=tuple(map(_read_grant, status.get("grants", ()))),
        nominations=tuple(map(_read_nomination, status.get("nominations", ()))),
        refusals=tuple(Refusal(_read_holder(each["holder"]), each["message"]) for each in status.get("refusals", ())),
        closed=status.get("closed", ""),
    )


def write_ledger(ledger: Ledger) -> Json:
    """The body of a status write, conditional on the version that was read."""
    refusals = [{"holder": _write_holder(each.holder), "message": each.message} for each in ledger.refusals]
    return {
        "apiVersion": API_VERSION,
        "kind": "GPULedger",
        "metadata": {"name": ledger.name, "uid": ledger.uid, "resourceVersion": str(ledger.version)},
        "status": present(
            gpus=[_write_card(card) for card in ledger.cards],
            grants=[_write_grant(grant) for grant in ledger.grants],
            nominations=[_write_nomination(each) for each in ledger.nominations] or None,
            refusals=refusals or None,
            closed=ledger.closed or None,
            gpuCount=len(ledger.cards),
            grantCount=len(ledger.grants),
            memoryMiB=sum(card.memory_mib for card in ledger.cards),
            bookedMiB=sum(memory for memory, _ in ledger.booked.values()),
        ),
    }


def read_shares(devices: list[Json]) -> Shares:
    return tuple(
        Share(intern(each["uuid"]), each["memoryMiB"], each.get("compute", 0), each.get("usedMiB")) for each in devices
    )


def write_shares(shares: Shares) -> list[Json]:
    return [
        present(uuid=share.uuid, memoryMiB=share.memory_mib, compute=share.compute or None, usedMiB=share.used_mib)
        for share in shares
    ]


def _read_scope(scope: Json) -> Scope:
    return Scope(scope.get("node", False), tuple(scope.get("gpus", ())), optional_time(scope.get("deadline")))


def _read_card(card: Json) -> Card:
    return Card(
        uuid=intern(card["uuid"]),
        index=card["index"],
        model=intern(card["model"]),
        memory_mib=card["memoryMiB"],
        total_mib=card.get("totalMiB", 0),
        unaccounted_mib=card.get("unaccountedMiB", 0),
        used_mib=card.get("usedMiB"),
        health=Health(card["health"]),
        reason=card.get("reason", ""),
    )


def _write_card(card: Card) -> Json:
    return present(
        uuid=card.uuid,
        index=card.index,
        model=card.model,
        memoryMiB=card.memory_mib,
        totalMiB=card.total_mib or None,
        unaccountedMiB=card.unaccounted_mib,
        usedMiB=card.used_mib,
        health=card.health.value,
        reason=card.reason or None,
    )


def _read_holder(holder: Json) -> Holder:
    return Holder(intern(holder["kind"]), intern(holder["namespace"]), holder["name"], holder["uid"])


def _write_holder(holder: Holder) -> Json:
    return {"kind": holder.kind, "namespace": holder.namespace, "name": holder.name, "uid": holder.uid}


def _read_grant(grant: Json) -> Grant:
    return Grant(
        id=grant["id"],
        holder=_read_holder(grant["holder"]),
        devices=read_shares(grant["devices"]),
        granted_at=optional_time(grant.get("grantedAt")) or 0.0,
        priority=grant.get("priority", 0),
        reservation=grant.get("reservation", ""),
        expires_at=optional_time(grant.get("expiresAt")),
        yield_after=grant.get("yieldAfterSeconds"),
        closing=grant.get("closing", ""),
        stranded=grant.get("stranded", False),
        idle_since=optional_time(grant.get("idleSince")),
        over_since=optional_time(grant.get("overBudgetSince")),
    )


def _write_grant(grant: Grant) -> Json:
    return present(
        id=grant.id,
        holder=_write_holder(grant.holder),
        devices=write_shares(grant.devices),
        grantedAt=format_time(grant.granted_at),
        priority=grant.priority or None,
        reservation=grant.reservation or None,
        expiresAt=format_optional(grant.expires_at),
        yieldAfterSeconds=grant.yield_after,
        closing=grant.closing or None,
        stranded=grant.stranded or None,
        idleSince=format_optional(grant.idle_since),
        overBudgetSince=format_optional(grant.over_since),
    )


def _read_nomination(nomination: Json) -> Nomination:
    return Nomination(
        id=nomination["id"],
        holder=_read_holder(nomination["holder"]),
        devices=read_shares(nomination["devices"]),
        priority=nomination["priority"],
        created_at=parse_time(nomination["createdAt"]),
        reason=NominationReason(nomination["reason"]),
        victims=tuple(nomination.get("victims", ())),
    )


def _write_nomination(nomination: Nomination) -> Json:
    return {
        "id": nomination.id,
        "holder": _write_holder(nomination.holder),
        "devices": write_shares(nomination.devices),
        "priority": nomination.priority,
        "createdAt": format_time(nomination.created_at),
        "reason": nomination.reason.value,
        "victims": list(nomination.victims),
    }
