"""Checks how Kueue and Volcano are set up beside gpulease. A cluster without them gets no finding."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence

import yaml

from gpulease.kube.api import Resource
from gpulease.kube.neighbours import CLUSTER_QUEUES, RESOURCE_FLAVORS, covered_resources
from gpulease.model.names import (
    GPUS_RESOURCE,
    MEMORY_RESOURCE,
    REQUEST_PREFIX,
    SLOT_RESOURCES,
    TOTAL_MEMORY_RESOURCE,
    Json,
)
from gpulease_cli.doctor.finding import Finding, Status
from gpulease_cli.reading import named
from gpulease_cli.session import Session
from gpulease_cli.why.neighbours import stalled_volcano_jobs
from gpulease_cli.words import listed

_CONFIG_MAPS = Resource("", "v1", "configmaps", True)
_KUEUE_CONFIG, _KUEUE_CONFIG_KEY = "kueue-manager-config", "controller_manager_config.yaml"
_TOTAL_RULE = {
    "input": MEMORY_RESOURCE,
    "strategy": "Replace",
    "multiplyBy": GPUS_RESOURCE,
    "outputs": {TOTAL_MEMORY_RESOURCE: "1"},
}
_NEEDED = (TOTAL_MEMORY_RESOURCE, GPUS_RESOURCE, *SLOT_RESOURCES)


async def check_kueue(session: Session) -> AsyncIterator[Finding]:
    if not (queues := await CLUSTER_QUEUES.list(session.api)):
        return
    found = (await session.api.list(_CONFIG_MAPS, fields=named(_KUEUE_CONFIG))).items
    try:
        config = yaml.safe_load(found[0]["data"][_KUEUE_CONFIG_KEY]).get("resources") or {}
    except (LookupError, AttributeError, yaml.YAMLError):
        yield Finding("kueue", Status.SKIPPED, f"its configuration is not readable in a ConfigMap {_KUEUE_CONFIG}")
        return
    flavors = await RESOURCE_FLAVORS.list(session.api)
    for finding in list(kueue_faults(config, queues, flavors)) or [Finding("kueue", Status.OK, "it counts GPU memory")]:
        yield finding


def kueue_faults(config: Json, queues: Sequence[Json], flavors: Sequence[Json]) -> Iterator[Finding]:
    """`config` is the part of Kueue's configuration under `resources`."""
    excluded = tuple(config.get("excludeResourcePrefixes") or ())
    ours = [queue for queue in queues if any(name.startswith(REQUEST_PREFIX) for name in covered_resources(queue))]
    if not ours:
        fix = f"have a ClusterQueue cover {listed(_NEEDED, 4)}, as in gpulease's docs/kueue.md"
        yield Finding("kueue", Status.WARNING, "no ClusterQueue has a quota of gpulease's resources", fix)
        return
    if hiding := [
        prefix for prefix in excluded if MEMORY_RESOURCE.startswith(prefix) or GPUS_RESOURCE.startswith(prefix)
    ]:
        yield _fault(
            f"it ignores {hiding[0]}, so it counts no GPU", "take that out of resources.excludeResourcePrefixes"
        )
    if not any(map(_is_total_rule, config.get("transformations") or ())):
        fix = f"add {json.dumps(_TOTAL_RULE)} to resources.transformations in {_KUEUE_CONFIG}, and restart Kueue"
        yield _fault("it does not multiply memory by the number of cards", fix)
    with_topology = {flavor["metadata"]["name"] for flavor in flavors if flavor.get("spec", {}).get("topologyName")}
    for queue in ours:
        name, covered = queue["metadata"]["name"], covered_resources(queue)
        if missing := [
            resource for resource in _NEEDED if resource not in covered and not resource.startswith(excluded)
        ]:
            message = f"the ClusterQueue {name} admits nothing that has {listed(missing, 4, last='or')}"
            yield _fault(message, "add to its coveredResources and to each flavor's quotas")
        used = {flavor["name"] for group in queue["spec"]["resourceGroups"] for flavor in group["flavors"]}
        for flavor in sorted(used & with_topology):
            message = (
                f"the flavor {flavor} of the ClusterQueue {name} is topology-aware, and finds no node for shared cards"
            )
            yield _fault(message, "use a flavor without topologyName; gpulease's gangs keep pods together")


def _is_total_rule(rule: Json) -> bool:
    outputs = {name: str(factor) for name, factor in (rule.get("outputs") or {}).items()}
    return rule | {"outputs": outputs} == _TOTAL_RULE


def _fault(message: str, fix: str) -> Finding:
    return Finding("kueue", Status.FAULT, message, fix)


async def check_volcano(session: Session) -> AsyncIterator[Finding]:
    for job in await stalled_volcano_jobs(session, None):
        message = f"the Volcano Job {job.holder.namespace}/{job.holder.name} {job.summary}. {job.details[0]}"
        yield Finding("volcano", Status.WARNING, message, " ".join(job.fixes))
