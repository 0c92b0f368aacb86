"""A GPULedger as it is stored. Fields at their default are left out, since every grant rewrites the whole object."""

from collections.abc import Iterable
from functools import lru_cache
from sys import intern

from gpulease.model.compatibility import check_requires, known_value, to_stored, unknown_fields
from gpulease.model.ledger import (
    LEASE,
    POD,
    Amendment,
    Card,
    Excess,
    Grant,
    Health,
    Holder,
    Instance,
    Ledger,
    Library,
    Nomination,
    NominationReason,
    Parking,
    ParkState,
    Refusal,
    Scope,
    SelfTest,
    Share,
    Shares,
)
from gpulease.model.links import KINDS, Links, links_from
from gpulease.model.names import API_VERSION, GANG_FEATURE, MIG_FEATURE, PARK_FEATURE, Json
from gpulease.model.reasons import STORED_REASONS
from gpulease.model.times import format_optional, format_time, optional_time, parse_time

_STATUS_FIELDS = frozenset(
    {"gpus", "grants", "nominations", "refusals", "closed", "gpuCount", "grantCount", "memoryMiB", "bookedMiB"}
    | {"features", "requires", "selfTests"}
)
_LINK_NAMES = tuple(map(str, KINDS))
_CARD_FIELDS = frozenset(
    {"uuid", "index", "model", "memoryMiB", "totalMiB", "unaccountedMiB", "usedMiB", "health", "reason"}
    | {"mig", "selfTestMiB", "excess", *_LINK_NAMES}
)
_EXCESS_FIELDS = frozenset({"holder", "memoryMiB", "since"})
_INSTANCE_FIELDS = frozenset({"parent", "profile", "parentMiB"})
_HOLDER_FIELDS = frozenset({"kind", "namespace", "name", "uid"})
_SHARE_FIELDS = frozenset({"uuid", "memoryMiB", "compute", "usedMiB"})
_GRANT_FIELDS = frozenset(
    {"id", "holder", "devices", "grantedAt", "priority", "reservation", "expiresAt", "yieldAfterSeconds"}
    | {"closing", "stranded", "idleSince", "overBudgetSince", "capBypassedSince", "capBypassed", "amendment"}
    | {"parking", "gang", "quietSince", "library", "uncapped", "sandboxed"}
)
_AMENDMENT_FIELDS = frozenset({"id", "sizesMiB", "targetMiB", "bookedBeforeMiB", "startedAt", "inUse"})
_PARKING_FIELDS = frozenset(
    {"state", "id", "reason", "message", "since", "sizesMiB", "compute", "wakeAt", "held", "order", "obstacle"}
    | {"failure"}
)
_NOMINATION_FIELDS = frozenset(
    {"id", "holder", "devices", "priority", "createdAt", "reason", "victims", "guaranteed", "target", "parts"}
)
_REFUSAL_FIELDS = frozenset({"holder", "message"})
_SELF_TEST_FIELDS = frozenset(
    {"driver", "model", "build", "testedAt", "triedParking", "capFailure", "parkFailure", "failures"}
)

_HEALTHS, _NOMINATION_REASONS, _PARK_STATES = frozenset(Health), frozenset(NominationReason), frozenset(ParkState)
_LIBRARIES = frozenset(Library)


def read_ledger(body: Json) -> Ledger:
    metadata, spec, status = body["metadata"], body.get("spec") or {}, body.get("status") or {}
    check_requires(status)
    return Ledger(
        name=metadata["name"],
        uid=metadata.get("uid", ""),
        version=int(metadata.get("resourceVersion", 0)),
        cordon=_read_scope(spec.get("cordon") or {}),
        drain=_read_scope(spec.get("drain") or {}),
        cards=tuple(map(_read_card, status.get("gpus", ()))),
        grants=tuple(map(_read_grant, status.get("grants", ()))),
        nominations=tuple(map(_read_nomination, status.get("nominations", ()))),
        refusals=tuple(map(_read_refusal, status.get("refusals", ()))),
        closed=status.get("closed", ""),
        features=tuple(status.get("features", ())),
        self_tests=tuple(map(read_self_test, status.get("selfTests", ()))),
        unknown=unknown_fields(status, _STATUS_FIELDS),
    )


def write_ledger(ledger: Ledger) -> Json:
    """The body of a status write, conditional on the version that was read."""
    return {
        "apiVersion": API_VERSION,
        "kind": "GPULedger",
        "metadata": {"name": ledger.name, "uid": ledger.uid, "resourceVersion": str(ledger.version)},
        "status": to_stored(
            ledger.unknown,
            gpus=[_write_card(card) for card in ledger.cards],
            grants=[_write_grant(grant) for grant in ledger.grants],
            nominations=[_write_nomination(each) for each in ledger.nominations] or None,
            refusals=[_write_refusal(each) for each in ledger.refusals] or None,
            closed=ledger.closed or None,
            features=list(ledger.features) or None,
            selfTests=[write_self_test(result) for result in ledger.self_tests] or None,
            requires=_features_in_use(ledger) or None,
            gpuCount=len(ledger.cards),
            grantCount=len(ledger.grants),
            memoryMiB=sum(card.memory_mib for card in ledger.cards),
            bookedMiB=sum(memory for memory, _ in ledger.booked.values()),
        ),
    }


