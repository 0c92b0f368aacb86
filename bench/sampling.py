"""Why kube-scheduler must offer every node: how long a pod waits for the only one with room when it samples.

The cure on trial is `status.nominatedNodeName`, which kube-scheduler tries first. This program plays an extender that
uses it: after each refusal it names another node that has the GPU room, and wakes the pod.
"""

import random
import time
from collections.abc import Iterable
from contextlib import suppress
from statistics import median

import click

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.rig import NAMESPACE, Rig, rig_for
from gpulease.kube.api import NODES, PODS
from gpulease.kube.errors import Conflict
from gpulease.model.names import GRANT_WAKE, REQUEST_PREFIX
from gpulease_sandbox.plan import NodeGroup, Plan

_PATIENCE = 5.0


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(500, 5000), default=1000)
@click.option("--trials", type=click.IntRange(1), default=20)
def main(nodes: int, trials: int) -> None:
    rng = random.Random(1)
    only, idle = NodeGroup("only", 1, 8, "A100", 81920), NodeGroup("idle", nodes // 5, 8, "H100", 81920)
    small = NodeGroup("small", nodes - 1 - idle.count, 1, "T4", 16384)
    with rig_for(Plan([small, only, idle])) as rig, timing.bindings(rig) as bound:
        cases = {
            "every node is offered": (False, []),
            "sampling": (True, []),
            "sampling, and the node is nominated": (True, only.node_names),
            f"the same, among {idle.count} that have GPU room alone": (True, only.node_names + idle.node_names),
        }
        click.echo(f"\n{rig.describe()}\n{trials} pods each, one at a time, on {nodes} nodes")
        for case, (sampling, with_room) in cases.items():
            # The extender sees their cards free. Only kube-scheduler knows that the pod cannot have them.
            for name in with_room[1:]:
                rig.api.patch(NODES, name, None, {"status": {"allocatable": {"pods": "0"}}}, "status")
            rig.sample_nodes(sampling)
            bound.last_of(timing.create_all(rig, [GpuLease(rig, 1).pod(timing.fresh_name())]))  # it has started
            waits = [_wait(rig, bound, rng.sample(with_room, len(with_room))) for _ in range(trials)]
            late = sum(wait >= _PATIENCE for wait in waits)
            figures = f"median {median(waits):.2f} s, at worst {max(waits):.2f} s"
            click.echo(f"{case}: {figures}; {late} were given up after {_PATIENCE:.0f} s")


def _wait(rig: Rig, bound: timing.Sightings, with_room: Iterable[str]) -> float:
    name, untried = timing.fresh_name(), iter(with_room)
    pod = GpuLease(rig, 40).pod(name)
    pod["metadata"]["annotations"][REQUEST_PREFIX + "models"] = "A100"
    start, node = time.perf_counter(), next(untried, None)
    rig.api.create(PODS, pod)
    while name not in bound.times and time.perf_counter() < start + _PATIENCE:
        pod = rig.api.get(PODS, name, NAMESPACE)
        refused = any(condition["status"] == "False" for condition in pod["status"].get("conditions", ()))
        # kube-scheduler clears the field with each refusal.
        if node and refused and not pod["spec"].get("nodeName") and not pod["status"].get("nominatedNodeName"):
            metadata = {"resourceVersion": pod["metadata"]["resourceVersion"], "annotations": {GRANT_WAKE: node}}
            with suppress(Conflict):
                rig.api.patch(
                    PODS, name, NAMESPACE, {"metadata": metadata, "status": {"nominatedNodeName": node}}, "status"
                )
                node = next(untried, None)
        time.sleep(0.01)
    seconds = min(bound.times.get(name, start + _PATIENCE) - start, _PATIENCE)
    rig.api.delete(PODS, name, NAMESPACE, 0)
    return seconds


if __name__ == "__main__":
    main()
