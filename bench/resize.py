"""How long a resize takes, from the change of the lease until the ledger has the new size and nothing is pending."""

import time
from statistics import median

import click

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.rig import NAMESPACE, gpu_nodes, rig_for
from gpulease.kube.api import LEASES, PODS
from gpulease.model.labels import lease_name
from gpulease.model.lease import Lease
from gpulease.model.lease_status import RESIZING
from gpulease.model.names import REQUEST_PREFIX, Json
from gpulease_sandbox.plan import Plan


def _resized(lease: Json) -> str | None:
    state = Lease.from_json(lease).status.condition(RESIZING)
    return str(state.observed_generation) if state and not state.is_true else None


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(1, 5000), default=50)
@click.option("--trials", type=click.IntRange(1), default=20)
def main(nodes: int, trials: int) -> None:
    """Grow one capped pod under a quota from 30Gi to 36Gi and shrink it again, in turns."""
    with rig_for(Plan(gpu_nodes(nodes))) as rig, timing.Sightings(rig, LEASES, _resized) as resized:
        contender = GpuLease(rig, 30)
        contender.install()
        pod = contender.pod("resized")
        pod["metadata"]["annotations"][f"{REQUEST_PREFIX}cap"] = "true"
        name = lease_name("resized", rig.api.create(PODS, pod)["metadata"]["uid"])
        rig.wait_settled()
        seconds: dict[str, list[float]] = {"36Gi": [], "30Gi": []}
        for size in [*seconds] * trials:
            start = time.perf_counter()
            changed = rig.api.patch(LEASES, name, NAMESPACE, {"spec": {"memory": size}})
            seconds[size].append(resized.last_of([str(changed["metadata"]["generation"])]) - start)
        click.echo(f"\n{rig.describe()}")
        for size, times in seconds.items():
            click.echo(f"to {size}: median {median(times):.2f} s, at worst {max(times):.2f} s")


if __name__ == "__main__":
    main()