def _features_in_use(ledger: Ledger) -> list[str]:
    gangs = any(grant.gang for grant in ledger.grants) or any(each.parts for each in ledger.nominations)
    parking, instances = any(grant.parking for grant in ledger.grants), any(card.instance for card in ledger.cards)
    return [PARK_FEATURE] * parking + [GANG_FEATURE] * gangs + [MIG_FEATURE] * instances


def read_shares(devices: list[Json]) -> Shares:
    return tuple(map(_read_share, devices))


def write_shares(shares: Iterable[Share]) -> list[Json]:
    return [
        to_stored(
            each.unknown, uuid=each.uuid, memoryMiB=each.memory_mib, compute=each.compute or None, usedMiB=each.used_mib
        )
        for each in shares
    ]


def _read_share(share: Json) -> Share:
    unknown = unknown_fields(share, _SHARE_FIELDS)
    return Share(intern(share["uuid"]), share["memoryMiB"], share.get("compute", 0), share.get("usedMiB"), unknown)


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
        health=Health(known_value(card["health"], _HEALTHS, "health")),
        reason=card.get("reason", ""),
        links=_read_links(*(tuple(card.get(name, ())) for name in _LINK_NAMES)) if card.keys() & _LINK_NAMES else (),
        instance=_read_instance(card["mig"]) if "mig" in card else None,
        # An older plugin takes the booking out of unaccountedMiB, and carries selfTestMiB along unread.
        self_test_mib=min(card["selfTestMiB"], card.get("unaccountedMiB", 0)) if "selfTestMiB" in card else 0,
        excess=tuple(map(_read_excess, card["excess"])) if "excess" in card else (),
        unknown=unknown_fields(card, _CARD_FIELDS),
    )


@lru_cache(maxsize=4096)
def _read_links(*peers: tuple[int, ...]) -> Links:
    return links_from({index: kind for kind, indexes in zip(KINDS, peers, strict=True) for index in indexes})


def _write_links(links: Links) -> Json:
    return {str(kind): [at for at, each in enumerate(links) if each is kind] for kind in KINDS if kind in links}


def _read_instance(stored: Json) -> Instance:
    return Instance(stored["parent"], stored["profile"], stored["parentMiB"], unknown_fields(stored, _INSTANCE_FIELDS))


def _write_instance(instance: Instance) -> Json:
    return to_stored(instance.unknown, parent=instance.parent, profile=instance.profile, parentMiB=instance.parent_mib)


def _read_excess(stored: Json) -> Excess:
    unknown = unknown_fields(stored, _EXCESS_FIELDS)
    return Excess(_read_holder(stored["holder"]), stored["memoryMiB"], parse_time(stored["since"]), unknown)


def _write_excess(excess: Excess) -> Json:
    holder, since = _write_holder(excess.holder), format_time(excess.since)
    return to_stored(excess.unknown, holder=holder, memoryMiB=excess.memory_mib, since=since)


def _write_card(card: Card) -> Json:
    return to_stored(
        card.unknown,
        uuid=card.uuid,
        index=card.index,
        model=card.model,
        memoryMiB=card.memory_mib,
        totalMiB=card.total_mib or None,
        unaccountedMiB=card.unaccounted_mib,
        selfTestMiB=card.self_test_mib or None,
        excess=list(map(_write_excess, card.excess)) or None,
        usedMiB=card.used_mib,
        health=card.health.value,
        reason=card.reason or None,
        mig=_write_instance(card.instance) if card.instance else None,
        **_write_links(card.links),
    )


def _read_holder(holder: Json) -> Holder:
    kind, unknown = known_value(holder["kind"], (POD, LEASE), "kind of holder"), unknown_fields(holder, _HOLDER_FIELDS)
    return Holder(intern(kind), intern(holder["namespace"]), holder["name"], holder["uid"], unknown)


def _write_holder(holder: Holder) -> Json:
    return to_stored(holder.unknown, kind=holder.kind, namespace=holder.namespace, name=holder.name, uid=holder.uid)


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
        closing=known_value(grant.get("closing", ""), STORED_REASONS, "closing reason"),
        stranded=grant.get("stranded", False),
        idle_since=optional_time(grant.get("idleSince")),
        quiet_since=optional_time(grant.get("quietSince")),
        over_since=optional_time(grant.get("overBudgetSince")),
        bypassed_since=optional_time(grant.get("capBypassedSince")),
        bypass=grant.get("capBypassed", ""),
        amendment=_read_amendment(grant["amendment"]) if "amendment" in grant else None,
        parking=_read_parking(grant["parking"]) if "parking" in grant else None,
        gang=grant.get("gang", 0),
        library=Library(known_value(grant["library"], _LIBRARIES, "library")) if "library" in grant else None,
        uncapped=grant.get("uncapped", ""),
        sandboxed=grant.get("sandboxed", False),
        unknown=unknown_fields(grant, _GRANT_FIELDS),
    )


