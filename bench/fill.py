"""A burst that fills every card exactly, where a stale view of the room costs the most."""

import click

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.rig import CARD_MIB, CARDS_PER_NODE, gpu_nodes, rig_for
from gpulease_sandbox.plan import Plan

_GIB = 16


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(1, 5000), default=25, help="Each takes 40 pods.")
def main(nodes: int) -> None:
    """Fill the cluster with 16Gi pods, and count the attempts that kube-scheduler had to repeat."""
    pods = nodes * CARDS_PER_NODE * (CARD_MIB // 1024 // _GIB)
    with rig_for(Plan(gpu_nodes(nodes))) as rig:
        gpulease = GpuLease(rig, _GIB)
        gpulease.install()
        rig.wait_quiet()
        _, start, end = timing.burst(gpulease, pods)
        rig.wait_quiet()
        failed, refused = (
            rig.sandbox.metric("scheduler", "scheduler_schedule_attempts_total", result=result)
            for result in ("error", "unschedulable")
        )
        click.echo(f"\n{rig.describe()}")
        click.echo(f"{pods} pods of {_GIB}Gi on {nodes} simulated nodes of 8 x 80Gi, with {gpulease.summary}.")
        click.echo(f"all bound in {end - start:.1f} s, booking {gpulease.booked_gib():g} of {pods * _GIB} GiB")
        click.echo(f"attempts that found no node, by kube-scheduler's count: {refused:.0f}")
        click.echo(f"failed binds, by its count: {failed:.0f} ({100 * failed / (pods + failed):.2f}%)")


if __name__ == "__main__":
    main()
