"""How much longer a high-priority pod waits than its victims take to stop."""

import time
from statistics import median

import click

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.rig import CARDS_PER_NODE, NAMESPACE, Rig, gpu_nodes, rig_for
from gpulease.kube.api import NAMESPACES, PODS, PRIORITY_CLASSES, TEAMS
from gpulease.model.names import API_VERSION
from gpulease_sandbox.client import SERVICE_ACCOUNTS
from gpulease_sandbox.nodes.description import PREFIX
from gpulease_sandbox.plan import Plan

_VICTIMS = 2  # of 40Gi, for each preemptor of 80Gi


_OWNERS = "owners"


def _form_team(rig: Rig, cards: int) -> None:
    rig.api.create(NAMESPACES, {"metadata": {"name": _OWNERS}})
    spec = {"namespaces": [_OWNERS], "gpus": [{"guaranteed": cards, "limit": cards}]}
    rig.api.create(TEAMS, {"apiVersion": API_VERSION, "kind": "GPUTeam", "metadata": {"name": _OWNERS}, "spec": spec})
    rig.wait(lambda: rig.api.find(SERVICE_ACCOUNTS, "default", _OWNERS), "the namespace got no service account")


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(1, 5000), default=50)
@click.option("--trials", type=click.IntRange(1), default=20)
@click.option("--stop-delay", type=click.IntRange(1, 25), default=2, help="Seconds that a victim takes to stop.")
@click.option("--reclaim", is_flag=True, help="The pods reclaim their team's guarantee, and the holders outrank them.")
def main(nodes: int, trials: int, stop_delay: int, reclaim: bool) -> None:
    """Fill the cluster, then time high-priority pods one by one from their creation to their binding."""
    if trials > (cards := nodes * CARDS_PER_NODE):
        raise click.UsageError(f"each trial takes one of {cards} cards for good; raise --nodes")
    with rig_for(Plan(gpu_nodes(nodes))) as rig, timing.bindings(rig) as bound:
        low, high = GpuLease(rig, 80 // _VICTIMS), GpuLease(rig, 80)
        low.install()
        rig.api.create(PRIORITY_CLASSES, {"metadata": {"name": "high"}, "value": 1000})
        if reclaim:
            _form_team(rig, trials)
        holders = [low.pod(timing.fresh_name()) for _ in range(cards * _VICTIMS)]
        for holder in holders:
            holder["metadata"]["annotations"][PREFIX + "stop-delay"] = f"{stop_delay}s"
            holder["spec"] |= {"priorityClassName": "high"} if reclaim else {}
        names = timing.create_all(rig, holders)
        rig.wait(lambda: not rig.api.items(PODS, NAMESPACE, fields="status.phase!=Running"), "not all pods ran", 1)
        extras = []
        for _ in range(trials):
            rig.wait_quiet()
            pod = high.pod(name := timing.fresh_name())
            if reclaim:
                pod["metadata"]["namespace"] = _OWNERS
            else:
                pod["spec"]["priorityClassName"] = "high"
            start = time.perf_counter()
            rig.api.create(PODS, pod)
            extras.append(bound.last_of([name]) - start - stop_delay)
        rig.wait_quiet()
        left = {pod["metadata"]["name"] for pod in rig.api.items(PODS) if "deletionTimestamp" not in pod["metadata"]}
        click.echo(f"\n{rig.describe()}")
        click.echo(f"{trials} pods of 80Gi, one by one, on {nodes} simulated nodes full of {len(names)} pods of 40Gi.")
        click.echo(f"victims: {len(set(names) - left)}, where {trials * _VICTIMS} are needed")
        click.echo(
            f"from creation to binding, beyond the {stop_delay} s that victims take to stop: "
            f"median {median(extras):.2f} s, at worst {max(extras):.2f} s"
        )


if __name__ == "__main__":
    main()
