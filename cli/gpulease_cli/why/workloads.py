"""What a pod's controller has to do with its wait: pods that are refused, and a rollout that waits for itself."""

import math
import re
from typing import NamedTuple

from gpulease.kube.api import EVENTS, PODS, Resource
from gpulease.model.labels import selects
from gpulease.model.lease_fields import Phase
from gpulease.model.names import REQUEST_PREFIX, Json
from gpulease.model.reasons import Reason
from gpulease.model.shares import Holder
from gpulease_cli.lookup import checked_name
from gpulease_cli.reading import find, if_allowed
from gpulease_cli.session import Session
from gpulease_cli.why.explanation import Explanation
from gpulease_cli.why.shortage import DO_NOTHING


class Kind(NamedTuple):
    """A built-in controller."""

    name: str
    resource: Resource
    short: str = ""


KINDS = (
    Kind("Deployment", Resource("apps", "v1", "deployments", True), "deploy"),
    Kind("ReplicaSet", Resource("apps", "v1", "replicasets", True), "rs"),
    Kind("StatefulSet", Resource("apps", "v1", "statefulsets", True), "sts"),
    Kind("DaemonSet", Resource("apps", "v1", "daemonsets", True), "ds"),
    Kind("Job", Resource("batch", "v1", "jobs", True)),
    Kind("CronJob", Resource("batch", "v1", "cronjobs", True), "cj"),
    Kind("ReplicationController", Resource("", "v1", "replicationcontrollers", True), "rc"),
)
_BY_NAME = {kind.name: kind for kind in KINDS}
_FREED_BY_ITS_OWN = (
    Reason.WAITING_FOR_MEMORY,
    Reason.WAITING_FOR_COMPUTE,
    Reason.WAITING_FOR_QUOTA,
    Reason.WAITING_FOR_TEAM_LIMIT,
)
_GPU_WORDS = re.compile(r"gpulease\.io|gpu-(memory|fraction)|ResourceClaim|(nvidia\.com|volcano\.sh|aliyun\.com)/v?gpu")


def speaks_of_gpus(*parts: object) -> bool:
    return any(_GPU_WORDS.search(str(part)) for part in parts)


def kind_named(typed: str) -> Kind | None:
    """Finds a kind as kubectl spells it: `deploy`, `deployments` or `deployment.apps`."""
    word = typed.lower().partition(".")[0]
    return next(
        (kind for kind in KINDS if word and word in (kind.name.lower(), kind.resource.plural, kind.short)), None
    )


async def pods_of(session: Session, kind: Kind, name: str) -> tuple[list[Json], set[str]] | None:
    """A workload's pods, and the UIDs of the controllers that make them. None if there is no such workload."""
    api, namespace = session.api, session.namespace
    if (body := await find(api, kind.resource, checked_name(name), namespace)) is None:
        return None
    owners = {body["metadata"]["uid"]}
    if below := {"Deployment": "ReplicaSet", "CronJob": "Job"}.get(kind.name):
        made = (await api.list(_BY_NAME[below].resource, namespace)).items
        owners |= {body["metadata"]["uid"] for body in made if _controller(body).get("uid") in owners}
    return [pod for pod in (await api.list(PODS, namespace)).items if _controller(pod).get("uid") in owners], owners


async def refusals(session: Session, namespace: str | None, only: set[str] | None = None) -> list[Explanation]:
    """Explains the controllers that want GPUs and still lack pods. Such a pod never exists, so only an Event tells."""
    listing = await if_allowed(session.api.list(EVENTS, namespace, fields="reason=FailedCreate"))
    events = sorted(listing.items if listing else (), key=lambda event: event.get("lastTimestamp") or "")
    found = []
    for uid, event in {event["involvedObject"].get("uid"): event for event in events}.items():
        about, message = event["involvedObject"], event.get("message", "")
        if (kind := _BY_NAME.get(about.get("kind"))) is None or (only is not None and uid not in only):
            continue
        body = await if_allowed(find(session.api, kind.resource, about["name"], about["namespace"]))
        if (
            body
            and body["metadata"]["uid"] == uid
            and _lacks_pods(body)
            and (only or speaks_of_gpus(body["spec"], message))
        ):
            owner = _controller(body) if _controller(body).get("kind") == "Deployment" else about
            holder = Holder(owner["kind"], about["namespace"], owner["name"], owner["uid"])
            said = re.sub(
                r'^Error creating: (admission webhook "[a-z.]*gpulease\.io" denied the request: )?', "", message
            )
            fix = "Correct its pod template, or what else that names. Its controller tries again by itself."
            found.append(Explanation(holder, Phase.PENDING, "PodsRefused", "is refused its pods", [said], [fix]))
    return found


async def add_rollout(session: Session, answer: Explanation, pod: Json | None) -> None:
    """A rolling update stops an old pod only once a new one is Ready, and the new one may need the old one's room."""
    owner, metadata = _controller(pod or {}), (pod or {}).get("metadata", {})
    version = metadata.get("labels", {}).get("pod-template-hash")
    if answer.reason not in _FREED_BY_ITS_OWN or owner.get("kind") != "ReplicaSet" or not version:
        return
    name, namespace = owner["name"].removesuffix(f"-{version}"), metadata["namespace"]
    deployment = await if_allowed(find(session.api, _BY_NAME["Deployment"].resource, name, namespace))
    if not deployment or not (rolling := deployment["spec"]["strategy"].get("rollingUpdate")):
        return
    spec, pods = deployment["spec"], await if_allowed(session.api.list(PODS, namespace, fields="spec.nodeName!="))
    own = [
        pod["metadata"]
        for pod in (pods.items if pods else ())
        if selects(spec["selector"], pod["metadata"].get("labels", {}))
    ]
    old = [pod for pod in own if pod["labels"].get("pod-template-hash") != version]
    holding = [pod["name"] for pod in old if any(key.startswith(REQUEST_PREFIX) for key in pod.get("annotations", ()))]
    written = str(rolling.get("maxUnavailable", 0))
    may_lack = math.floor(spec["replicas"] * int(written[:-1]) / 100) if written.endswith("%") else int(written)
    stuck = deployment["status"].get("availableReplicas", 0) <= spec["replicas"] - may_lack
    if (
        holding
        and stuck
        and len(own) <= spec["replicas"] - may_lack
        and not any("deletionTimestamp" in pod for pod in old)
    ):
        answer.details.append(
            f"The rolling update of {name} is in a deadlock: it stops {min(holding)} only once this pod is Ready, "
            "and that old pod holds GPU room."
        )
        fix = (
            f"Have {name} stop an old pod first: set maxSurge: 0 and maxUnavailable: 1 in spec.strategy.rollingUpdate."
        )
        answer.fixes = [fix, *(fix for fix in answer.fixes if fix != DO_NOTHING)]


def _controller(body: Json) -> Json:
    return next((owner for owner in body.get("metadata", {}).get("ownerReferences", ()) if owner.get("controller")), {})


def _lacks_pods(body: Json) -> bool:
    spec, status = body["spec"], body.get("status", {})
    if body["kind"] == "Job":
        over = any(
            condition["type"] in ("Complete", "Failed") for condition in status.get("conditions", ())
        ) or spec.get("suspend")
        left = spec.get("completions", math.inf) - status.get("succeeded", 0)
        return not over and status.get("active", 0) < min(spec["parallelism"], left)
    wanted = spec.get("replicas", status.get("desiredNumberScheduled", 0))
    return bool(status.get("replicas", status.get("currentNumberScheduled", 0)) < wanted)
