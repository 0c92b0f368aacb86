"""`doctor --run`: a real pod on a real card, which says whether it saw that card and its cap."""

import json
from collections.abc import AsyncIterator

from msgspec import Struct

from gpulease.kube.api import PODS
from gpulease.model.names import GRANT_DEVICES, REQUEST_PREFIX, Json
from gpulease.model.pod import Pod
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease_cli.doctor.finding import Finding, Status
from gpulease_cli.doctor.install import plugin_pod_spec
from gpulease_cli.doctor.probe import remove, restricted_pod
from gpulease_cli.reading import load, named, until
from gpulease_cli.session import Session
from gpulease_cli.words import span

GRANT_MIB = 256
_PATIENCE = 300  # for the image to be pulled, and for room
_DELIVERY_FIX = "choose the chart's `delivery` and `runtimeClassName` for your platform; see docs/install.md"


class Trial(Struct, frozen=True):
    """Where to run it, and from which image. Empty leaves each open."""

    node: str
    image: str


async def check(session: Session, trial: Trial) -> AsyncIterator[Finding]:
    plugin = {"containers": [{"image": trial.image}]} if trial.image else await plugin_pod_spec(session)
    if plugin is None:
        yield Finding("run", Status.FAULT, "no device plugin says which image to run", "name gpulease's with --image")
        return
    pod = Pod.from_json(await session.api.create(PODS, _trial_pod(session.namespace, trial.node, plugin)))
    try:
        pods = await load(session.api, PODS, Pod.from_json, pod.namespace, fields=named(pod.name))
        await until(lambda: all(pod.finished for pod in pods.values()), pods, timeout=_PATIENCE)
        body = await session.api.get(PODS, pod.name, pod.namespace)
    finally:
        await remove(session, pod)
    for finding in findings(body):
        yield finding


def findings(body: Json) -> list[Finding]:
    pod, statuses = Pod.from_json(body), body["status"].get("containerStatuses") or [{}]
    state: Json = next(iter((statuses[0].get("state") or {}).values()), {})
    said = state.get("message") or state.get("reason") or body["status"].get("message") or pod.phase
    if not pod.node:
        reason = explain_scheduler_message(pod.scheduler_message)[1]
        return [Finding("run", Status.FAULT, f"a test pod got no node in {span(_PATIENCE)}: {reason}")]
    try:
        seen = json.loads(said)
    except ValueError:
        return [Finding("run", Status.FAULT, f"a test pod did not run on {pod.node}: {said}", _DELIVERY_FIX)]
    uuid, cards, who = body["metadata"]["annotations"][GRANT_DEVICES], seen.get("cards", {}), f"a pod on {pod.node}"
    if uuid not in cards:
        return [
            Finding(
                "run",
                Status.FAULT,
                f"{who} did not see its card: {seen.get('error', 'it is not listed')}",
                _DELIVERY_FIX,
            )
        ]
    card = Finding("run", Status.OK, f"{who} saw its card")
    if len(cards) > 1:
        card = Finding("run", Status.WARNING, f"{who} saw its card, and {len(cards) - 1} more", _DELIVERY_FIX)
    if not seen["library"]:
        fix = "devicePlugin.stateDir must allow exec, and SELinux must let containers read it"
        return [card, Finding("run", Status.FAULT, f"{who} did not load the cap's library", fix)]
    if cards[uuid] > GRANT_MIB:
        message = f"{who} saw {cards[uuid]}Mi under a cap of {GRANT_MIB}Mi"
        return [card, Finding("run", Status.FAULT, message, "the cap does not understand this driver; see docs/cap.md")]
    return [card, Finding("run", Status.OK, f"{who} saw its cap of {GRANT_MIB}Mi as the card's size")]


def _trial_pod(namespace: str, node: str, plugin: Json) -> Json:
    container = {
        "name": "trial",
        "image": plugin["containers"][0]["image"],
        "command": ["python3", "-m", "gpulease_device_plugin.selftest", "/dev/termination-log"],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "resources": {"limits": {"cpu": "500m", "memory": "128Mi"}},
        # As in CUDA's own images.
        "env": [
            {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "utility"},
            {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"},
        ],
    }
    pod = restricted_pod(
        namespace, container, {f"{REQUEST_PREFIX}memory": f"{GRANT_MIB}Mi", f"{REQUEST_PREFIX}cap": "true"}
    )
    pod["spec"] |= {"restartPolicy": "Never", "imagePullSecrets": plugin.get("imagePullSecrets", [])}
    if node:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        pod["spec"]["affinity"] = {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        }
    return pod
