"""How other GPU sharing tools spell a request, and what one container or pod asks for in their words."""

import math
import re
from enum import StrEnum
from fractions import Fraction

from msgspec import Struct

from gpulease.model.names import (
    GPUS_RESOURCE,
    MEMORY_RESOURCE,
    NVIDIA_RESOURCE,
    REQUEST_PREFIX,
    REQUEST_RESOURCES,
    SLOT_RESOURCES,
)
from gpulease.model.quantities import MAX_MEMORY_MIB, quoted
from gpulease.model.request import InvalidRequest
from gpulease.settings import Settings

_COUNTS = (NVIDIA_RESOURCE, "volcano.sh/vgpu-number", "volcano.sh/gpu-number", "gpu-fraction-num-devices")
_MIG = "nvidia.com/mig-"
_COMPUTE = ("nvidia.com/gpucores", "volcano.sh/vgpu-cores")
_PERCENT_PER_UNIT = {"nvidia.com/gpumem-percentage": 1, "volcano.sh/vgpu-memory-percentage": 1, "gpu-fraction": 100}

# The webhook configuration sends pods here by these same prefixes and annotations.
RESOURCE_PREFIXES = (
    "nvidia.com/gpu",
    "nvidia.com/vgpu",
    _MIG,
    "volcano.sh/vgpu-",
    "volcano.sh/gpu-",
    "aliyun.com/gpu-",
)
# HAMi and Volcano cap a pod that gives one of these.
CAPPED_RESOURCES = (
    "nvidia.com/gpumem",
    "nvidia.com/gpumem-percentage",
    "volcano.sh/vgpu-memory",
    "volcano.sh/vgpu-memory-percentage",
)
SCHEDULERS = ("hami-scheduler", "kai-scheduler", "volcano")
SIZE_ANNOTATIONS = ("gpu-memory", "gpu-fraction", "gpu-fraction-num-devices")

RENAMED_ANNOTATIONS = {
    "nvidia.com/use-gputype": "models",
    "nvidia.com/nouse-gputype": "exclude-models",
    "nvidia.com/use-gpuuuid": "uuids",
    "nvidia.com/nouse-gpuuuid": "exclude-uuids",
    "hami.io/gpu-scheduler-policy": "policy",
    "hami.io/node-scheduler-policy": "node-policy",
    "gpu-fraction-container-name": "containers",
}
# Each with the values that ask for nothing more than gpulease does anyway.
UNSUPPORTED_ANNOTATIONS = {
    "nvidia.com/vgpu-mode": ("hami-core",),
    "volcano.sh/vgpu-mode": ("hami-core",),
}
_ALWAYS_ON = ("topology-aware", "numa")  # placement weighs links for every request
_POLICIES_WE_LACK = {
    "mutex": "takes the emptiest card, which may be in use; for a card of its own, ask for a whole one",
}
UNSUPPORTED_RESOURCES = ("nvidia.com/priority",)
IGNORED_KEYS = ("kai.scheduler/queue", "scheduling.volcano.sh/queue-name")

_QUANTITY = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})(?:[eE]([+-]?[0-9]{1,2})|(m|k|[MGT]|[KMGT]i))?")
_SUFFIXES: dict[str | None, int | Fraction] = {
    None: 1,
    "m": Fraction(1, 1000),
    **{letter: 1000**power for power, letter in enumerate("kMGT", 1)},
    **{f"{letter}i": 1024**power for power, letter in enumerate("KMGT", 1)},
}


class Kind(StrEnum):
    """How a request gives its size."""

    WHOLE = "whole cards"
    MIB = "an amount of memory"
    PERCENT = "a percentage"


class ForeignRequest(Struct, frozen=True):
    """What one container or pod asks for in another tool's words."""

    kind: Kind
    cards: int
    amount: Fraction  # of each card, in MiB or percent
    compute: int
    overridden: str = ""  # a percentage that was given beside the amount
    profile: str = ""  # of MIG


def is_foreign(resource: str) -> bool:
    return resource.startswith(RESOURCE_PREFIXES) or resource in UNSUPPORTED_RESOURCES


def read_request(written: dict[str, str], settings: Settings) -> ForeignRequest | None:
    """Translates a request, or returns None where it asks for no GPU, as charts do with a limit of 0."""
    mib_per_unit = {
        "nvidia.com/gpumem": settings.hami_memory_unit_mib,
        "volcano.sh/vgpu-memory": settings.volcano_memory_unit_mib,
        "volcano.sh/gpu-memory": settings.volcano_memory_unit_mib,
        "gpu-memory": settings.kai_memory_unit_mib,
        "aliyun.com/gpu-mem": settings.gpushare_memory_unit_mib,
    }
    numbers = {key: _number(key, text) for key, text in written.items()}
    if instances := [key for key, number in numbers.items() if number and key.startswith(_MIG)]:
        return _mig_request(instances[0], numbers)
    known = {*_COUNTS, *_COMPUTE, *_PERCENT_PER_UNIT, *mib_per_unit}
    if unknown := min((key for key, number in numbers.items() if number and key not in known), default=""):
        share = f"put the annotation {REQUEST_PREFIX}memory, such as 8Gi, in its place"
        fix = "remove it" if unknown in UNSUPPORTED_RESOURCES else share
        raise InvalidRequest(f"gpulease has nothing like {quoted(unknown)}; {fix}, or use another namespace")
    if any(numbers.get(key) == 0 for key in _COUNTS) or not any(numbers.values()):
        return None
    count, compute = _only_one(numbers, *_COUNTS), _only_one(numbers, *_COMPUTE)
    # In HAMi and Volcano, an amount wins over a percentage.
    size = _only_one(numbers, *mib_per_unit) or _only_one(numbers, *_PERCENT_PER_UNIT)
    if size in SIZE_ANNOTATIONS:
        _only_one(numbers, *mib_per_unit, *_PERCENT_PER_UNIT)
    cards, cores = int(numbers[count]) if count else 1, int(numbers[compute]) if compute else 0
    if size is None:
        return ForeignRequest(Kind.WHOLE, cards, Fraction(0), cores)
    if size in _PERCENT_PER_UNIT:
        return ForeignRequest(Kind.PERCENT, cards, numbers[size] * _PERCENT_PER_UNIT[size], cores)
    mib = math.ceil(numbers[size] * mib_per_unit[size])
    if mib > MAX_MEMORY_MIB:
        raise InvalidRequest(
            f"{size}: {quoted(written[size])} is more than 1 TiB; "
            f"write a plain number, which counts units of {mib_per_unit[size]} MiB"
        )
    return ForeignRequest(Kind.MIB, cards, Fraction(mib), cores, _only_one(numbers, *_PERCENT_PER_UNIT) or "")


