"""What is known of one gang, and what can be done for it."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpulease.model.ask import Ask
from gpulease.model.gang import GangRecord, Place
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus
from gpulease.model.pod import Pod
from gpulease.settings import Settings
from gpulease_operator.decision import Action
from gpulease_operator.leases.assessment import GrantFacts
from gpulease_operator.waiting.turn import Turn

_WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
_ONE_BIND = 1.0  # seconds


class GrantGang(Action, frozen=True):
    """Run the grant protocol for all of a gang's places. `status` commits them."""

    ask: Ask
    places: Mapping[str, Sequence[Grant]]  # by node
    status: LeaseStatus


class TellMember(Action, frozen=True):
    """Write a member's place on its pod and lift its gate. With no place, fence it instead."""

    pod: Pod
    place: str
    node: str = ""  # to pin it to, since it will not reach the extender
    note: str = ""  # why it is let go to run alone


class Findings(Struct, frozen=True):
    """What the objects that its members name say of a gang."""

    size: int = 0
    of_job: bool = False
    remaining: int | None = None  # of a Job's completions, once some have succeeded
    replicas: int | None = None  # how many pods their controller wants now
    rollout_replicas: int = 0  # how many its Deployment wants in the end
    partly_admitted: bool = False  # Kueue may have lowered `replicas` to fit a quota
    leader_first: bool = False
    bound_leader_first: bool = False

    unknown_owner: bool = False  # of a kind that another scheduler may know the size of


class GangFacts(Struct, frozen=True):
    """One gang. A pod that a place names and that is not among `pods` is known to be gone."""

    lease: Lease  # a stand-in, if it has none yet
    pods: Sequence[Pod]
    settings: Settings
    now: float

    findings: Findings = Findings()  # read while members are missing
    # These are read while it holds nothing.
    turn: Turn | None = None  # once it is complete
    attempt_id: str = ""

    # These are read while it has its places.
    granted: Mapping[str, GrantFacts] = {}  # by place id
    deadlines: Mapping[str, float] = {}  # of its members' ttls, by UID
    protected: bool = False  # disruption budgets forbid evicting all of its members

    @property
    def record(self) -> GangRecord:
        return self.lease.gang or GangRecord()

    @property
    def binds_one_by_one(self) -> bool:
        """A required spread must hold after every bind, so such members go in the order in which they were seated.

        kube-scheduler refuses one that comes too early, and in Kubernetes 1.30 it leaves that one waiting for minutes.
        """
        return any(pod.in_gang and pod.in_gang.demands.spreads for pod in self.pods)

    def start_deadline(self, members: int) -> float:
        """How many seconds a gang of so many members has to get them all bound."""
        return self.settings.gang_start_deadline + (members * _ONE_BIND if self.binds_one_by_one else 0)


def strays(pods: Sequence[Pod], places: Sequence[Place] = ()) -> list[Pod]:
    """Members without a GPU that are through their gate and have no place. No ledger stops those."""
    seated = {(place.pod_uid, place.id) for place in places}
    loose = (pod for pod in pods if pod.in_gang and not (pod.request or pod.in_gang.gated or pod.leaving))
    return [pod for pod in loose if pod.in_gang and (pod.uid, pod.in_gang.place) not in seated]


def controller_source(pods: Sequence[Pod]) -> list[str]:
    """Names the one controller that makes all of these members, if it makes no other gang."""
    for pod in pods[:1]:
        kind, _, name = pod.workload.partition("/")
        if pod.is_of_deployment:
            kind, name = "ReplicaSet", f"{name}-{pod.labels.get('pod-template-hash')}"
        makes_them_all = (pod.member and pod.member.is_gang_of(pod.controller)) or are_workers_alone(pods)
        if makes_them_all and kind in ("Job", "ReplicaSet", "StatefulSet"):
            return [f"replicas-of-{kind}/{name}"]
    return []


def are_workers_alone(pods: Sequence[Pod]) -> bool:
    """Whether these are a LeaderWorkerSet's workers without their leader.

    A leader is made before its workers. If it is not among them, it runs already or has never asked for a GPU.
    """
    return bool(pods) and not {pod.labels.get(_WORKER_INDEX) for pod in pods} & {None, "0"}
