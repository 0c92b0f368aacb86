"""A grant as its pod's annotations tell it: for the container's variables, the start gate and adoption."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpulease.model import names
from gpulease.model.grant import Elastic, Grant, Library
from gpulease.model.labels import safe_label
from gpulease.model.ledger import Ledger
from gpulease.model.names import Json
from gpulease.model.pod import Pod
from gpulease.model.request import Part
from gpulease.model.shares import Share
from gpulease.model.times import format_time, optional_time

_KEYS = (
    names.GRANT_ID,
    names.GRANT_NODE,
    names.GRANT_DEVICES,
    names.GRANT_VISIBLE_DEVICES,
    names.GRANT_MEMORY_MIB,
    names.GRANT_MEMORY_FRACTION,
    names.GRANT_CAPPED_FRACTION,
    names.GRANT_CERTAIN_MIB,
    names.GRANT_MAX_MIB,
    names.GRANT_LIBRARY,
    names.GRANT_UNCAPPED,
    names.GRANT_RESERVATION,
    names.GRANT_TIME,
)


def to_annotations(
    grant: Grant, ledger: Ledger, device_prefix: str, context_mib: int, capped: bool, split: Sequence[Part] = ()
) -> Json:
    """The metadata of the merge patch that names a grant on its pod."""
    annotations = {
        names.GRANT_ID: grant.id,
        names.GRANT_NODE: ledger.name,
        **size_annotations(grant, ledger, context_mib, capped, split),
        names.GRANT_LIBRARY: grant.library and grant.library.value,
        names.GRANT_UNCAPPED: grant.uncapped or None,
        names.GRANT_RESERVATION: grant.reservation or None,
        names.GRANT_TIME: format_time(grant.granted_at),
    }
    for suffix, sizes in _by_part(grant, grant.sizes, split).items():
        annotations[names.GRANT_DEVICES + suffix] = ",".join(sizes)
        annotations[names.GRANT_VISIBLE_DEVICES + suffix] = ",".join(device_prefix + uuid for uuid in sizes)
    return {"annotations": annotations, "labels": {names.NODE_LABEL: safe_label(ledger.name)}}


def size_annotations(grant: Grant, ledger: Ledger, context_mib: int, capped: bool, split: Sequence[Part] = ()) -> Json:
    """Returns the annotations that a resize changes.

    A pod with a capped slot has both fractions, since its init containers see the whole card. An elastic pod sees its
    maximum, and its fractions stay within what is certain.
    """
    totals, elastic = {card.uuid: card.total_mib or card.memory_mib for card in ledger.cards}, grant.elastic
    annotations: Json = {
        names.GRANT_CERTAIN_MIB: elastic and _listed(elastic.certain),
        names.GRANT_MAX_MIB: elastic and _listed(elastic.maximum),
    }
    certain = _by_part(grant, map(min, elastic.certain, grant.sizes) if elastic else grant.sizes, split)
    shown = _by_part(grant, elastic.maximum if elastic else grant.sizes, split)
    for suffix, by_card in _by_part(grant, grant.sizes, split).items():
        usable, cards = list(certain[suffix].values()), [totals.get(uuid) or mib for uuid, mib in by_card.items()]
        annotations[names.GRANT_MEMORY_MIB + suffix] = _listed(by_card.values())
        annotations[names.GRANT_MEMORY_FRACTION + suffix] = _fraction(usable, cards, context_mib)
        if capped:
            seen = list(shown[suffix].values()) if grant.is_capped else cards
            annotations[names.GRANT_CAPPED_FRACTION + suffix] = _fraction(usable, seen, context_mib)
    return annotations


def _listed(sizes: Iterable[int]) -> str:
    return ",".join(map(str, sizes))


def part_suffix(split: Sequence[Part], container: str) -> str:
    """A container with a part of its own has its own annotations. Their keys are too short for its name."""
    return next((f".{number}" for number, part in enumerate(split) if part.container == container), "")


def _by_part(grant: Grant, sizes: Iterable[int], split: Sequence[Part]) -> dict[str, dict[str, int]]:
    """MiB by card, for the pod and for each container that has a part, by the suffix of their annotations."""
    whole = {share.uuid: mib for share, mib in zip(grant.devices, sizes, strict=True)}
    return {"": whole} | {part_suffix(split, part.container): part.of(whole) for part in split}


def fence_annotations(fence: str) -> Json:
    """The metadata of a merge patch that clears a pod's grant and, with a new `fence`, is sure to change the pod."""
    return {"annotations": {**dict.fromkeys(_KEYS), names.GRANT_FENCE: fence}, "labels": {names.NODE_LABEL: None}}


def from_annotations(body: Json) -> Grant | None:
    """The grant that a bound pod's annotations name, if they are whole and are about its node."""
    pod, annotations = Pod.from_json(body), body["metadata"].get("annotations") or {}
    if (ask := pod.ask) is None or not pod.grant_id or annotations.get(names.GRANT_NODE) != pod.node:
        return None
    try:
        parts = zip(
            annotations[names.GRANT_DEVICES].split(","), annotations[names.GRANT_MEMORY_MIB].split(","), strict=True
        )
        devices = tuple(Share(uuid, int(mib), ask.request.compute) for uuid, mib in parts)
        granted_at = optional_time(annotations.get(names.GRANT_TIME)) or pod.created_at
        library = Library(annotations[names.GRANT_LIBRARY]) if names.GRANT_LIBRARY in annotations else None
    except (KeyError, ValueError):
        return None
    if any(share.memory_mib <= 0 for share in devices):
        return None
    grant = ask.grant(pod.grant_id, devices, granted_at, annotations.get(names.GRANT_RESERVATION, ""))
    expires_at = pod.renewal.deadline if pod.renewal else grant.expires_at
    elastic = Elastic(pod.certain_mib, pod.max_mib) if pod.max_mib else None
    uncapped = annotations.get(names.GRANT_UNCAPPED, "")
    return replace(grant, expires_at=expires_at, library=library, uncapped=uncapped, elastic=elastic)


def _fraction(sizes: Sequence[int], seen: Sequence[int], context_mib: int) -> str:
    """Returns the usable part of the card's size as a program sees it.

    One number serves all the cards, so it is the smallest, rounded down.
    """
    usable = (size - min(context_mib, size // 2) for size in sizes)
    parts = min(mib * 10_000 // whole for mib, whole in zip(usable, seen, strict=True))
    return f"{parts / 10_000:.4f}".rstrip("0").removesuffix(".") if parts < 10_000 else "1.0"
