"""Joins the kubelet's slots to the gate and the store, and clears up after pods that have gone."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from gpulease.model.names import Json
from gpulease.wakeup import Wakeup
from gpulease_device_plugin.delivery.host import CannotDeliver
from gpulease_device_plugin.delivery.store import Store
from gpulease_device_plugin.grants.adoption import needs_grant
from gpulease_device_plugin.grants.gate import Gate, GateClosed
from gpulease_device_plugin.kubelet.service import is_capped
from gpulease_device_plugin.kubelet.slot_owners import OwnerUnknown, SlotOwners
from gpulease_device_plugin.watch import NodeWatch

log = logging.getLogger(__name__)

_TEND_INTERVAL = 10.0
_REST = 1.0


class Courier:
    """What `Allocate` and `PreStartContainer` do."""

    def __init__(
        self,
        store: Store,
        owners: SlotOwners,
        gate: Gate,
        watch: NodeWatch,
        node: str,
        device_nodes: Callable[[str], Sequence[str]],
    ) -> None:
        self._store, self._owners, self._gate, self._watch, self._node = store, owners, gate, watch, node
        self._device_nodes = device_nodes
        self._allocations = 0
        self._were_unowned: set[str] = set()

    def allocate(self, slots: Sequence[str]) -> Json:
        """The webhook gives a container one slot."""
        self._allocations += 1
        self._were_unowned.discard(slots[0])
        return self._store.allocate(slots[0], capped=is_capped(slots[0]))

    async def admit(self, slots: Sequence[str], *, in_turn: bool = True) -> None:
        """Raises OwnerUnknown or GateClosed."""
        namespace, name = await self._owners.find(slots)
        container = self._owners.containers.get(slots[0])
        grant = await self._gate.admit(namespace, name, in_turn=in_turn)
        if (pod := self._watch.pods.get(name, namespace)) is None:
            raise GateClosed("the pod is gone")
        part = next((part for part in pod.split if part.container == container), None)
        # Nothing is awaited from here on, so the limit is never older than one that the agent has set.
        try:
            self._store.furnish(slots[0], grant, self._device_nodes, capped=is_capped(slots[0]), part=part)
        except (CannotDeliver, OSError) as error:
            raise GateClosed(str(error)) from error

    async def run(self) -> None:
        changed = Wakeup()
        self._watch.ledgers.listen(changed.set)
        await self._watch.synced()
        while True:
            try:
                await self.tend()
            except (OwnerUnknown, OSError) as error:
                log.warning("cannot clear up after pods yet: %s", error)
            await asyncio.sleep(_REST)
            await changed.wait(_TEND_INTERVAL)

    async def tend(self) -> None:
        unowned = await self._tend_unfurnished() if self._store.unfurnished() else set()
        ledger, pods = self._watch.ledgers.get(self._node), self._watch.pods_on[self._node]
        # A ledger without cards is being rebuilt, and a pod that is set aside may hold anything.
        if ledger and ledger.cards and self._watch.current and not self._watch.pods.set_aside.by_key:
            live = {*(grant.id for grant in ledger.grants), *(pod.grant_id for pod in pods if not pod.finished)}
            self._store.sweep(live, unowned)

    async def _tend_unfurnished(self) -> set[str]:
        """Serves containers that a restarting kubelet has started past the gate. Returns the slots that nobody has."""
        allocations, owners = self._allocations, await self._owners.listing()
        pods = {(pod.namespace, pod.name): pod for pod in self._watch.pods_on[self._node] if needs_grant(pod)}
        # A kubelet that has just started lists no pod, and one lists a slot only after `Allocate` has returned.
        caught_up = pods.keys() <= {pod for holders in owners.values() for pod in holders}
        unowned = {slot for slot in self._store.unfurnished() if not owners.get(slot, set()) & pods.keys()}
        certain = unowned & self._were_unowned if caught_up else set()
        self._were_unowned = unowned
        for slot in self._store.unfurnished():
            if any(pods[uid].started_at for uid in owners.get(slot, set()) & pods.keys()):
                try:
                    await self.admit([slot], in_turn=False)
                except GateClosed as closed:
                    log.info("%s stays without its files: %s", slot, closed)
        return certain if allocations == self._allocations else set()
