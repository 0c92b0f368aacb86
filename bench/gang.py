"""How long a gang takes until all of its members are bound, beside as many separate pods."""

import time
from statistics import median

import click

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.rig import gpu_nodes, rig_for
from gpulease.model.gang import MAX_MEMBERS
from gpulease.model.names import GANG, GANG_SIZE
from gpulease_sandbox.plan import Plan


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(1, 5000), default=1000)
@click.option("--members", type=click.IntRange(2, MAX_MEMBERS), default=64)
@click.option("--gpus", type=click.IntRange(1, 8), default=1, help="Whole cards for each pod.")
@click.option("--trials", type=click.IntRange(1), default=5)
def main(nodes: int, members: int, gpus: int, trials: int) -> None:
    """Time both from the first create to the last bind, in turns on one cluster."""
    if 2 * trials * members > nodes * (8 // gpus):
        raise click.UsageError("each trial keeps its cards; raise --nodes")
    with rig_for(Plan(gpu_nodes(nodes))) as rig, timing.bindings(rig) as bound:
        gpulease, seconds = GpuLease(rig, 80), dict[str, list[float]]()
        gpulease.install()
        for trial in range(trials):
            for kind, terms in (("separate pods", {}), ("one gang", {GANG: f"gang-{trial}", GANG_SIZE: str(members)})):
                pods = [gpulease.pod(timing.fresh_name()) for _ in range(members)]
                for pod in pods:
                    pod["metadata"]["annotations"] = {"gpulease.io/gpus": str(gpus), **terms}
                rig.wait_quiet()
                start = time.perf_counter()
                seconds.setdefault(kind, []).append(bound.last_of(timing.create_all(rig, pods)) - start)
        click.echo(f"\n{rig.describe()}")
        click.echo(f"{members} pods of {gpus} x 80Gi on {nodes} simulated nodes, with {gpulease.summary}.")
        for kind, samples in seconds.items():
            click.echo(f"{kind}: median {median(samples):.2f} s, of {', '.join(f'{one:.2f}' for one in samples)}")
        click.echo(f"ratio of the medians: {median(seconds['one gang']) / median(seconds['separate pods']):.2f}")


if __name__ == "__main__":
    main()
