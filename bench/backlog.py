"""How long a pod that fits waits behind many new pods that cannot."""

import time
from statistics import median

import click

from bench.harness import timing
from bench.harness.contenders import Contender, GpuLease, Plain
from bench.harness.rig import CARD_MIB, CARDS_PER_NODE, gpu_nodes, rig_for
from gpulease.kube.api import PODS
from gpulease_sandbox.plan import Plan

_TOO_LARGE_GIB = CARDS_PER_NODE * CARD_MIB // 1024 + 1


def _measure(unfit: Contender, fitting: Contender, backlog: int) -> float:
    rig = unfit.rig
    with timing.bindings(rig) as bound:
        cpu, requests, start = rig.cpu_seconds(), rig.requests(), time.perf_counter()
        timing.create_all(rig, [unfit.pod(timing.fresh_name()) for _ in range(backlog)])
        created = time.perf_counter()
        rig.api.create(PODS, fitting.pod(name := timing.fresh_name()))
        waited = bound.last_of([name]) - created
    busiest = ", ".join(f"{part} {seconds:.1f}" for part, seconds in (rig.cpu_seconds() - cpu).most_common(7))
    calls = ", ".join(f"{call} {count}" for call, count in (rig.requests() - requests).most_common(5))
    click.echo(f"{unfit.name}: created in {created - start:.1f} s, then bound after {waited:.2f} s")
    click.echo(f"  CPU seconds: {busiest}\n  calls: {calls}")
    unfit.clear()
    return waited


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(1, 5000), default=50)
@click.option("--backlog", type=click.IntRange(1), default=2000, help="Pods that fit nowhere.")
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(nodes: int, backlog: int, rounds: int) -> None:
    """Create the backlog as fast as the API server takes it, then time one pod from its creation to its binding."""
    with rig_for(Plan(gpu_nodes(nodes))) as rig:
        kinds = Plain, GpuLease
        for kind in kinds:
            kind(rig, 1).install()
        rig.wait_quiet()
        waits = [[_measure(kind(rig, _TOO_LARGE_GIB), kind(rig, 8), backlog) for kind in kinds] for _ in range(rounds)]
        click.echo(f"\n{rig.describe()}")
        for kind, own in zip(kinds, zip(*waits, strict=True), strict=True):
            click.echo(f"{kind.name}: median {median(own):.2f} s behind {backlog} pods on {nodes} nodes")


if __name__ == "__main__":
    main()
