"""Pod annotations and GPULease specs, turned into a Request. One table of keys serves both."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.links import KINDS, Link
from gpulease.model.names import (
    CAP_FEATURE,
    ELASTIC_FEATURE,
    GANG,
    GANG_SIZE,
    GRANT_DEFAULTS,
    GRANT_GANG,
    PARK_FEATURE,
    REQUEST_PREFIX,
    Json,
)
from gpulease.model.quantities import Memory, format_duration, format_mib, parse_duration, parse_memory, quoted
from gpulease.model.request import InvalidRequest, Part, Policy, Request

MAX_GPUS = 64
NO_LIMIT = "none"  # as a ttl or a time to yield, it declines a team's default
MAX_LIST_ITEMS = 64
_MAX_ITEM_LENGTH = 128
_MAX_VALUE_LENGTH = MAX_LIST_ITEMS * (_MAX_ITEM_LENGTH + 2)

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_PART = rf"{_DNS_LABEL} ?= ?[0-9]+( ?x ?[0-9.][^=x]*)?"
_MISTAKEN_KEYS = {
    "vram": "memory",
    "mem": "memory",
    "gpumem": "memory",
    "fraction": "memory",
    **dict.fromkeys(("memory-limit", "memory-max", "max", "elastic", "burst"), "max-memory"),
    "count": "gpus",
    "cores": "compute",
    "type": "models",
    "gpu-type": "models",
    "devices": "uuids",
    "duration": "ttl",
    "idle": "yield-when-idle",
    "reservation": "lease",
    **dict.fromkeys(("mig", "profile", "mig-profile"), "models"),
    **dict.fromkeys(("nvlink", "topology"), "link"),
    "limit": "cap",
    "suspend": "park",
    "swap": "park",
    **dict.fromkeys(("move", "moveable", "migrate", "relocate"), "movable"),
    **dict.fromkeys(("gang", "gang-name", "group", "pod-group"), "gang"),
    **dict.fromkeys(("gang-size", "group-size", "min-member", "size"), "gang-size"),
}


def whole_number(text: str, lowest: int, highest: int, advice: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not lowest <= int(text) <= highest:
        raise InvalidRequest(f"{quoted(text)} is not a whole number from {lowest} to {highest}; {advice}")
    return int(text)


def _gpus(text: str) -> int:
    return whole_number(text, 1, MAX_GPUS, "it counts cards on one node; for part of a card set memory, such as 50%")


def _compute(text: str) -> int:
    return whole_number(text.removesuffix("%").rstrip(), 0, 100, "it is a percentage of each card, such as 50")


def _items(text: str, pattern: str, complaint: str) -> tuple[str, ...]:
    items = tuple(dict.fromkeys(" ".join(item.split()) for item in text.split(",") if item.strip()))
    if not items:
        raise InvalidRequest("the list is empty; separate names with commas, or leave it out")
    if len(items) > MAX_LIST_ITEMS:
        raise InvalidRequest(f"the list has {len(items)} entries; keep it to {MAX_LIST_ITEMS}")
    for item in items:
        if len(item) > _MAX_ITEM_LENGTH or not re.fullmatch(pattern, item):
            raise InvalidRequest(f"{quoted(item)} {complaint}")
    return items


def _models(text: str) -> tuple[str, ...]:
    return _items(text, r"[A-Za-z0-9][A-Za-z0-9 ._()+/-]*", "is not a model name; write words of it, such as A100,H100")


def _uuids(text: str) -> tuple[str, ...]:
    complaint = "is not a card's UUID; copy one (GPU-...) from nvidia-smi -L"
    return _items(text, r"(?![0-9]+$)[A-Za-z0-9][A-Za-z0-9._-]*", complaint)


def _containers(text: str) -> tuple[str, ...]:
    return _items(text, _DNS_LABEL, "is not a container name; separate names with commas")


def _card_memory(text: str) -> int:
    if mib := parse_memory(text).checked().mib:
        return mib
    raise InvalidRequest(f"{quoted(text)} is a share; write the size of the smallest card that will do, such as 40Gi")


def _split(text: str) -> list[tuple[str, int, Memory | None]]:
    complaint = "is not a container's part; write CONTAINER=CARDS for whole cards, or CONTAINER=CARDSxMEMORY"
    items = (re.split(r" ?[=x] ?(?=[0-9.][^=]*$)", item) for item in _items(text, _PART, complaint))
    return [(name, _gpus(cards), parse_memory(size[0]) if size else None) for name, cards, *size in items]


def _parts(written: list[tuple[str, int, Memory | None]], request: Request) -> tuple[Part, ...]:
    """Whole cards are dealt out in order. Shares all begin at the first card."""
    parts: list[Part] = []
    for name, cards, size in written:
        own, total = (size.mib or size.percent if size else None), request.memory_mib or request.memory_percent
        if bool(own) != bool(total) or bool(size and size.mib) != bool(request.memory_mib):
            raise InvalidRequest(f"{REQUEST_PREFIX}split: give the part of {name} in the same unit as the pod's memory")
        share = Fraction(str(own)) / Fraction(str(total)) if own else Fraction(1)
        parts.append(Part(name, 0 if own else sum(part.cards for part in parts), cards, share))
    beyond = any(part.first_card + part.cards > (request.gpus or 1) for part in parts)
    if beyond or sum(part.share for part in parts if not part.first_card) > 1:
        raise InvalidRequest(f"{REQUEST_PREFIX}split: the parts add up to more than the pod asks for; ask for more")
    if len({part.container for part in parts}) < len(parts):
        raise InvalidRequest(f"{REQUEST_PREFIX}split names a container twice; give each one part")
    return tuple(parts)


def _policy(text: str) -> Policy:
    try:
        return Policy(text.lower())
    except ValueError:
        raise InvalidRequest(f"{quoted(text)} is not a policy; write pack or spread") from None


def _link(text: str) -> Link:
    if kind := next((link for link in KINDS if str(link) == text.lower()), None):
        return kind
    raise InvalidRequest(f"{quoted(text)} is not a link; write nvlink, switch (PCIe) or numa")


def _length_or_none(text: str) -> int | None:
    if text.lower() == NO_LIMIT:
        return None
    if seconds := parse_duration(text):
        return seconds
    raise InvalidRequest(f"{quoted(text)} is zero; write a length such as 30m, or {NO_LIMIT} for no limit")


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise InvalidRequest(f'{quoted(text)} is not a switch; write "true" or "false"')
    return text.lower() == "true"


def _lease_name(text: str) -> str:
    if len(text) > 253 or not re.fullmatch(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", text):
        raise InvalidRequest(f"{quoted(text)} is not a name; give the name of a GPULease in the pod's own namespace")
    return text


class Key(Struct, frozen=True):
    """One term of a request: its annotation, its field in a lease's spec, and how it is read and written."""

    name: str
    spec_field: str | None
    parse: Callable[[str], Any]
    to_spec: Callable[[Any], Any] = str

    @property
    def annotation(self) -> str:
        return REQUEST_PREFIX + self.name

    @property
    def attribute(self) -> str:
        return self.name.replace("-", "_")


