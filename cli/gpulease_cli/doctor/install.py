"""What the chart should have put into the cluster."""

import json
from collections.abc import AsyncIterator

from gpulease.kube.api import LEASES, LEDGERS, QUOTAS, Resource
from gpulease.model.names import API_VERSION, Json
from gpulease_cli.doctor.finding import Finding, Status
from gpulease_cli.reading import find
from gpulease_cli.session import Session
from gpulease_cli.words import listed

_CHART = "app.kubernetes.io/name=gpulease"
_REINSTALL = "run `helm upgrade --install` with the chart again"
_POLICIES = ("gpulease-pods", "gpulease-leases", "gpulease-ledgers")
_POLICY_KINDS = [
    Resource("admissionregistration.k8s.io", "v1", plural, False)
    for plural in ("validatingadmissionpolicies", "validatingadmissionpolicybindings")
]
_DEPLOYMENTS = Resource("apps", "v1", "deployments", True)
_DAEMON_SETS = Resource("apps", "v1", "daemonsets", True)
_CONFIG_MAPS = Resource("", "v1", "configmaps", True)
_RUNTIME_CLASSES = Resource("node.k8s.io", "v1", "runtimeclasses", False)


async def resources(session: Session) -> AsyncIterator[Finding]:
    version = (await session.api.call("GET", "/version"))["gitVersion"]
    served = {resource["name"] for resource in (await session.api.call("GET", f"/apis/{API_VERSION}"))["resources"]}
    if missing := [resource.plural for resource in (LEASES, LEDGERS, QUOTAS) if resource.plural not in served]:
        yield Finding("resources", Status.FAULT, f"the cluster has no CRD for {listed(missing)}", _REINSTALL)
    else:
        yield Finding("resources", Status.OK, f"Kubernetes {version} serves {API_VERSION}")


async def policies(session: Session) -> AsyncIterator[Finding]:
    present = [{body["metadata"]["name"] for body in (await session.api.list(kind)).items} for kind in _POLICY_KINDS]
    if missing := [name for name in _POLICIES if not all(name in names for names in present)]:
        message = f"the admission policy {listed(missing)} is not in force, so grants can be forged"
        yield Finding("policies", Status.FAULT, message, _REINSTALL)
    else:
        yield Finding("policies", Status.OK, "requests, grants and ledgers are protected")


async def workloads(session: Session) -> AsyncIterator[Finding]:
    deployments = (await session.api.list(_DEPLOYMENTS, labels=_CHART)).items
    daemon_sets = (await session.api.list(_DAEMON_SETS, labels=_CHART)).items
    for deployment in deployments:
        yield _readiness(
            deployment, "deployment", deployment["status"].get("readyReplicas", 0), deployment["spec"]["replicas"]
        )
    for daemon_set in daemon_sets:
        yield _readiness(
            daemon_set, "daemonset", daemon_set["status"]["numberReady"], daemon_set["status"]["desiredNumberScheduled"]
        )
    if not deployments and not daemon_sets:
        yield Finding("workloads", Status.SKIPPED, "none is from the chart, as in a sandbox")


async def plugin_pod_spec(session: Session) -> Json | None:
    daemon_sets = (await session.api.list(_DAEMON_SETS, labels=_CHART)).items
    return daemon_sets[0]["spec"]["template"]["spec"] if daemon_sets else None


def _readiness(workload: Json, kind: str, ready: int, wanted: int) -> Finding:
    name, namespace = workload["metadata"]["name"], workload["metadata"]["namespace"]
    status = Status.FAULT if not ready else Status.WARNING if ready < wanted else Status.OK
    fix = None if status is Status.OK else f"see `kubectl -n {namespace} describe {kind} {name}`, and its pods' logs"
    return Finding("workloads", status, f"{name}: {ready} of {wanted} pods are ready", fix)


async def runtime_class(session: Session) -> AsyncIterator[Finding]:
    found = (await session.api.list(_CONFIG_MAPS, labels=_CHART, fields="metadata.name=gpulease")).items
    if not found:
        yield Finding("runtime", Status.FAULT, "the ConfigMap gpulease, with the settings, is missing", _REINSTALL)
        return
    settings = json.loads(found[0]["data"]["settings.json"])
    if (delivery := settings.get("delivery", "env")) != "env":
        yield Finding("runtime", Status.OK, f"GPU pods get their cards by {delivery}, under any runtime")
        return
    name = settings.get("runtimeClassName")
    exists = await find(session.api, _RUNTIME_CLASSES, name or "nvidia") is not None
    if name and not exists:
        fix = "create it, or change the chart value runtimeClassName"
        yield Finding("runtime", Status.FAULT, f"GPU pods get the RuntimeClass {name}, which does not exist", fix)
    elif exists and not name:
        fix = "unless NVIDIA's is the nodes' default runtime, set the chart value runtimeClassName=nvidia"
        yield Finding("runtime", Status.WARNING, "the RuntimeClass nvidia exists, but GPU pods do not get it", fix)
    else:
        runtime = f"the RuntimeClass {name}" if name else "the nodes' default runtime, which must be NVIDIA's"
        yield Finding("runtime", Status.OK, f"GPU pods use {runtime}")