def _write_grant(grant: Grant) -> Json:
    return to_stored(
        grant.unknown,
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
        quietSince=format_optional(grant.quiet_since),
        overBudgetSince=format_optional(grant.over_since),
        capBypassedSince=format_optional(grant.bypassed_since),
        capBypassed=grant.bypass or None,
        amendment=_write_amendment(grant.amendment) if grant.amendment else None,
        parking=_write_parking(grant.parking) if grant.parking else None,
        gang=grant.gang or None,
        library=grant.library and grant.library.value,
        uncapped=grant.uncapped or None,
        sandboxed=grant.sandboxed or None,
    )


def _read_parking(parking: Json) -> Parking:
    return Parking(
        state=ParkState(known_value(parking["state"], _PARK_STATES, "state of parking")),
        id=parking.get("id", ""),
        reason=known_value(parking.get("reason", ""), STORED_REASONS, "reason for parking"),
        message=parking.get("message", ""),
        since=optional_time(parking.get("since")),
        sizes=tuple(parking.get("sizesMiB", ())),
        compute=parking.get("compute", 0),
        wake_at=optional_time(parking.get("wakeAt")),
        held=parking.get("held", False),
        order=parking.get("order", ""),
        obstacle=parking.get("obstacle", ""),
        failure=parking.get("failure", ""),
        unknown=unknown_fields(parking, _PARKING_FIELDS),
    )


def _write_parking(parking: Parking) -> Json:
    return to_stored(
        parking.unknown,
        state=parking.state.value,
        id=parking.id or None,
        reason=parking.reason or None,
        message=parking.message or None,
        since=format_optional(parking.since),
        sizesMiB=list(parking.sizes) or None,
        compute=parking.compute or None,
        wakeAt=format_optional(parking.wake_at),
        held=parking.held or None,
        order=parking.order or None,
        obstacle=parking.obstacle or None,
        failure=parking.failure or None,
    )


def _read_amendment(amendment: Json) -> Amendment:
    return Amendment(
        id=amendment["id"],
        sizes=tuple(amendment["sizesMiB"]),
        target=tuple(amendment.get("targetMiB", ())),
        booked_before=tuple(amendment.get("bookedBeforeMiB", ())),
        started_at=optional_time(amendment.get("startedAt")) or 0.0,
        in_use=amendment.get("inUse", False),
        unknown=unknown_fields(amendment, _AMENDMENT_FIELDS),
    )


def _write_amendment(amendment: Amendment) -> Json:
    return to_stored(
        amendment.unknown,
        id=amendment.id,
        sizesMiB=list(amendment.sizes),
        targetMiB=list(amendment.target) or None,
        bookedBeforeMiB=list(amendment.booked_before) or None,
        startedAt=format_time(amendment.started_at),
        inUse=amendment.in_use or None,
    )


def _read_nomination(nomination: Json) -> Nomination:
    return Nomination(
        id=nomination["id"],
        holder=_read_holder(nomination["holder"]),
        devices=read_shares(nomination["devices"]),
        priority=nomination["priority"],
        created_at=parse_time(nomination["createdAt"]),
        reason=NominationReason(known_value(nomination["reason"], _NOMINATION_REASONS, "nomination reason")),
        victims=tuple(nomination.get("victims", ())),
        guaranteed=nomination.get("guaranteed", False),
        target=nomination.get("target", ""),
        parts=nomination.get("parts", 0),
        unknown=unknown_fields(nomination, _NOMINATION_FIELDS),
    )


def _write_nomination(nomination: Nomination) -> Json:
    return to_stored(
        nomination.unknown,
        id=nomination.id,
        holder=_write_holder(nomination.holder),
        devices=write_shares(nomination.devices),
        priority=nomination.priority,
        createdAt=format_time(nomination.created_at),
        reason=nomination.reason.value,
        victims=list(nomination.victims),
        guaranteed=nomination.guaranteed or None,
        target=nomination.target or None,
        parts=nomination.parts or None,
    )


def read_self_test(stored: Json) -> SelfTest:
    return SelfTest(
        driver=intern(stored["driver"]),
        model=intern(stored["model"]),
        build=intern(stored["build"]),
        tested_at=parse_time(stored["testedAt"]),
        tried_parking=stored.get("triedParking", False),
        cap_failure=stored.get("capFailure", ""),
        park_failure=stored.get("parkFailure", ""),
        failures=stored.get("failures", 0),
        unknown=unknown_fields(stored, _SELF_TEST_FIELDS),
    )


def write_self_test(result: SelfTest) -> Json:
    return to_stored(
        result.unknown,
        driver=result.driver,
        model=result.model,
        build=result.build,
        testedAt=format_time(result.tested_at),
        triedParking=result.tried_parking or None,
        capFailure=result.cap_failure or None,
        parkFailure=result.park_failure or None,
        failures=result.failures or None,
    )


def _read_refusal(refusal: Json) -> Refusal:
    return Refusal(_read_holder(refusal["holder"]), refusal["message"], unknown_fields(refusal, _REFUSAL_FIELDS))


def _write_refusal(refusal: Refusal) -> Json:
    return to_stored(refusal.unknown, holder=_write_holder(refusal.holder), message=refusal.message)
