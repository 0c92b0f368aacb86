"""What a pod's lease is made from."""

from gpulease.model import names
from gpulease.model.labels import safe_label
from gpulease.model.names import Json
from gpulease.model.parsing import NO_LIMIT, spec_of
from gpulease.model.pod import Pod
from gpulease.model.quantities import format_duration, format_mib


def marks_of(pod: Pod) -> Json:
    """The labels and annotations of its lease, which is derived from the pod and has no place in a backup."""
    labels = {names.POD_LABEL: safe_label(pod.name), names.NO_BACKUP_LABEL: "true"}
    labels |= {names.CONTROLLER_LABEL: safe_label(pod.controller)} if pod.controller else {}
    labels |= {names.SPLIT_LABEL: "true"} if pod.split else {}
    annotations = {names.WORKLOAD_ANNOTATION: pod.workload} if pod.workload else {}
    annotations |= {names.GRANT_YIELDS: str(pod.yields)} if pod.yields else {}
    return {"labels": labels} | ({"annotations": annotations} if annotations else {})


def spec_for(pod: Pod) -> Json:
    spec = spec_of(pod.request) if pod.request else {}
    if pod.resized_mib:  # its earlier lease was deleted
        spec["memory"] = format_mib((pod.certain_mib or pod.resized_mib)[0])
        spec.pop("maxMemory", None)
        spec |= {"maxMemory": format_mib(pod.max_mib[0])} if pod.max_mib else {}
    if pod.renewal and (pod.renewal.ttl or "ttl" in spec):
        spec["ttl"] = format_duration(pod.renewal.ttl) if pod.renewal.ttl else NO_LIMIT
    return {**spec, "podRef": {"name": pod.name, "uid": pod.uid}}
