"""One test pod, followed through the webhook, the scheduler and the operator. No card has its UUID."""

import contextlib
from collections.abc import AsyncIterator

from gpulease.kube.api import LEASES, PODS
from gpulease.kube.errors import ApiError
from gpulease.model.labels import lease_name
from gpulease.model.lease import Lease
from gpulease.model.names import MANAGED_LABEL, REQUEST_PREFIX, Json
from gpulease.model.pod import Pod
from gpulease.model.reasons import REFUSALS, failure_text
from gpulease.model.scheduler_message import scheduler_verdict
from gpulease_cli.doctor.finding import Finding, Status
from gpulease_cli.reading import load, named, until
from gpulease_cli.session import Session
from gpulease_cli.words import span

_NO_CARD = "GPU-00000000-0000-0000-0000-000000000000"
_NO_NODE_OFFERED = "nodes are available"


def restricted_pod(namespace: str, container: Json, annotations: Json) -> Json:
    """It passes the `restricted` Pod Security level. The container has limits, for a ResourceQuota that wants them."""
    container = container | {"securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}}
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    return {
        "metadata": {"generateName": "gpulease-doctor-", "namespace": namespace, "annotations": annotations},
        "spec": {"containers": [container], "securityContext": security},
    }


def _test_pod(namespace: str) -> Json:
    limits = {"cpu": "1m", "memory": "16Mi"}
    container = {"name": "never-runs", "image": "registry.invalid/never-pulled", "resources": {"limits": limits}}
    return restricted_pod(namespace, container, {f"{REQUEST_PREFIX}memory": "64Mi", f"{REQUEST_PREFIX}uuids": _NO_CARD})


def _logs(part: str) -> str:
    return f"see the logs of deployment/gpulease-{part} in gpulease's namespace"


async def follow_a_pod(session: Session, *, read_only: bool, patience: float) -> AsyncIterator[Finding]:
    admission = await _admission(session)
    yield admission
    if read_only or admission.status is not Status.OK:
        for part in ("scheduler", "operator"):
            yield Finding(part, Status.SKIPPED, "needs a test pod")
        return
    pod = Pod.from_json(await session.api.create(PODS, _test_pod(session.namespace)))
    try:
        findings = [await _scheduling(session, pod, patience), await _recording(session, pod, patience)]
    finally:
        await remove(session, pod)
    for finding in findings:
        yield finding


async def _admission(session: Session) -> Finding:
    try:
        admitted = await session.api.create(PODS, _test_pod(session.namespace), dry_run=True)
    except ApiError as error:
        if "gpulease.io" in error.message and "webhook" in error.message:
            return Finding("webhook", Status.FAULT, f"new GPU pods are refused: {error}", _logs("webhook"))
        return Finding("webhook", Status.SKIPPED, f"cannot make a test pod: {error}", "try another namespace with -n")
    if MANAGED_LABEL not in admitted["metadata"].get("labels", {}):
        fix = "install the chart again; the MutatingWebhookConfiguration gpulease is missing or changed"
        return Finding("webhook", Status.FAULT, "it does not see new pods, so they start without a grant", fix)
    return Finding("webhook", Status.OK, f"admits GPU pods, and sends them to {admitted['spec']['schedulerName']}")


async def _scheduling(session: Session, pod: Pod, patience: float) -> Finding:
    pods = await load(session.api, PODS, Pod.from_json, pod.namespace, fields=named(pod.name))

    def current() -> Pod:
        return pods.get(pod.name, pod.namespace) or pod

    await until(lambda: bool(current().scheduler_message or current().node), pods, timeout=patience)
    said = scheduler_verdict(current().scheduler_message)
    if any(failure_text(reason) in said for reason in REFUSALS):
        return Finding("scheduler", Status.OK, "kube-scheduler asks the extender, and it answers")
    if _NO_NODE_OFFERED in said:
        message = f"kube-scheduler runs, but had no node to offer to the extender: {said}"
        return Finding("scheduler", Status.WARNING, message, "if GPU nodes are tainted, add the chart's tolerations")
    if current().node:
        fix = "add the extender to that kube-scheduler's configuration"
        return Finding("scheduler", Status.FAULT, "kube-scheduler binds GPU pods without asking the extender", fix)
    message = f"the extender fails: {said}" if said else f"no scheduler looked at a test pod in {span(patience)}"
    return Finding("scheduler", Status.FAULT, message, _logs("scheduler"))


async def _recording(session: Session, pod: Pod, patience: float) -> Finding:
    name = lease_name(pod.name, pod.uid)
    leases = await load(session.api, LEASES, Lease.from_json, pod.namespace, fields=named(name))
    if await until(lambda: any(lease.reason for lease in leases.values()), leases, timeout=patience):
        return Finding("operator", Status.OK, "records the leases of new pods")
    return Finding("operator", Status.FAULT, f"it made no lease for a test pod in {span(patience)}", _logs("operator"))


async def remove(session: Session, pod: Pod) -> None:
    await session.api.delete(PODS, pod.name, pod.namespace, uid=pod.uid, grace=0)
    with contextlib.suppress(ApiError):
        await session.api.delete(LEASES, lease_name(pod.name, pod.uid), pod.namespace)
