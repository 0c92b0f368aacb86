"""Waits that another tool causes, or the lack of one."""

import time

from gpulease.kube.neighbours import RESOURCE_SLICES, VOLCANO_JOBS, device_classes, devices_claimed
from gpulease.model.lease_fields import Phase
from gpulease.model.names import GANG_SIZE, NVIDIA_DRIVER, NVIDIA_MIG_CLASS, REQUEST_PREFIX, TRANSLATE_LABEL, Json
from gpulease.model.reasons import Reason
from gpulease.model.shares import Holder
from gpulease.model.times import parse_time
from gpulease_cli.reading import if_allowed
from gpulease_cli.session import Session
from gpulease_cli.why.explanation import Explanation
from gpulease_cli.why.workloads import speaks_of_gpus
from gpulease_cli.words import span

# Volcano's scheduler looks at new Jobs every second.
_VOLCANO_PATIENCE = 30.0
VOLCANO_NAMES = ("vcjob", "vcjobs", "vj", "job.batch.volcano.sh", "jobs.batch.volcano.sh")


async def add_claims(session: Session, answer: Explanation, pod: Json | None) -> None:
    """A pod that claims a GPU through DRA waits for ever where no DRA driver offers one."""
    if pod is None or pod["spec"].get("nodeName"):
        return
    namespace, classes = pod["metadata"]["namespace"], set[str]()
    for claim in pod["spec"].get("resourceClaims") or ():
        classes |= device_classes(await devices_claimed(session.api, namespace, claim) or {})
    if not (classes := classes & {NVIDIA_DRIVER, NVIDIA_MIG_CLASS}):
        return
    slices = await if_allowed(RESOURCE_SLICES.list(session.api))
    if any(body["spec"]["driver"] == NVIDIA_DRIVER for body in slices or ()):
        answer.details.insert(0, f"Its claim of {min(classes)} is for the cluster's DRA driver to serve, not gpulease.")
        answer.fixes = ["See what its ResourceClaim waits for: kubectl describe resourceclaims"]
        return
    offered = (
        "which no DRA driver in the cluster offers" if slices is not None else "which gpulease's nodes do not offer"
    )
    answer.details.insert(0, f"It claims a device of the class {min(classes)}, {offered}.")
    answer.fixes = [
        f"Have its claim translated: kubectl label namespace {namespace} {TRANSLATE_LABEL}=true, and create it again.",
        f"Or remove the claim, and annotate the pod with {REQUEST_PREFIX}gpus or {REQUEST_PREFIX}memory.",
    ]


async def stalled_volcano_jobs(session: Session, namespace: str | None) -> list[Explanation]:
    """Volcano's controller makes a Job's pods only once Volcano's own scheduler has let the Job in."""
    found = []
    for job in await if_allowed(VOLCANO_JOBS.list(session.api, namespace)) or ():
        metadata, status = job["metadata"], job.get("status") or {}
        is_pending = (status.get("state") or {}).get("phase", "Pending") == "Pending"
        has_pods = any(status.get(phase) for phase in ("pending", "running", "succeeded", "failed"))
        age = time.time() - parse_time(metadata["creationTimestamp"])
        if is_pending and not has_pods and speaks_of_gpus(job["spec"]):
            holder = Holder(job["kind"], metadata["namespace"], metadata["name"], metadata["uid"])
            cause = "It gets pods only once Volcano's own scheduler has admitted its PodGroup, which has not happened."
            fixes = [
                "Keep Volcano's scheduler running, without its plugins that count GPUs, since it sees none here.",
                f"Or write it as a Job or a JobSet, with {GANG_SIZE} on its pods.",
            ]
            reason = "NotAdmitted" if age > _VOLCANO_PATIENCE else Reason.SCHEDULING
            found.append(Explanation(holder, Phase.PENDING, reason, f"has had no pods for {span(age)}", [cause], fixes))
    return found
