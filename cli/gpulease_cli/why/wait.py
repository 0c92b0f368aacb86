"""A waiting pod or reservation, in one shape."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.demands import Demands
from gpulease.model.lease import Lease
from gpulease.model.names import Json
from gpulease.model.node import Node
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason
from gpulease.model.scheduler_message import explain_scheduler_message
from gpulease.model.shares import Holder


class Wait(Struct, frozen=True):
    """What `why` needs of a waiting pod or reservation."""

    holder: Holder
    since: float
    ask: Ask | None
    demands: Demands
    reason: str  # as last recorded
    message: str
    scheduler_message: str = ""
    gates: Sequence[str] = ()

    @classmethod
    def of_pod(cls, body: Json, lease: Lease | None) -> "Wait":
        pod = Pod.from_json(body)
        reason, message = explain_scheduler_message(pod.scheduler_message)
        if lease and lease.reason == Reason.WAITING_FOR_PREEMPTION:
            reason, message = Reason.WAITING_FOR_PREEMPTION, lease.status.message
        if pod.request is None:
            reason, message = Reason.INVALID_REQUEST, pod.request_error
        gates = [gate["name"] for gate in body["spec"].get("schedulingGates") or ()]
        return cls(
            pod.holder, pod.created_at, pod.ask, Demands.from_json(body), reason, message, pod.scheduler_message, gates
        )

    @classmethod
    def of_lease(cls, lease: Lease, ask: Ask | None) -> "Wait":
        message = lease.request_error or lease.status.message
        return cls(lease.holder, lease.created_at, ask, lease.demands, lease.reason or Reason.SCHEDULING, message)

    def ruled_out(self, node: Node) -> str:
        """What keeps kube-scheduler from offering this node to the filter, as far as the Node itself tells."""
        for key, value in self.demands.selector.items():
            if node.labels.get(key) != value:
                return f"the nodeSelector wants {key}={value}"
        if self.demands.terms and not any(map(node.meets, self.demands.terms)):
            return "the node affinity does not match"
        for taint in node.taints:
            if not replace(node, taints=(taint,)).admits({}, self.demands.tolerations):
                return f"the taint {taint['key']} is not tolerated"
        return ""
