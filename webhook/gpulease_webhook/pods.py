"""Admission of a new pod. Running it again on its own result changes nothing."""

from collections.abc import Collection, Set

from gpulease.model import names
from gpulease.model.names import Json
from gpulease.model.parsing import KEYS, check_new_annotations, defaulted_keys, has_request, request_from_annotations
from gpulease.model.quantities import format_duration, quoted
from gpulease.model.request import InvalidRequest, Request
from gpulease.settings import Settings
from gpulease_webhook.cap import check_needs, library_purpose
from gpulease_webhook.containers import all_containers, equip_containers, hide_cards, resources_of
from gpulease_webhook.dialects import SCHEDULERS, is_foreign
from gpulease_webhook.elastic import admit_elastic
from gpulease_webhook.gangs import admit_member, earlier_verdict
from gpulease_webhook.kueue import Written, check_counted, check_ram_counted, note_what_kueue_sees
from gpulease_webhook.moves import check_movable
from gpulease_webhook.parking import add_parking_ram, check_parking, parking_ram
from gpulease_webhook.surroundings import Surroundings
from gpulease_webhook.team_terms import add_pod_defaults
from gpulease_webhook.tolerations import add_tolerations
from gpulease_webhook.translation import absorb_limits, absorb_whole_cards, check_new_limits, translate

# Cluster Autoscaler would add nodes for a pod that waits for a quota, so it is shown only the placeholders.
_SCALE_UP_DELAY, _NEVER = "cluster-autoscaler.kubernetes.io/pod-scale-up-delay", "87600h"
_NOWHERE = Surroundings()
_KEYS = frozenset({names.GANG, names.GANG_SIZE, *(key.annotation for key in KEYS)})


def admit_foreign_pod(
    pod: Json, settings: Settings, around: Surroundings = _NOWHERE, authored: Collection[str] = ()
) -> list[str]:
    """Admits a pod of a namespace that has opted in to translation."""
    spec = pod["spec"]
    limited = [container for container in all_containers(spec) if any(map(is_foreign, resources_of(container)))]
    counted = note_what_kueue_sees(pod)
    warnings = translate(pod, settings, around) + _admit(pod, settings, around, authored, counted, translates=True)
    if has_request(pod["metadata"].get("annotations", {})):
        return warnings
    for container in limited:  # it has asked for none
        hide_cards(container)
    if (theirs := spec.get("schedulerName")) in SCHEDULERS:
        spec["schedulerName"] = "default-scheduler"
        warnings.append(f"schedulerName {quoted(theirs)} was replaced by default-scheduler, as that tool may be gone")
    return warnings


def admit_pod(
    pod: Json, settings: Settings, around: Surroundings = _NOWHERE, authored: Collection[str] = ()
) -> list[str]:
    return _admit(pod, settings, around, authored, note_what_kueue_sees(pod), translates=False)


def _admit(
    pod: Json,
    settings: Settings,
    around: Surroundings,
    authored: Collection[str],
    counted: Written | None,
    *,
    translates: bool,
) -> list[str]:
    metadata, spec = pod["metadata"], pod["spec"]
    check_new_limits(spec)
    warnings = absorb_limits(pod)
    earlier, asks = earlier_verdict(pod), has_request(metadata.get("annotations", {}))
    _strip_grant(metadata)
    _refuse_labels(metadata, {names.GANG, names.GANG_SIZE} if asks else _KEYS)
    warnings += admit_member(pod, settings, around, earlier, reads_markers=asks or translates or bool(earlier))
    annotations = metadata.get("annotations", {})
    in_gang = names.GRANT_GANG in annotations
    if not asks:
        _refuse_bare_slot(spec)
        metadata.get("labels", {}).pop(names.MANAGED_LABEL, None)
        if not in_gang:
            return warnings
        _refuse_whole_cards(spec)
        _manage(pod, settings)
        return warnings + _set_scheduler(spec, settings)

    warnings += absorb_whole_cards(pod, settings, around)
    runtime_warnings = _set_runtime(spec, settings)
    if sandboxed := spec.get("runtimeClassName") in around.sandboxed_classes:
        annotations[names.GRANT_SANDBOXED] = "true"
    if team := around.team:
        add_pod_defaults(pod, request_from_annotations(annotations), team, settings)
    request = request_from_annotations(annotations)
    warnings += check_new_annotations(annotations)
    if counted:
        warnings += check_counted(pod, counted, request, around.references.queue_resources)
    _manage(pod, settings)
    metadata["labels"][names.SERVING_LABEL] = "true"
    if settings.autoscaler == names.CLUSTER_AUTOSCALER:
        annotations.setdefault(_SCALE_UP_DELAY, _NEVER)
    if request.park:
        check_parking(spec, request)
    check_needs(pod, request, settings)
    if purpose := library_purpose(request, settings):
        annotations[names.GRANT_WANTS_LIBRARY] = purpose
    capped, by_runtime = bool(purpose) and not sandboxed, settings.delivery == "env"
    equip_containers(spec, annotations, request, authored, capped=capped, by_runtime=by_runtime)
    if request.movable:
        warnings += check_movable(pod, request)
    if request.is_elastic:
        warnings += admit_elastic(pod, request)
    if request.park and not in_gang:
        before = parking_ram(spec)
        warnings += add_parking_ram(spec, request, settings)
        if counted and counted.is_from_template:
            check_ram_counted({name: mib for name, mib in parking_ram(spec).items() if name not in before})
    if sandboxed:
        warnings += _sandbox_warnings(spec, request, purpose)
    return warnings + _set_scheduler(spec, settings) + runtime_warnings


