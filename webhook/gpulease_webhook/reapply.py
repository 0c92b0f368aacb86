"""Applying a pod's manifest again would undo its admission, which the API server refuses. This puts that back.

Only what admission changed is restored, so a real change still meets the API server's own rules.
"""

from gpulease.model import names
from gpulease.model.demands import Demands
from gpulease.model.names import Json
from gpulease.model.parsing import has_request
from gpulease.settings import Settings
from gpulease_webhook import dialects
from gpulease_webhook.claims import remove_claims
from gpulease_webhook.containers import VARIABLES, all_containers, remove_resource, resources_of
from gpulease_webhook.parking import RAM_ADDED, keep_parking_ram
from gpulease_webhook.references import KAI_PRIORITY_LABEL
from gpulease_webhook.surroundings import Surroundings
from gpulease_webhook.tolerations import add_tolerations
from gpulease_webhook.translation import absorb_limits, absorb_whole_cards, translate_sizes


def admit_again(pod: Json, old: Json, settings: Settings, around: Surroundings, *, translates: bool) -> list[str]:
    spec, old_spec = pod["spec"], old["spec"]
    before = {container["name"]: container for container in all_containers(old_spec)}
    if spec.get("schedulerName") in dialects.SCHEDULERS or old_spec.get("schedulerName") == settings.scheduler_name:
        spec["schedulerName"] = old_spec["schedulerName"]
    if names.MANAGED_LABEL not in (old["metadata"].get("labels") or {}):
        for container in (
            container for container in all_containers(spec) if translates and container["name"] in before
        ):
            for name in resources_of(container).keys() - resources_of(before[container["name"]]).keys():
                if dialects.is_foreign(name):  # a size beside a count of zero
                    remove_resource(container, name)
        return []
    if translates:
        _keep_translated(spec, old)
    if has_request(old["metadata"].get("annotations") or {}):
        _translate_again(pod, old, settings, around, translates=translates)
    add_tolerations(
        spec, [toleration for toleration in old_spec.get("tolerations") or () if _is_ours(toleration, settings)]
    )
    for container in (container for container in all_containers(spec) if container["name"] in before):
        stored = before[container["name"]]
        if _own_variables(container) == _own_variables(stored) and "env" in stored:
            container["env"] = stored["env"]
        for side, amounts in (stored.get("resources") or {}).items():
            for name in (amount for amount in amounts if side != "claims" and dialects.is_foreign(amount)):
                container.setdefault("resources", {}).setdefault(side, {}).setdefault(name, amounts[name])
    keep_parking_ram(spec, old_spec)
    _keep_pin(pod, old)
    return []


def _keep_translated(spec: Json, old: Json) -> None:
    """Takes out the claims that became the pod's request, and puts back the priority that came from a label."""
    sent, stored = ({claim["name"] for claim in part.get("resourceClaims") or ()} for part in (spec, old["spec"]))
    remove_claims(spec, sent - stored)
    if (name := old["spec"].get("priorityClassName")) and name == old["metadata"]["labels"].get(KAI_PRIORITY_LABEL):
        spec["priorityClassName"] = name


def _translate_again(pod: Json, old: Json, settings: Settings, around: Surroundings, *, translates: bool) -> None:
    """It raises if the manifest now asks for something else. What the first translation wrote stays as it is."""
    annotations, stored = pod["metadata"].setdefault("annotations", {}), old["metadata"]["annotations"]
    sent = set(annotations)
    if translates:
        translate_sizes(pod, settings, around)
    absorb_limits(pod)
    absorb_whole_cards(pod, settings, around)
    for key in annotations.keys() - sent - stored.keys():  # an earlier version did not write it
        del annotations[key]


def _is_ours(toleration: Json, settings: Settings) -> bool:
    return any(added.get("key", "") == toleration.get("key", "") for added in settings.tolerations)


def _own_variables(container: Json) -> list[Json]:
    return [variable for variable in container.get("env") or () if variable["name"] not in (*VARIABLES, RAM_ADDED)]


def _keep_pin(pod: Json, old: Json) -> None:
    """A gang's member without a GPU was pinned to its node."""
    if (node := old["spec"].get("nodeName")) and names.GRANT_PLACE in old["metadata"].get("annotations", ()):
        pinned = Demands.from_json(pod).pinned_to(node)["affinity"]["nodeAffinity"]
        if pinned.items() <= (old["spec"].get("affinity") or {}).get("nodeAffinity", {}).items():
            pod["spec"].setdefault("affinity", {}).setdefault("nodeAffinity", {}).update(pinned)
