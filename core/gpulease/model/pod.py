"""The part of a Pod that gpulease needs. A cache may hold 100,000 of these."""

from collections.abc import Mapping
from functools import lru_cache
from sys import intern

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model import cpu, names
from gpulease.model.ask import Ask
from gpulease.model.backoff import Backoff, backoff_of
from gpulease.model.demands import Demands
from gpulease.model.gang import Member
from gpulease.model.grant import place_name
from gpulease.model.labels import digest
from gpulease.model.names import Json
from gpulease.model.node import outage_tolerations
from gpulease.model.parsing import is_request_key, request_from_annotations
from gpulease.model.renewal import Renewal
from gpulease.model.request import InvalidRequest, Part, Request
from gpulease.model.shares import POD, Holder
from gpulease.model.times import optional_time

MANAGED_PODS = f"{names.MANAGED_LABEL}=true"
_LONGEST_WORKLOAD = 320  # the API server puts no limit on what an owner is called
_MARKS_THAT_CHANGE_A_REQUEST = (names.GRANT_DEFAULTS, names.GRANT_GANG)


class Pod(Struct, frozen=True):
    """One version of a pod: what it asks for, which grant it names, and how far it has got."""

    holder: Holder
    version: int
    labels: Mapping[str, str]
    request: Request | None
    request_error: str
    priority: int
    may_preempt: bool
    cpu_milli: int
    created_at: float
    node: str
    grant_id: str  # what the annotation says; committed only once `node` is set
    phase: str
    stop_by: float | None  # set once it is being deleted
    grace: int  # seconds that it gets to stop, or that its deletion has given it
    revoked_at: float | None  # since when a disruption budget has kept it from being evicted
    controller: str  # the UID, kept only for a pod that may yield, park or move, or is in a gang
    after_yield: bool
    ready: bool
    started_at: float | None
    stopped_at: float | None
    refused: bool  # kube-scheduler has tried it, and could not bind it
    scheduler_message: str  # for display only
    demands: Demands | None  # kept only until it is bound, unless it is movable
    capped: bool  # a container takes a capped slot; its grant says what the library then does
    amendment_id: str  # the last resize that was committed to it
    resized_mib: tuple[int, ...]  # its size on each card since then
    ends_by: float | None  # by its activeDeadlineSeconds
    admitted: bool  # its kubelet has taken it on
    rival_resources: tuple[str, ...]  # other device plugins' GPUs in its limits
    member: Member | None = None  # of a gang
    workload: str = ""  # such as Deployment/chat
    backoff: Backoff = Backoff.NONE
    wants_library: str = ""
    sandboxed: bool = False
    yields: int = 0  # how many of its controller's pods have yielded in a row before it
    renewal: Renewal | None = None
    interrupted_at: float | None = None  # since when it has our condition, which says that its end is not its fault
    outage_tolerations: tuple[Json, ...] = ()
    deletion_cost: str | None = None
    certain_mib: tuple[int, ...] = ()  # on each card, as last committed to an elastic pod
    max_mib: tuple[int, ...] = ()
    counted_by_kueue: bool = False

    @classmethod
    def from_json(cls, body: Json) -> "Pod":
        metadata, spec, status = body["metadata"], body["spec"], body.get("status") or {}
        annotations = metadata.get("annotations") or {}
        written = tuple(item for item in annotations.items() if is_request_key(item[0]))
        marks = tuple((key, annotations[key]) for key in _MARKS_THAT_CHANGE_A_REQUEST if key in annotations)
        request, request_error = _parse_request(written, marks)
        conditions = {condition["type"]: condition for condition in status.get("conditions") or ()}
        containers = (*(spec.get("containers") or ()), *(spec.get("initContainers") or ()))
        scheduled, node = conditions.get("PodScheduled", {}), intern(spec.get("nodeName") or "")
        holder = Holder(POD, intern(metadata["namespace"]), metadata["name"], metadata["uid"])
        member = Member.from_json(body, holder, request) if names.GRANT_GANG in annotations else None
        capped = any(names.CAPPED_SLOT_RESOURCE in _limits(container) for container in containers)
        return cls(
            holder=holder,
            member=member,
            workload=_workload(metadata) if "ownerReferences" in metadata else "",
            version=int(metadata.get("resourceVersion") or 0),
            labels=metadata.get("labels") or {},
            request=request,
            request_error=request_error,
            priority=int(spec.get("priority") or 0),
            may_preempt=spec.get("preemptionPolicy") != "Never",
            cpu_milli=cpu.requested_milli(spec),
            created_at=optional_time(metadata.get("creationTimestamp")) or 0.0,
            node=node,
            grant_id=annotations.get(names.GRANT_ID, ""),
            phase=intern(status.get("phase") or "Pending"),
            stop_by=optional_time(metadata.get("deletionTimestamp")),
            grace=int(metadata.get("deletionGracePeriodSeconds", spec.get("terminationGracePeriodSeconds", 30))),
            revoked_at=optional_time(annotations.get(names.GRANT_REVOKED_AT)) if written else None,
            controller=_controller(metadata)
            if member or (request and (request.yield_when_idle or request.park or request.movable))
            else "",
            after_yield=names.GRANT_AFTER_YIELD in annotations,
            yields=int(annotations.get(names.GRANT_YIELDS, names.GRANT_AFTER_YIELD in annotations)) if written else 0,
            renewal=Renewal.from_annotation(renewal)
            if written and (renewal := annotations.get(names.GRANT_RENEWAL))
            else None,
            interrupted_at=_true_since(conditions.get(names.INTERRUPTED_CONDITION, {})),
            outage_tolerations=outage_tolerations(spec.get("tolerations") or ()),
            ready=conditions.get("Ready", {}).get("status") == "True",
            backoff=backoff_of(spec, status),
            started_at=_latest(status, "running", "startedAt"),
            stopped_at=_latest(status, "terminated", "finishedAt"),
            refused=scheduled.get("status") == "False" and scheduled.get("reason") != "SchedulingGated",
            scheduler_message=intern(scheduled.get("message", "")),
            demands=None
            if node and not (request and request.movable)
            else member.demands
            if member
            else Demands.from_json(body),
            admitted="startTime" in status,
            ends_by=_active_deadline(spec, status) if "activeDeadlineSeconds" in spec else None,
            capped=capped,
            # Release 5ffce4e admitted pods without this annotation, and gave the slot only to those that it capped.
            wants_library=intern(annotations.get(names.GRANT_WANTS_LIBRARY, names.FOR_CAP if capped else "")),
            sandboxed=names.GRANT_SANDBOXED in annotations,
            amendment_id=(amendment_id := annotations.get(names.GRANT_AMENDMENT, "") if written else ""),
            resized_mib=_sizes(annotations, names.GRANT_MEMORY_MIB) if amendment_id else (),
            certain_mib=_sizes(annotations, names.GRANT_CERTAIN_MIB) if written else (),
            max_mib=_sizes(annotations, names.GRANT_MAX_MIB) if written else (),
            counted_by_kueue=is_counted_by_kueue(body),
            deletion_cost=annotations.get(names.DELETION_COST),
            rival_resources=tuple(name for container in containers for name in _rival_resources(container)),
        )

    @property
    def namespace(self) -> str:
        return self.holder.namespace

    @property
    def name(self) -> str:
        return self.holder.name

    @property
    def uid(self) -> str:
        return self.holder.uid

    @property
    def managed(self) -> bool:
        return self.labels.get(names.MANAGED_LABEL) == "true"

    @property
    def serving(self) -> bool:
        return self.labels.get(names.SERVING_LABEL) == "true"

    @property
    def interrupted(self) -> bool:
        return self.interrupted_at is not None

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def deleting(self) -> bool:
        return self.stop_by is not None

    @property
    def leaving(self) -> bool:
        return self.deleting or self.finished

    @property
    def waiting(self) -> bool:
        return not self.node and not self.leaving

    @property
    def is_bare(self) -> bool:
        """No controller would make it again."""
        return not self.workload

    @property
    def is_of_job(self) -> bool:
        return self.workload.startswith("Job/")

    @property
    def is_of_deployment(self) -> bool:
        return self.workload.startswith("Deployment/")

    @property
    def in_gang(self) -> Member | None:
        """None once it has been let go."""
        return None if self.member is None or self.member.alone else self.member

    @property
    def split(self) -> tuple[Part, ...]:
        return self.request.split if self.request else ()

    @property
    def outer_lease(self) -> str | None:
        """The name of the reservation or the gang whose room it takes."""
        return self.in_gang.gang if self.in_gang else self.request.lease if self.request else None

    @property
    def ask(self) -> Ask | None:
        if self.request is None:
            return None
        member = self.in_gang
        request = replace(self.request, lease=place_name(member.gang, member.place)) if member else self.request
        return Ask(
            self.holder,
            (Member(self.holder, request, self.demands or Demands(), self.labels),),
            self.priority,
            self.created_at,
            self.may_preempt,
            cpu_milli=self.cpu_milli,
            after_yield=self.after_yield,
            wants_library=self.wants_library,
            sandboxed=self.sandboxed,
            lineage=digest(f"{self.controller}/{request!r}", 16) if request.movable and self.controller else "",
            counted_by_kueue=self.counted_by_kueue,
            controller=self.controller if request.park else "",
        )

    def committed(self, grant_id: str) -> bool:
        return bool(self.node) and self.grant_id == grant_id


