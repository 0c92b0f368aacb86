"""Who uses how much, set against the grants. Pure.

Verdicts (unaccounted memory, overuse) steer scheduling and are written at once. Plain figures only inform, so they are
written when they have changed notably.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpulease.model.card import NOISE_MIB, Card, Excess
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.pod import Pod
from gpulease.model.shares import POD, Holder, Share
from gpulease.rules.parking import is_untouched
from gpulease.settings import Settings
from gpulease_device_plugin.grants.adoption import needs_grant
from gpulease_device_plugin.machine import CardReading

_STEP_MIB = 64

Readings = Mapping[str, CardReading]  # by UUID


def pods_of(ledger: Ledger, grant: Grant) -> list[str]:
    """The UIDs of the pods that work under a grant."""
    return [inner.holder.uid for inner in ledger.pod_grants(grant)]


def answerable_pods(ledger: Ledger, pods: Iterable[Pod], settings: Settings) -> list[Holder]:
    """Returns the pods on the node whose excess must give way to others.

    Of the pods without a grant, this leaves out the exempt ones, those that another plugin has given their card, and
    those that should have a grant, since adoption deals with them.
    """
    if settings.overuse_policy == "warn":
        return []
    exempt = {*settings.overuse_exempt_namespaces, settings.own_namespace}
    others = (pod.holder for pod in pods if not (pod.namespace in exempt or pod.rival_resources or needs_grant(pod)))
    return [*(grant.holder for grant in ledger.grants if grant.holder.kind == POD), *others]


def with_verdicts(ledger: Ledger, readings: Readings, now: float, answerable: Iterable[Holder] = ()) -> Ledger:
    holders = {holder.uid: holder for holder in answerable}
    cards = tuple(_with_unaccounted(card, ledger, readings.get(card.uuid), holders, now) for card in ledger.cards)
    grants = tuple(_with_first_use(_with_overuse(grant, readings, now), readings) for grant in ledger.grants)
    return replace(ledger, cards=cards, grants=grants)


def with_figures(ledger: Ledger, readings: Readings) -> Ledger:
    def card_figure(card: Card) -> Card:
        used = readings[card.uuid].used_mib if card.uuid in readings else None
        return replace(card, used_mib=used) if _notable(card.used_mib, used, card.memory_mib // 4) else card

    def share_figure(share: Share, pods: Sequence[str]) -> Share:
        used = _used_mib(readings.get(share.uuid), pods)
        return replace(share, used_mib=used) if _notable(share.used_mib, used, share.memory_mib) else share

    def grant_figures(grant: Grant) -> Grant:
        pods = pods_of(ledger, grant)
        return replace(grant, devices=tuple(share_figure(share, pods) for share in grant.devices))

    return replace(ledger, cards=tuple(map(card_figure, ledger.cards)), grants=tuple(map(grant_figures, ledger.grants)))


def _notable(written: int | None, measured: int | None, scale_mib: int) -> bool:
    if written is None or measured is None:
        return bool(measured) or written is not None
    return abs(measured - written) >= max(_STEP_MIB, scale_mib // 20) or (measured == 0 and written != 0)


def _used_mib(reading: CardReading | None, pods: Sequence[str]) -> int | None:
    if reading is None or reading.pods is None:
        return None
    amounts = [reading.pods[uid].memory_mib for uid in pods if uid in reading.pods]
    return None if None in amounts else sum(filter(None, amounts))


def _with_unaccounted(
    card: Card, ledger: Ledger, reading: CardReading | None, answerable: Mapping[str, Holder], now: float
) -> Card:
    if reading is None or reading.used_mib is None:
        return card
    covered_mib, excess_mib = _covered_and_excess(ledger, reading)
    stray = reading.used_mib - covered_mib
    stray = -(-stray // _STEP_MIB) * _STEP_MIB if stray > NOISE_MIB else 0
    measured = {uid: mib for uid, mib in excess_mib.items() if stray and mib and uid in answerable}
    written = {excess.holder.uid: excess for excess in card.excess}
    is_alike = measured.keys() == written.keys() and all(
        abs(mib - written[uid].memory_mib) < NOISE_MIB for uid, mib in measured.items()
    )
    # A rise is always written, since it takes room away.
    if is_alike and 0 < stray <= card.unaccounted_mib < stray + NOISE_MIB:
        return card
    excess = (
        replace(written.get(uid) or Excess(answerable[uid], mib, round(now, 3)), memory_mib=mib)
        for uid, mib in sorted(measured.items())
    )
    return replace(card, unaccounted_mib=stray, excess=tuple(excess))


def _covered_and_excess(ledger: Ledger, reading: CardReading) -> tuple[int, dict[str, int]]:
    """How much of the card's use its grants cover, and what each pod uses beyond that, by UID.

    Inside a reservation, a pod may use what no other pod there has booked.
    """
    used_mib = {uid: use.memory_mib or 0 for uid, use in (reading.pods or {}).items()}
    covered_mib, excess_mib = 0, dict(used_mib)
    for grant in ledger.outer_grants:
        for share in (share for share in grant.devices if share.uuid == reading.uuid):
            allowed_mib = {
                inner.holder.uid: sum(part.memory_mib for part in inner.devices if part.uuid == share.uuid)
                for inner in ledger.pod_grants(grant)
            }
            total_mib = _used_mib(reading, list(allowed_mib))
            over_mib = {uid: max(used_mib.get(uid, 0) - mib, 0) for uid, mib in allowed_mib.items()}
            spilt_mib = max(sum(allowed_mib.values()) + sum(over_mib.values()) - share.memory_mib, 0)
            covered_mib += share.memory_mib if total_mib is None else max(total_mib - spilt_mib, 0)
            for uid in sorted(over_mib, key=over_mib.__getitem__, reverse=True):
                excess_mib[uid] = min(over_mib[uid], spilt_mib)
                spilt_mib -= excess_mib[uid]
    return covered_mib, excess_mib


def _with_first_use(grant: Grant, readings: Readings) -> Grant:
    """A pod that has not touched the GPU is parked for any wake, so its first use is written at once."""
    if not is_untouched(grant):
        return grant
    used = [_used_mib(readings.get(share.uuid), [grant.holder.uid]) for share in grant.devices]
    devices = tuple(replace(share, used_mib=mib) for share, mib in zip(grant.devices, used, strict=True))
    return replace(grant, devices=devices) if any(used) else grant


def _with_overuse(grant: Grant, readings: Readings, now: float) -> Grant:
    """Use of a card that is not its own counts too. Unknown use is no offence."""
    if grant.holder.kind != POD:
        return grant
    allowed = {share.uuid: share.memory_mib for share in grant.devices}
    uid = grant.holder.uid
    used = {
        uuid: reading.pods[uid].memory_mib for uuid, reading in readings.items() if reading.pods and uid in reading.pods
    }
    over = any((mib or 0) > allowed.get(uuid, 0) for uuid, mib in used.items())
    if over == (grant.over_since is not None):
        return grant
    devices = tuple(replace(share, used_mib=used.get(share.uuid)) for share in grant.devices)
    return replace(grant, devices=devices, over_since=round(now, 3) if over else None)
