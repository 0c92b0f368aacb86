"""Rewrites a pod written for another GPU sharing tool as one gpulease request for the whole pod."""

import math
from collections.abc import Iterator

from gpulease.model.names import NVIDIA_RESOURCE, REQUEST_PREFIX, TRANSLATE_LABEL, Json
from gpulease.model.parsing import request_from_annotations
from gpulease.model.quantities import format_mib, quoted
from gpulease.model.request import InvalidRequest
from gpulease.settings import Settings
from gpulease_webhook import dialects
from gpulease_webhook.containers import all_containers, is_sidecar, remove_resource, resources_of
from gpulease_webhook.dialects import ForeignRequest, Kind


def translate(pod: Json, settings: Settings) -> list[str]:
    annotations = pod["metadata"].get("annotations", {})
    sources, asks = _take_resources(pod["spec"], settings)
    keys = _container_keys(pod["spec"], asks)
    if sizes := {key: annotations.pop(key) for key in dialects.SIZE_ANNOTATIONS if key in annotations}:
        keys = _annotation_keys(sizes, sources if asks else [], settings)
        sources += sizes
    if not keys:
        return []
    _refuse_unsupported(annotations)
    for source, key in dialects.RENAMED_ANNOTATIONS.items():
        if source in annotations:
            value = annotations.pop(source)
            keys[key] = "pack" if (key, value) == ("policy", "binpack") else value
            sources.append(source)
    if settings.cap_translated and set(sources) & set(dialects.CAPPED_RESOURCES):
        keys["cap"] = annotations.get(f"{REQUEST_PREFIX}cap", "true").strip()
    return _write(pod, sources, keys) + _sharing_warnings(asks) + _ignored(pod["metadata"])


def absorb_whole_cards(pod: Json, settings: Settings) -> list[str]:
    """In any namespace, a limit on nvidia.com/gpu beside a gpulease request is its number of cards."""
    sources, asks = _take_resources(pod["spec"], settings)
    if others := [source for source in sources if source != NVIDIA_RESOURCE]:
        raise InvalidRequest(
            f"{others[0]} belongs to another GPU sharing tool; remove it, or label the namespace {TRANSLATE_LABEL}=true"
        )
    return _write(pod, sources, _container_keys(pod["spec"], asks)) + _sharing_warnings(asks) if asks else []


def _take_resources(spec: Json, settings: Settings) -> tuple[list[str], dict[str, ForeignRequest]]:
    """Removes the foreign resources. Returns their names, and what each container asked for."""
    sources: set[str] = set()
    asks = {}
    for container in all_containers(spec):
        written = {name: str(amount) for name, amount in resources_of(container).items() if dialects.is_foreign(name)}
        for name in written:
            remove_resource(container, name)
        if written and (ask := dialects.read_request(written, settings)):
            asks[container["name"]] = ask
            sources.update(written)
    return sorted(sources), asks


def _container_keys(spec: Json, asks: dict[str, ForeignRequest]) -> dict[str, str]:
    if not asks:
        return {}
    by_kind = {ask.kind: name for name, ask in asks.items()}
    if len(by_kind) > 1:
        mixed = " and ".join(f"{quoted(name)} asks for {kind}" for kind, name in by_kind.items())
        raise InvalidRequest(f"container {mixed}; a pod gets one grant, so ask in the same way in each container")
    totals = [_together(running) for running in _stages(spec, asks) if running]
    peak = ForeignRequest(
        totals[0].kind,
        cards=max(total.cards for total in totals),
        amount=max(total.amount for total in totals),
        compute=max(total.compute for total in totals),
    )
    return _keys(peak) | {"containers": ",".join(asks)}


def _stages(spec: Json, asks: dict[str, ForeignRequest]) -> Iterator[list[ForeignRequest]]:
    """What runs at one time: each init container beside the sidecars before it, then everything that stays."""
    staying: list[ForeignRequest] = []
    for container in spec.get("initContainers", ()):
        if ask := asks.get(container["name"]):
            if is_sidecar(container):
                staying.append(ask)
            else:
                yield [*staying, ask]
    yield staying + [asks[each["name"]] for each in spec.get("containers") or () if each["name"] in asks]


def _together(asks: list[ForeignRequest]) -> ForeignRequest:
    """Whole cards add up to more cards; shares add up to a larger share of the same cards."""
    first = asks[0]
    cards, compute = [ask.cards for ask in asks], [ask.compute for ask in asks]
    if first.kind is Kind.WHOLE:
        return ForeignRequest(first.kind, sum(cards), first.amount, max(compute))
    return ForeignRequest(first.kind, max(cards), sum((ask.amount for ask in asks[1:]), first.amount), sum(compute))


def _annotation_keys(sizes: dict[str, str], limits: list[str], settings: Settings) -> dict[str, str]:
    if limits:
        raise InvalidRequest(
            f"the annotation {next(iter(sizes))} and the limit {limits[0]} both size the pod; keep one"
        )
    ask = dialects.read_request(sizes, settings)
    if ask is None or ask.kind is Kind.WHOLE:
        raise InvalidRequest("gpu-fraction-num-devices gives no size; add gpu-fraction or gpu-memory")
    return _keys(ask)


def _keys(ask: ForeignRequest) -> dict[str, str]:
    keys = {}
    if ask.kind is Kind.MIB:
        keys["memory"] = format_mib(int(ask.amount))
    elif ask.kind is Kind.PERCENT:
        keys["memory"] = f"{math.ceil(ask.amount * 1000) / 1000:g}%"
    keys["gpus"] = str(ask.cards)
    if ask.compute:
        keys["compute"] = str(ask.compute)
    return keys


def _write(pod: Json, sources: list[str], keys: dict[str, str]) -> list[str]:
    annotations = pod["metadata"].setdefault("annotations", {})
    origin = ", ".join(sources)
    for key, value in keys.items():
        own = annotations.setdefault(REQUEST_PREFIX + key, value)
        # Naming containers only adds to what the limits say; any other difference is a contradiction.
        if key == "containers":
            annotations[REQUEST_PREFIX + key] = ",".join(dict.fromkeys(map(str.strip, f"{own},{value}".split(","))))
        elif own.strip() != value:
            raise InvalidRequest(
                f"{REQUEST_PREFIX}{key} is {quoted(own)}, but by {origin} it would be {quoted(value)}; keep one"
            )
    try:
        request_from_annotations(annotations)
    except InvalidRequest as error:
        raise InvalidRequest(f"after translating {origin}: {error}") from None
    written = ", ".join(f"{REQUEST_PREFIX}{key}={' '.join(value.split())}" for key, value in keys.items())
    return [f"translated {origin} to {written}"]


def _refuse_unsupported(annotations: dict[str, str]) -> None:
    for key, harmless in dialects.UNSUPPORTED_ANNOTATIONS.items():
        if key in annotations and annotations[key].lower() not in harmless:
            raise InvalidRequest(f"gpulease cannot honour the annotation {key}; remove it, or use another namespace")


def _sharing_warnings(asks: dict[str, ForeignRequest]) -> list[str]:
    if len(asks) < 2:
        return []
    return ["the pod's GPU containers share one grant, and each of them sees all of its cards"]


def _ignored(metadata: Json) -> list[str]:
    present = metadata["annotations"].keys() | metadata.get("labels", {}).keys()
    return [f"{key} has no effect under gpulease" for key in dialects.IGNORED_KEYS if key in present]