def same_pod(pod: Pod | None, holder: Holder) -> Pod | None:
    """A pod of the same name and another UID is another pod."""
    return pod if pod is not None and pod.uid == holder.uid else None


@lru_cache(maxsize=4096)
def _parse_request(
    written: tuple[tuple[str, str], ...], marks: tuple[tuple[str, str], ...]
) -> tuple[Request | None, str]:
    if not written:
        return None, f"the pod has no {names.REQUEST_PREFIX}memory, gpus or lease annotation"
    try:
        return request_from_annotations(dict(written + marks)), ""
    except InvalidRequest as error:
        return None, str(error)


def is_counted_by_kueue(body: Json) -> bool:
    """Kueue marks the pods that it admits, and of their GPU memory it sees only what is spelt as a limit."""
    metadata, containers = body["metadata"], body["spec"].get("containers") or ()
    return any(names.MEMORY_RESOURCE in _limits(container) for container in containers) and any(
        key.startswith(names.KUEUE_PREFIX) for part in ("labels", "annotations") for key in metadata.get(part) or ()
    )


def _true_since(condition: Json) -> float | None:
    if condition.get("status") != "True":
        return None
    return optional_time(condition.get("lastTransitionTime")) or 0.0


def _sizes(annotations: Mapping[str, str], key: str) -> tuple[int, ...]:
    return tuple(map(int, annotations[key].split(","))) if key in annotations else ()


