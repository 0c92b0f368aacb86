"""Rewrites a pod written for another GPU sharing tool as one gpulease request for the whole pod."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from gpulease.model.names import (
    GPUS_RESOURCE,
    MEMORY_RESOURCE,
    NVIDIA_RESOURCE,
    REQUEST_PREFIX,
    REQUEST_RESOURCES,
    TRANSLATE_LABEL,
    Json,
)
from gpulease.model.parsing import check_new_size, request_from_annotations
from gpulease.model.quantities import format_mib, parse_memory, quoted
from gpulease.model.request import InvalidRequest
from gpulease.settings import Settings
from gpulease_webhook import dialects
from gpulease_webhook.cap import set_by_default
from gpulease_webhook.claims import Claimed, take_claims
from gpulease_webhook.containers import all_containers, is_sidecar, remove_resource, resources_of
from gpulease_webhook.dialects import ForeignRequest, Kind
from gpulease_webhook.priorities import translate_priority
from gpulease_webhook.surroundings import Maximum, Surroundings

_NUMA_BIND = "nvidia.com/numa-bind"
_SHARED = "the pod's GPU containers share one grant, and each of them sees all of its cards"


def translate(pod: Json, settings: Settings, around: Surroundings) -> list[str]:
    """Returns the warnings."""
    claimed = take_claims(pod["spec"], around.references.claimed)
    warnings = translate_sizes(pod, settings, around, claimed)
    return warnings + (translate_priority(pod, around.references) if warnings else [])


def translate_sizes(pod: Json, settings: Settings, around: Surroundings, claimed: Claimed | None = None) -> list[str]:
    """Says what it has translated in the first of its warnings."""
    annotations = pod["metadata"].get("annotations", {})
    sources, asks = _take_resources(pod["spec"], settings, around.maxima)
    keys = _container_keys(pod["spec"], asks, pod["metadata"].get("annotations", {}))
    if sizes := {key: annotations.pop(key) for key in dialects.SIZE_ANNOTATIONS if key in annotations}:
        keys = _annotation_keys(sizes, sources if asks else [], settings)
        sources += sizes
    if claimed:
        if keys:
            raise InvalidRequest(f"{sources[0]} and {claimed.source} both ask for GPUs; keep one")
        sources, keys = [claimed.source], claimed.keys
    if not keys:
        return []
    warnings = _overridden(asks) + _ignored(pod["metadata"])
    _refuse_unsupported(annotations)
    for source, key in dialects.RENAMED_ANNOTATIONS.items():
        if source in annotations:
            value = annotations.pop(source)
            keys[key], more = dialects.read_policy(source, value) if key.endswith("policy") else (value, [])
            warnings += more
            sources.append(source)
    if annotations.get(_NUMA_BIND, "").lower() == "true":
        keys["link"] = "numa"
        sources.append(_NUMA_BIND)
    if settings.cap_translated and set(sources) & set(dialects.CAPPED_RESOURCES):
        set_by_default(annotations := pod["metadata"].setdefault("annotations", {}), "cap")
        keys["cap"] = annotations[f"{REQUEST_PREFIX}cap"].strip()
    return _write(pod, sources, keys) + warnings


def absorb_whole_cards(pod: Json, settings: Settings, around: Surroundings) -> list[str]:
    """In any namespace, a limit on nvidia.com/gpu beside a gpulease request is its number of cards."""
    sources, asks = _take_resources(pod["spec"], settings, around.maxima)
    if others := [source for source in sources if source != NVIDIA_RESOURCE]:
        raise InvalidRequest(
            f"{others[0]} belongs to another GPU sharing tool; remove it, or label the namespace {TRANSLATE_LABEL}=true"
        )
    return (
        _write(pod, sources, _container_keys(pod["spec"], asks, pod["metadata"].get("annotations", {}))) if asks else []
    )


def check_new_limits(spec: Json) -> None:
    """A bare number in a limit is MiB too, so a small one is refused as it is in the annotation."""
    for container in all_containers(spec):
        if (written := str(resources_of(container).get(MEMORY_RESOURCE, "0"))).isdecimal() and 0 < int(written) < 1024:
            check_new_size(f"the limit {MEMORY_RESOURCE}", written)


def absorb_limits(pod: Json) -> list[str]:
    """Writes a request that is spelt as limits into the annotations. The limits stay, for Kueue and ResourceQuotas."""
    spec, annotations = pod["spec"], pod["metadata"].get("annotations", {})
    written = {
        container["name"]: {
            name: str(value) for name, value in resources_of(container).items() if name.startswith(REQUEST_PREFIX)
        }
        for container in all_containers(spec)
    }
    asks = {name: ask for name, own in written.items() if own and (ask := dialects.read_limits(own))}
    for container in (container for container in all_containers(spec) if container["name"] not in asks):
        for side in (container.get("resources") or {}).values() if written[container["name"]] else ():
            if MEMORY_RESOURCE in side:  # beside a count of zero
                side[MEMORY_RESOURCE] = "0"
    if not asks:
        return []
    apps = {
        container["name"]: asks[container["name"]]
        for container in spec.get("containers") or ()
        if container["name"] in asks
    }
    for container in (container for container in spec.get("initContainers", ()) if container["name"] in asks):
        _share_with_init_container(container, asks[container["name"]], list(apps.values()))
    keys = _container_keys(spec, apps, annotations) | {"containers": ",".join(asks)}
    if not any(GPUS_RESOURCE in written[name] for name in apps) and "split" not in keys:
        del keys["gpus"]  # an annotation may give it
    _write(pod, [f"the limit {name}" for name in REQUEST_RESOURCES if any(name in written[e] for e in apps)], keys)
    bare = (own[MEMORY_RESOURCE] for own in written.values() if dialects.counts_mib(own.get(MEMORY_RESOURCE, "0")))
    advice = "counts as MiB here, and as bytes in Kueue and in a ResourceQuota; write it with Mi or Gi"
    return [f"the limit {MEMORY_RESOURCE}: {text} {advice}" for text in dict.fromkeys(bare)]


def _share_with_init_container(container: Json, ask: ForeignRequest, apps: list[ForeignRequest]) -> None:
    """Older kubelets fail a pod whose init container has a limit that no node offers, so that one is removed."""
    total = _together(apps) if apps and not is_sidecar(container) else None
    if total is None or ask.kind is not total.kind or ask.cards > total.cards or ask.amount > total.amount:
        raise InvalidRequest(
            f"the limits of the init container {quoted(container['name'])} cannot size the pod; put the size on an "
            f"app container or in the annotation {MEMORY_RESOURCE}, and name both in {REQUEST_PREFIX}containers"
        )
    for name in REQUEST_RESOURCES:
        remove_resource(container, name)


def _take_resources(
    spec: Json, settings: Settings, maxima: Sequence[Maximum]
) -> tuple[list[str], dict[str, ForeignRequest]]:
    """Takes the foreign resources away. Returns their names, and what each container asked for.

    A LimitRange demands a limit on each resource that it bounds, and puts its default back where there is none. So
    such a resource stays, at zero, and is checked here.
    """
    sources: set[str] = set()
    asks, bounded = {}, {maximum.resource for maximum in maxima}
    for maximum in maxima:
        _check_maximum(spec, maximum)
    for container in all_containers(spec):
        written = {name: str(amount) for name, amount in resources_of(container).items() if dialects.is_foreign(name)}
        if written and (ask := dialects.read_request(written, settings)):
            asks[container["name"]] = ask
            sources.update(name for name, amount in written.items() if amount != "0")
        for name in (name for name, amount in written.items() if amount != "0"):
            remove_resource(container, name)
            for side in ("requests", "limits") if name in bounded else ():
                container["resources"].setdefault(side, {})[name] = "0"
    return sorted(sources), asks


def _check_maximum(spec: Json, maximum: Maximum) -> None:
    def amount(container: Json) -> Decimal:
        return Decimal(parse_quantity(resources_of(container).get(maximum.resource, "0")))

    lasting = [*filter(is_sidecar, spec.get("initContainers", ())), *(spec.get("containers") or ())]
    asked = max([*map(amount, all_containers(spec)), sum(map(amount, lasting)) if maximum.per_pod else 0])
    if asked > maximum.most:
        raise InvalidRequest(
            f"the LimitRange {maximum.limit_range} allows a {'pod' if maximum.per_pod else 'container'} "
            f"{maximum.most} of {maximum.resource} at most, and this asks for {asked}; ask for less"
        )


def _container_keys(spec: Json, asks: dict[str, ForeignRequest], annotations: Json) -> dict[str, str]:
    if not asks:
        return {}
    by_kind = {ask.profile or ask.kind: name for name, ask in asks.items()}
    if len(by_kind) > 1:
        mixed = " and ".join(f"{quoted(name)} asks for {kind}" for kind, name in by_kind.items())
        raise InvalidRequest(f"container {mixed}; a pod gets one grant, so ask in the same way in each container")
    totals = [_together(running) for running in _stages(spec, asks) if running]
    peak = ForeignRequest(
        totals[0].kind,
        cards=max(total.cards for total in totals),
        amount=max(total.amount for total in totals),
        compute=max(total.compute for total in totals),
        profile=next(iter(asks.values())).profile,
    )
    # Containers share the whole grant where the pod's own annotations size it, or give it to more of them.
    named = {name.strip() for name in annotations.get(f"{REQUEST_PREFIX}containers", "").split(",")} - {""}
    sized = peak.kind is Kind.WHOLE and bool(annotations.keys() & {f"{REQUEST_PREFIX}memory", f"{REQUEST_PREFIX}lease"})
    splits = named <= asks.keys() and not sized
    passing = {container["name"] for container in spec.get("initContainers", ()) if not is_sidecar(container)}
    lasting = {name: _keys(ask) for name, ask in asks.items() if name not in passing}
    parts = [
        f"{name}={own['gpus']}" + (f"x{own['memory']}" if "memory" in own else "") for name, own in lasting.items()
    ]
    return (
        _keys(peak) | {"containers": ",".join(asks)} | ({"split": ",".join(parts)} if len(parts) > 1 and splits else {})
    )


def _stages(spec: Json, asks: dict[str, ForeignRequest]) -> Iterator[list[ForeignRequest]]:
    """What runs at one time: each init container beside the sidecars before it, then everything that stays."""
    staying: list[ForeignRequest] = []
    for container in spec.get("initContainers", ()):
        if ask := asks.get(container["name"]):
            if is_sidecar(container):
                staying.append(ask)
            else:
                yield [*staying, ask]
    yield staying + [asks[container["name"]] for container in spec.get("containers") or () if container["name"] in asks]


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
    if ask.profile:
        keys["models"] = ask.profile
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
        elif not _same(key, own.strip(), value):
            raise InvalidRequest(
                f"{REQUEST_PREFIX}{key} is {quoted(own)}, but by {origin} it would be {quoted(value)}; keep one"
            )
    try:
        request_from_annotations(annotations)
    except InvalidRequest as error:
        raise InvalidRequest(f"after translating {origin}: {error}") from None
    written = ", ".join(f"{REQUEST_PREFIX}{key}={' '.join(value.split())}" for key, value in keys.items())
    shared = "," in keys.get("containers", "") and "split" not in keys
    return [f"translated {origin} to {written}", *[_SHARED] * shared]


def _same(key: str, own: str, value: str) -> bool:
    if key != "memory" or own == value:
        return own == value
    one, other = parse_memory(own), parse_memory(value)
    return (one.mib, one.percent) == (other.mib, other.percent)


def _refuse_unsupported(annotations: dict[str, str]) -> None:
    for key, harmless in dialects.UNSUPPORTED_ANNOTATIONS.items():
        if key in annotations and annotations[key].lower() not in harmless:
            raise InvalidRequest(f"gpulease cannot honour the annotation {key}; remove it, or use another namespace")


def _overridden(asks: dict[str, ForeignRequest]) -> list[str]:
    keys = sorted({ask.overridden for ask in asks.values()} - {""})
    return [f"{key} has no effect beside an amount of memory, as in its own tool" for key in keys]


def _ignored(metadata: Json) -> list[str]:
    present = metadata.get("annotations", {}).keys() | metadata.get("labels", {}).keys()
    return [f"{key} has no effect under gpulease" for key in dialects.IGNORED_KEYS if key in present]