KEYS = (
    Key("memory", "memory", parse_memory),
    Key("max-memory", "maxMemory", parse_memory),
    Key("gpus", "gpus", _gpus, int),
    Key("compute", "compute", _compute, int),
    Key("models", "models", _models, list),
    Key("uuids", "uuids", _uuids, list),
    Key("exclude-models", "excludeModels", _models, list),
    Key("exclude-uuids", "excludeUuids", _uuids, list),
    Key("card-memory", "cardMemory", _card_memory, format_mib),
    Key("link", "link", _link),
    Key("policy", "policy", _policy),
    Key("node-policy", None, _policy),
    Key("containers", None, _containers),
    Key("split", None, _split),
    Key("ttl", "ttl", _length_or_none, format_duration),
    Key("yield-when-idle", "yieldWhenIdle", _length_or_none, format_duration),
    Key("serial-start", None, _switch),
    Key("cap", None, _switch),
    Key("park", None, _switch),
    Key("movable", None, _switch),
    Key("lease", None, _lease_name),
)
_BY_ANNOTATION = {key.annotation: key for key in KEYS}
_DEFAULTS = Request()


def has_request(annotations: Mapping[str, str]) -> bool:
    """Whether the pod asks for a GPU. A misspelt key counts, so that it is refused instead of ignored."""
    return any(map(is_request_key, annotations))


def is_request_key(name: str) -> bool:
    """A gang's keys are not, since a member may need no GPU."""
    return name.startswith(REQUEST_PREFIX) and name not in (GANG, GANG_SIZE)


def request_from_annotations(annotations: Mapping[str, str]) -> Request:
    values = {}
    for name, text in annotations.items():
        if is_request_key(name):
            key = _BY_ANNOTATION.get(name)
            if key is None:
                raise InvalidRequest(
                    f"unknown annotation {quoted(name)}; {likely_key(name.removeprefix(REQUEST_PREFIX))}"
                )
            values[key.attribute] = _parsed(key, name, text)
    if not values.keys() & {"memory", "gpus", "lease"}:
        raise InvalidRequest(
            f"the pod does not say how much it needs; add {REQUEST_PREFIX}memory (such as 8Gi), "
            f"{REQUEST_PREFIX}gpus (whole cards) or {REQUEST_PREFIX}lease (a reservation)"
        )
    if (values.get("park") or "max_memory" in values) and "lease" not in values and GRANT_GANG not in annotations:
        # Pods that park wait least when all cards are oversubscribed alike, and elastic ones need room to grow.
        values.setdefault("policy", Policy.SPREAD)
    return _request(values | {"needs": _needed_features(values, annotations)})


