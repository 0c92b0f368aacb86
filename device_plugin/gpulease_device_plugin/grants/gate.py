"""The start gate: a container starts only if the ledger holds, for its pod's UID, the grant that the pod names."""

import asyncio

from gpulease.kube.errors import ApiError
from gpulease.kube.shared_read import SharedRead
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.names import SLOT_RESOURCE
from gpulease.model.pod import Pod
from gpulease.model.times import Clock
from gpulease.settings import Settings
from gpulease_device_plugin.grants.adoption import holds_grant, needs_grant
from gpulease_device_plugin.grants.serial import LoadingOrder
from gpulease_device_plugin.watch import NodeWatch

# The kubelet gives up after 30 s, and its event would then not say why.
_PATIENCE = 20.0
_READ_TIMEOUT = 8.0
_ADOPTION_TIME = 3.0
_POLL = 0.1
# A full ledger costs the API server more to read than a pod does to bind, so pods that start together share a read.
_LEDGER_READ_GAP = 0.25


class GateClosed(Exception):
    """The text reaches the pod's events."""


class Gate:
    """The kubelet asks it before each start of a GPU container, and a refusal keeps the container from running."""

    def __init__(self, watch: NodeWatch, node: str, settings: Settings, clock: Clock) -> None:
        self._watch, self._node, self._clock = watch, node, clock
        self._order = LoadingOrder(settings, clock())
        self._read_ledger = SharedRead(lambda: watch.ledgers.read(node), _LEDGER_READ_GAP)
        self._approved: set[str] = set()  # pod UIDs

    async def admit(self, namespace: str, name: str, *, in_turn: bool = True) -> Grant:
        """Returns the grant as it is now. Without `in_turn`, for a container that runs already, it waits for nobody."""
        deadline = self._clock() + _PATIENCE
        try:
            async with asyncio.timeout(_READ_TIMEOUT):
                await self._watch.synced()
                pod, ledger = await self._verified(namespace, name)
        except (ApiError, TimeoutError) as error:
            pod, ledger = self._remembered(namespace, name, str(error) or "the API server does not answer")
        self._approved = (self._approved & self._pods.keys()) | {pod.uid}
        while in_turn and (blocker := self._order.ask(pod, self._pods, self._latest(ledger), self._clock())):
            if self._clock() >= deadline:
                raise GateClosed(f"serial-start: waiting for {_named(blocker, namespace)} on the same GPU to be Ready")
            await asyncio.sleep(_POLL)
            if pod.uid not in self._pods:
                raise GateClosed("the pod is gone")
        # The ledger may have been deleted since it was read, and be waiting for its adoptions.
        return next(filter(None, (version.grant(pod.grant_id) for version in (self._latest(ledger), ledger))))

    def _latest(self, read: Ledger) -> Ledger:
        return self._watch.ledgers.get(self._node) or read

    @property
    def _pods(self) -> dict[str, Pod]:
        return self._watch.pods_on.groups.get(self._node, {})

    async def _verified(self, namespace: str, name: str) -> tuple[Pod, Ledger]:
        pod = await self._watch.pods.read(name, namespace)
        if pod is None or pod.node != self._node or pod.finished:
            raise GateClosed("the pod is gone")
        if not pod.grant_id:
            raise GateClosed(
                f"the pod takes a {SLOT_RESOURCE} and has no grant; remove that limit and any nodeName, "
                "and ask with the annotation gpulease.io/memory"
            )
        ledger = await self._read_ledger()
        if needs_grant(pod) and not (ledger and ledger.grant(pod.grant_id)):
            await self._adoption_of(pod)
            ledger = await self._read_ledger()
        if ledger and holds_grant(pod, ledger):
            return pod, ledger
        if ledger and ledger.grant(pod.grant_id):
            raise GateClosed("the grant that the pod names belongs to another holder; create the pod again without it")
        refusals = (refusal.message for refusal in (ledger.refusals if ledger else ()) if refusal.holder.uid == pod.uid)
        cause = next(refusals, "the node's ledger does not hold the grant that it names")
        raise GateClosed(f"the pod has no grant: {cause}")

    async def _adoption_of(self, pod: Pod) -> None:
        for _ in range(round(_ADOPTION_TIME / _POLL)):
            if (ledger := self._watch.ledgers.get(self._node)) and holds_grant(pod, ledger):
                return
            await asyncio.sleep(_POLL)

    def _remembered(self, namespace: str, name: str, problem: str) -> tuple[Pod, Ledger]:
        """Answers from memory while the API server is away, so that only restarts pass.

        A Running pod was approved by an earlier plugin process.
        """
        pod, ledger = self._watch.pods.get(name, namespace), self._watch.ledgers.get(self._node)
        known = pod and not pod.leaving and (pod.uid in self._approved or pod.phase == "Running")
        if known and pod and ledger and holds_grant(pod, ledger):
            return pod, ledger
        raise GateClosed(f"the pod's grant cannot be checked just now: {problem}")


def _named(pod: Pod, reader_namespace: str) -> str:
    """Another namespace's names are not for this pod's owner to read."""
    return f"pod {pod.name}" if pod.namespace == reader_namespace else "a pod of another namespace"
