"""Keeps a pod from getting more than Kueue counts for it.

Kueue adds up the limits of a pod's containers, and multiplies the sum of the memory by the sum of the cards. It reads a
Job's template before any pod exists, and a plain pod after admission.
"""

import math
from collections import Counter
from collections.abc import Mapping, Set
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from gpulease.model.names import (
    GANG_SIZE,
    GPUS_RESOURCE,
    KUEUE_PREFIX,
    KUEUE_QUEUE_LABEL,
    MEMORY_RESOURCE,
    NVIDIA_RESOURCE,
    REQUEST_PREFIX,
    REQUEST_RESOURCES,
    SLOT_RESOURCES,
    TOTAL_MEMORY_RESOURCE,
    Json,
)
from gpulease.model.quantities import format_mib, quoted
from gpulease.model.request import InvalidRequest, Request
from gpulease_webhook.containers import all_containers, resources_of
from gpulease_webhook.dialects import is_foreign
from gpulease_webhook.parking import RAM_ADDED

# Kueue puts this label on the template of a workload that it has counted as a whole.
POD_SET_LABEL = KUEUE_PREFIX + "podset"
_TOPOLOGY = tuple(
    f"{KUEUE_PREFIX}podset-{kind}-topology" for kind in ("required", "preferred", "unconstrained", "slice-required")
)


class Uncounted(InvalidRequest):
    """Kueue would count the pod wrongly, or never admit it."""


class Written(NamedTuple):
    """What Kueue sees of a pod, noted before admission changes it."""

    is_from_template: bool
    mib: int | None  # None without a limit on GPU memory
    has_limits: bool  # in gpulease's words
    foreign: frozenset[str]


def note_what_kueue_sees(pod: Json) -> Written | None:
    """Returns None for a pod that Kueue does not count, or whose template an earlier pass has judged."""
    labels, spec = pod["metadata"].get("labels", {}), pod["spec"]
    is_from_template = POD_SET_LABEL in labels
    was_admitted = any(name in SLOT_RESOURCES for container in all_containers(spec) for name in resources_of(container))
    if was_admitted if is_from_template else KUEUE_QUEUE_LABEL not in labels:
        return None
    sums = Counter[str]()
    for container in spec.get("containers") or ():
        own = resources_of(container).items()
        sums.update(
            {name: int(parse_quantity(amount)) for name, amount in own if name in REQUEST_RESOURCES or is_foreign(name)}
        )
    memory = sums[MEMORY_RESOURCE] * (sums[GPUS_RESOURCE] or 1)
    foreign = frozenset(filter(is_foreign, +sums))
    return Written(is_from_template, math.ceil(memory / (1 << 20)) or None, bool(+sums) and not foreign, foreign)


def check_counted(pod: Json, written: Written, request: Request, queue_resources: Set[str]) -> list[str]:
    """Returns the warnings, or raises Uncounted."""
    if key := next((key for key in _TOPOLOGY if key in pod["metadata"]["annotations"]), None):
        raise Uncounted(
            f"Kueue's topology-aware scheduling cannot see shared cards, so it would find no node; remove {key}. To "
            f"keep the pods together, give them {GANG_SIZE} and a required podAffinity on that topology key"
        )
    cards, fix = request.gpus or 1, _spelling(request)
    if written.mib is not None:
        mib = (request.memory_mib or 0) * cards
        if not mib - cards < written.mib <= mib:  # each card's size is rounded up to whole MiB
            raise Uncounted(f"Kueue would count {format_mib(written.mib)}, and the pod gets {format_mib(mib)}; {fix}")
        return []
    if request.lease or (request.whole and written.has_limits):
        return []
    if request.whole and written.foreign == {NVIDIA_RESOURCE} and written.is_from_template:
        return []
    if written.foreign:
        raise Uncounted(f"Kueue would not count what the pod gets for {max(written.foreign)}; in its place, {fix}")
    if written.has_limits or not queue_resources.isdisjoint((TOTAL_MEMORY_RESOURCE, GPUS_RESOURCE, NVIDIA_RESOURCE)):
        raise Uncounted(f"Kueue counts only limits, so the pod would pass its queue's quota of GPUs; {fix}")
    return [f"Kueue does not count this pod's GPUs; if it should, {fix}"]


def check_ram_counted(added_mib: Mapping[str, int]) -> None:
    """Kueue has counted the template, so parking's RAM must be in there already."""
    for container, mib in added_mib.items():
        raise Uncounted(
            f"Kueue would not count the RAM that a parked pod needs; add {format_mib(mib)} to the RAM request and "
            f'limit of the container {quoted(container)}, and say so with its variable {RAM_ADDED}="{mib}"'
        )


def _spelling(request: Request) -> str:
    memory = (
        ""
        if request.whole
        else f"{MEMORY_RESOURCE}: {format_mib(request.memory_mib) if request.memory_mib else 'SIZE'} and "
    )
    others = f", and name all GPU containers in {REQUEST_PREFIX}containers" if len(request.containers) > 1 else ""
    return f"write {memory}{GPUS_RESOURCE}: {request.gpus or 1} in the limits of one container{others}"
