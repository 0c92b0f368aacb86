"""What other tools' markers say of a pod's priority, and of whether it may be preempted."""

from gpulease.model.names import Json
from gpulease.model.quantities import quoted
from gpulease.model.request import InvalidRequest
from gpulease_webhook.references import KAI_PRIORITY_LABEL, References

# Each marker with the value that forbids preemption. It may be a label or an annotation.
NOT_PREEMPTIBLE = {"kai.scheduler/preemptibility": "non-preemptible", "volcano.sh/preemptable": "false"}
_BUDGET = "a PodDisruptionBudget with maxUnavailable: 0"


def translate_priority(pod: Json, references: References) -> list[str]:
    """Returns the warnings."""
    metadata, spec = pod["metadata"], pod["spec"]
    markers = metadata.get("annotations", {}) | metadata.get("labels", {})
    for key, forbidding in NOT_PREEMPTIBLE.items():
        if markers.get(key, "").strip().lower() == forbidding:
            raise InvalidRequest(f"gpulease cannot honour {key}: {forbidding}; remove it, and give the pod {_BUDGET}")
    name = metadata.get("labels", {}).get(KAI_PRIORITY_LABEL)
    if not name or name == spec.get("priorityClassName"):
        return []
    if not references.has_priority_class:
        raise InvalidRequest(
            f"the label {KAI_PRIORITY_LABEL} names {quoted(name)}, and there is no such PriorityClass; create it, as "
            f"in `kubectl create priorityclass {name} --value=125`, or remove the label"
        )
    # The API server works these two out again from the class, and refuses a pod that has others.
    spec.pop("priority", None)
    spec.pop("preemptionPolicy", None)
    spec["priorityClassName"] = name
    return [
        f"translated the label {KAI_PRIORITY_LABEL} to the PriorityClass {name}. "
        f"A higher priority or a reclaim can still preempt the pod, unless it has {_BUDGET}"
    ]