def _latest(status: Json, state: str, field: str) -> float | None:
    states = (container.get("state", {}).get(state) for container in status.get("containerStatuses") or ())
    return optional_time(max((found.get(field) or "" for found in states if found), default=""))


def _active_deadline(spec: Json, status: Json) -> float | None:
    started_at = optional_time(status.get("startTime"))
    return started_at and started_at + int(spec["activeDeadlineSeconds"])


def _controller(metadata: Json) -> str:
    return next((owner["uid"] for owner in metadata.get("ownerReferences") or () if owner.get("controller")), "")


def _workload(metadata: Json) -> str:
    for owner in (owner for owner in metadata["ownerReferences"] or () if owner.get("controller")):
        version = (metadata.get("labels") or {}).get("pod-template-hash")
        if owner.get("kind") == "ReplicaSet" and version:
            return intern(f"Deployment/{owner.get('name', '').removesuffix(f'-{version}')}")
        return intern(f"{owner.get('kind')}/{owner.get('name')}"[:_LONGEST_WORKLOAD])
    return ""


def _limits(container: Json) -> Json:
    return (container.get("resources") or {}).get("limits") or {}


def _rival_resources(container: Json) -> list[str]:
    return [
        name
        for name, amount in _limits(container).items()
        if name.startswith(names.RIVAL_RESOURCES) and str(amount) != "0"
    ]


def has_soft_preferences(spec: Json) -> bool:
    """Whether kube-scheduler has something of the pod's own to weigh against packing."""
    affinities = (spec.get("affinity") or {}).values()
    if any(affinity and affinity.get("preferredDuringSchedulingIgnoredDuringExecution") for affinity in affinities):
        return True
    constraints = spec.get("topologySpreadConstraints") or ()
    return any(constraint.get("whenUnsatisfiable") == "ScheduleAnyway" for constraint in constraints)