def _sandbox_warnings(spec: Json, request: Request, library_is_for: str) -> list[str]:
    cause = f"the runtime class {quoted(spec['runtimeClassName'])} hides its processes from the node"
    warnings = [f"the pod runs without the cap, because {cause}"] if library_is_for == names.FOR_CAP else []
    return warnings + ([f"the pod never yields when idle, because {cause}"] if request.yield_when_idle else [])


def _strip_grant(metadata: Json) -> None:
    """A copy of a running pod's manifest brings that pod's grant along.

    The note of what is only a default stays, since a later pass could not tell that from the author's own words.
    """
    annotations = metadata.get("annotations", {})
    defaults = defaulted_keys(annotations)
    for key in [key for key in annotations if key.startswith(names.GRANT_PREFIX)]:
        del annotations[key]
    if defaults:
        annotations[names.GRANT_DEFAULTS] = ",".join(defaults)
    metadata.get("labels", {}).pop(names.NODE_LABEL, None)


def _manage(pod: Json, settings: Settings) -> None:
    if pod["spec"].get("nodeName"):
        raise InvalidRequest(
            "spec.nodeName skips the scheduler, so the pod would get no GPU grant; "
            "remove it, and pin the pod with a nodeSelector on kubernetes.io/hostname if you need to"
        )
    longest = int(settings.max_termination_grace)
    if (grace := pod["spec"].get("terminationGracePeriodSeconds") or 0) > longest:
        raise InvalidRequest(
            f"terminationGracePeriodSeconds is {grace}, and a GPU pod gets {format_duration(longest)} to stop at most; "
            f"write {longest} or less, or have an admin raise the chart's leases.maxTerminationGrace"
        )
    pod["metadata"].setdefault("labels", {})[names.MANAGED_LABEL] = "true"
    add_tolerations(pod["spec"], settings.tolerations)


def _refuse_whole_cards(spec: Json) -> None:
    """Refuses another plugin's cards to a gang's member that asks gpulease for no GPU."""
    taken = (
        name
        for container in all_containers(spec)
        for name, count in resources_of(container).items()
        if str(count) != "0"
    )
    if foreign := next(filter(is_foreign, taken), None):
        raise InvalidRequest(
            f"the pod is in a gang and asks for {foreign}, which gpulease does not grant; add the annotation "
            f"{names.REQUEST_PREFIX}gpus, or label the namespace {names.TRANSLATE_LABEL}=true"
        )


def _refuse_labels(metadata: Json, keys: Set[str]) -> None:
    if misplaced := keys & (metadata.get("labels", {}).keys() - metadata.get("annotations", {}).keys()):
        raise InvalidRequest(f"{min(misplaced)} is written as a label; move it to metadata.annotations")


def _refuse_bare_slot(spec: Json) -> None:
    """It could never start, and would keep GPU pods off its node outside any GPUQuota."""
    taken = (
        name
        for container in all_containers(spec)
        for name, count in resources_of(container).items()
        if str(count) != "0"
    )
    if slot := next((name for name in taken if name in names.SLOT_RESOURCES), None):
        raise InvalidRequest(
            f"the pod takes a {slot} and asks for no GPU; remove that limit, and ask with "
            f"the annotation {names.REQUEST_PREFIX}memory. To copy a GPU pod with kubectl debug, add --keep-annotations"
        )


def _set_scheduler(spec: Json, settings: Settings) -> list[str]:
    written = spec.get("schedulerName", "default-scheduler")
    spec["schedulerName"] = settings.scheduler_name
    if written in ("default-scheduler", settings.scheduler_name):
        return []
    return [f"schedulerName {quoted(written)} was replaced by {settings.scheduler_name}, which grants the GPU memory"]


def _set_runtime(spec: Json, settings: Settings) -> list[str]:
    usual = settings.runtime_class_name if settings.delivery == "env" else ""
    if not usual or spec.setdefault("runtimeClassName", usual) == usual:
        return []
    return [f"runtimeClassName {quoted(spec['runtimeClassName'])} was kept, but GPU pods here normally use {usual}"]