def _mig_request(key: str, numbers: dict[str, Fraction]) -> ForeignRequest:
    if other := next((name for name, number in numbers.items() if number and name != key), None):
        raise InvalidRequest(f"{quoted(key)} asks for whole MIG instances of one profile; remove {quoted(other)}")
    if not (match := re.fullmatch(r"((?:[0-9]+c\.)?[0-9]+g\.[0-9]+gb)([.-][a-z.]+)?", key.removeprefix(_MIG))):
        raise InvalidRequest(f"{quoted(key)} names no MIG profile; write one such as {_MIG}1g.10gb")
    # A resource's name cannot hold the plus of a profile such as 1g.10gb+me.
    profile = match[1] + re.sub(r"^\.", "+", match[2] or "")
    return ForeignRequest(Kind.WHOLE, int(numbers[key]), Fraction(0), 0, profile=profile)


def read_limits(written: dict[str, str]) -> ForeignRequest | None:
    """gpulease's own spelling. The API server has turned 8000 into `8k`, and 1.5Gi into `1536Mi`."""
    if unknown := min(written.keys() - {*REQUEST_RESOURCES, *SLOT_RESOURCES}, default=""):
        raise InvalidRequest(
            f"{quoted(unknown)} is not a resource; only {' and '.join(REQUEST_RESOURCES)} are, "
            "and the other keys are the pod's annotations"
        )
    numbers = {key: _number(key, written[key]) for key in REQUEST_RESOURCES if key in written}
    if numbers.get(GPUS_RESOURCE) == 0 or not any(numbers.values()):
        return None
    cards, memory = int(numbers.get(GPUS_RESOURCE, 1)), numbers.get(MEMORY_RESOURCE)
    if not memory:
        return ForeignRequest(Kind.WHOLE, cards, Fraction(0), 0)
    if memory.denominator != 1:
        raise InvalidRequest(
            f"{MEMORY_RESOURCE}: {quoted(written[MEMORY_RESOURCE])} has a fraction; write it as 512Mi or 8Gi"
        )
    mib = memory if counts_mib(written[MEMORY_RESOURCE]) else math.ceil(memory / (1 << 20))
    return ForeignRequest(Kind.MIB, cards, Fraction(mib), 0)


def counts_mib(quantity: str) -> bool:
    """A bare number is MiB, as in the annotation. Nobody asks for under one MiB in bytes."""
    return 0 < _number(MEMORY_RESOURCE, quantity) < 1 << 20 and not quantity.endswith("Ki")


def read_policy(key: str, written: str) -> tuple[str, list[str]]:
    """The nearest of our policies, and the warnings. HAMi takes a chain of its own, such as `mutex,binpack`."""
    chain = [item.strip().lower() for item in written.split(",")]
    if unknown := [
        link for link in chain if link not in ("binpack", "pack", "spread", *_ALWAYS_ON, *_POLICIES_WE_LACK)
    ]:
        raise InvalidRequest(f"{key}: {quoted(unknown[0])} is not one of HAMi's policies; write binpack or spread")
    first = next((link for link in chain if link not in (*_ALWAYS_ON, *_POLICIES_WE_LACK)), "")
    warnings = [
        f"{key}: {link} {_POLICIES_WE_LACK[link]}" for link in dict.fromkeys(chain) if link in _POLICIES_WE_LACK
    ]
    return "spread" if first == "spread" or "mutex" in chain else "pack", warnings


def _number(key: str, text: str) -> Fraction:
    """The API server rewrites a limit of 3000 as `3k`."""
    match = _QUANTITY.fullmatch(text.strip())
    if match is None:
        raise InvalidRequest(f"{key}: {quoted(text)} is not a number of zero or more; write plain digits")
    number = Fraction(match[1]) * Fraction(10) ** int(match[2] or 0) * _SUFFIXES[match[3]]
    if (key in (*_COUNTS, *_COMPUTE, GPUS_RESOURCE) or key.startswith(_MIG)) and number.denominator != 1:
        raise InvalidRequest(f"{key}: {quoted(text)} is not a whole number; for part of a card, ask for memory")
    if key in SIZE_ANNOTATIONS and number == 0:
        raise InvalidRequest(f"{key}: {quoted(text)} is zero; ask for more, or remove the annotation")
    if key == "gpu-fraction" and number > 1:
        raise InvalidRequest(f"{key}: {quoted(text)} is more than a card; write a share between 0 and 1, such as 0.5")
    return number


def _only_one(numbers: dict[str, Fraction], *keys: str) -> str | None:
    present = [key for key in keys if numbers.get(key)]
    if len(present) > 1:
        raise InvalidRequest(f"{present[0]} and {present[1]} say the same thing in two ways; keep one")
    return present[0] if present else None