def defaulted_keys(annotations: Mapping[str, str]) -> list[str]:
    """Returns which of `cap` and `park` admission has set to "true" because the pod's author said nothing."""
    listed = annotations.get(GRANT_DEFAULTS, "").split(",")
    return [key for key in ("cap", "park") if key in listed and annotations.get(REQUEST_PREFIX + key) == "true"]


def _needed_features(values: Mapping[str, Any], annotations: Mapping[str, str]) -> tuple[str, ...]:
    """Parking brings the cap with it. A pod in a gang or a reservation is never parked, so it needs only that."""
    asked = {key for key in ("cap", "park") if values.get(key)}.difference(defaulted_keys(annotations))
    parks, grows = "park" in asked and "lease" not in values and GRANT_GANG not in annotations, "max_memory" in values
    needed = {CAP_FEATURE: asked or grows, PARK_FEATURE: parks, ELASTIC_FEATURE: grows}
    return tuple(feature for feature, is_needed in needed.items() if is_needed)


def request_from_spec(spec: Json) -> Request:
    values = {
        key.attribute: _parsed(key, f"spec.{key.spec_field}", _as_text(spec[key.spec_field]))
        for key in KEYS
        if key.spec_field and spec.get(key.spec_field) not in (None, [])
    }
    # The lease of a pod that takes all of a reservation has no size of its own.
    if not values.keys() & {"memory", "gpus"} and not spec.get("podRef"):
        raise InvalidRequest("the lease does not say how much it needs; set spec.memory (such as 8Gi) or spec.gpus")
    return _request(values)


def spec_of(request: Request) -> Json:
    spec: Json = {}
    sizes = {
        "memory": (request.memory_mib, request.memory_percent),
        "maxMemory": (request.max_mib, request.max_percent),
    }
    for field, (mib, percent) in sizes.items():
        if mib or percent:
            spec[field] = format_mib(mib) if mib else f"{percent:g}%"
    for key in KEYS:
        if key.spec_field and key.spec_field not in sizes:
            value = getattr(request, key.attribute)
            if value != getattr(_DEFAULTS, key.attribute):
                spec[key.spec_field] = key.to_spec(value)
    return spec


def check_new_annotations(annotations: Mapping[str, str]) -> list[str]:
    """Makes the further checks of a request that has parsed and is not stored yet.

    Returns the warnings, or raises InvalidRequest.
    """
    memory, split = REQUEST_PREFIX + "memory", REQUEST_PREFIX + "split"
    for _, _, size in _split(annotations[split].strip()) if split in annotations else ():
        if size and size.objection:
            raise InvalidRequest(f"{split}: {size.objection}")
    most = REQUEST_PREFIX + "max-memory"
    return check_new_size(memory, annotations.get(memory)) + check_new_size(most, annotations.get(most))


def check_new_size(where: str, written: Any) -> list[str]:
    """The same for one size."""
    if written is None:
        return []
    try:
        warning = parse_memory(_as_text(written).strip()).checked().warning
    except InvalidRequest as error:
        raise InvalidRequest(f"{where}: {error}") from None
    return [f"{where}: {warning}"] if warning else []


def _as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _parsed(key: Key, where: str, text: str) -> Any:
    if len(text) > _MAX_VALUE_LENGTH:
        raise InvalidRequest(f"{where}: the value has {len(text)} characters; keep it under {_MAX_VALUE_LENGTH}")
    try:
        return key.parse(text.strip())
    except InvalidRequest as error:
        raise InvalidRequest(f"{where}: {error}") from None


def _request(values: dict[str, Any]) -> Request:
    if memory := values.pop("memory", None):
        values |= {"memory_mib": memory.mib, "memory_percent": memory.percent}
    if most := values.pop("max_memory", None):
        _check_maximum(memory, most)
        values |= {"max_mib": most.mib, "max_percent": most.percent}
    split = values.pop("split", None)
    request = Request(**values)
    request = replace(request, split=_parts(split, request)) if split else request
    allowed = set(request.uuids) - set(request.exclude_uuids)
    if request.uuids and len(allowed) < (request.gpus or 1):
        raise InvalidRequest(f"uuids allows {len(allowed)} of the {request.gpus or 1} cards needed; list more of them")
    return request


def _check_maximum(memory: Memory | None, most: Memory) -> None:
    if memory is None:
        raise InvalidRequest("max-memory needs memory too, which is what the pod is certain of, such as 4Gi")
    if (memory.mib or 0) > (most.mib or math.inf) or (memory.percent or 0) > (most.percent or math.inf):
        raise InvalidRequest("max-memory is less than memory; raise it, since memory is the least that the pod has")


def likely_key(name: str) -> str:
    written = name[:63].lower()
    meanings = {key.name: key.name for key in KEYS} | _MISTAKEN_KEYS
    if close := difflib.get_close_matches(written, meanings, n=1):
        return f"did you mean {REQUEST_PREFIX}{meanings[close[0]]}?"
    return f"the keys are {', '.join(key.name for key in KEYS)}"
