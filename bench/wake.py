"""gpulease's own share of a wake: from a parked pod's CUDA call until its node has restored it.

The simulated driver copies in no time. The call is an annotation that the simulated node must first see, and the end is
a write to the ledger that we must see, so both ends add a trip through the API server that a real wake does not have.
"""

import time
from statistics import median

import click

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.rig import NAMESPACE, Rig, gpu_nodes, rig_for
from gpulease.kube.api import LEASES, LEDGERS, PODS
from gpulease.model.grant import Grant, ParkState
from gpulease.model.labels import lease_name
from gpulease.model.ledger import Ledger
from gpulease.model.names import REQUEST_PREFIX, Json
from gpulease_sandbox.nodes.description import PREFIX, card_uuid
from gpulease_sandbox.plan import Plan


def _woken(body: Json) -> str | None:
    """Names the latest wake on this node."""
    awake = (
        grant.parking
        for grant in Ledger.from_json(body).grants
        if grant.parking and grant.park_state is ParkState.AWAKE
    )
    return max(((parking.since or 0, parking.id) for parking in awake), default=(0, ""))[1] or None


class Notebooks:
    """Two that each need most of the same card."""

    def __init__(self, rig: Rig) -> None:
        self._rig, self._contender = rig, GpuLease(rig, 60)
        self._contender.install()
        self._node = rig.api.items(LEDGERS)[0]["metadata"]["name"]

    def open(self, name: str) -> None:
        pod = self._contender.pod(name)
        terms = {"park": "true", "yield-when-idle": "1s", "uuids": card_uuid(self._node, 0)}
        pod["metadata"]["annotations"] |= {REQUEST_PREFIX + key: value for key, value in terms.items()}
        pod["metadata"]["annotations"][f"{PREFIX}idle"] = "true"
        self._rig.api.create(PODS, pod)

    def set_idle(self, name: str, idle: bool) -> None:
        self._rig.api.patch(PODS, name, NAMESPACE, {"metadata": {"annotations": {f"{PREFIX}idle": str(idle)}}})

    def once(self, name: str, *, parked: bool) -> Grant:
        """Waits until it is parked, or else until it has yielded."""
        for _ in range(600):
            for grant in Ledger.from_json(self._rig.api.get(LEDGERS, self._node)).grants:
                if grant.holder.name == name and (grant.vacated if parked else grant.idle_since is not None):
                    return grant
            time.sleep(0.1)
        raise click.ClickException(f"{name} was never {'parked' if parked else 'idle'}")


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(1, 5000), default=50)
@click.option("--trials", type=click.IntRange(1), default=20)
def main(nodes: int, trials: int) -> None:
    """Wake a 60Gi pod under a quota: when its card is held by an idle pod that parks, and when it is free."""
    with rig_for(Plan(gpu_nodes(nodes))) as rig, timing.Sightings(rig, LEDGERS, _woken) as woken:
        notebooks, names = Notebooks(rig), ["first", "second"]

        def wake(name: str) -> float:
            parking = notebooks.once(name, parked=True).parking
            time.sleep(1)  # so that the work that parking has left is not counted
            start = time.perf_counter()
            notebooks.set_idle(name, False)
            seconds = woken.last_of([parking.id if parking else ""]) - start
            notebooks.set_idle(name, True)
            return seconds

        for name in names:
            notebooks.open(name)
            notebooks.once(name, parked=False)
        times: dict[str, list[float]] = {"another pod must be parked": [], "the room is free": []}
        for _ in range(trials):
            times["another pod must be parked"].append(wake(names[0]))
            notebooks.once(names[0], parked=False)
            names.reverse()
        rig.api.delete(PODS, names[1], NAMESPACE)
        lease = lease_name(names[0], rig.api.get(PODS, names[0], NAMESPACE)["metadata"]["uid"])
        for number in range(trials):
            rig.api.patch(LEASES, lease, NAMESPACE, {"spec": {"parking": {"action": "Park", "id": str(number)}}})
            time.sleep(1)
            times["the room is free"].append(wake(names[0]))
        click.echo(f"\n{rig.describe()}")
        for case, seconds in times.items():
            click.echo(f"when {case}: median {median(seconds):.2f} s, at worst {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
