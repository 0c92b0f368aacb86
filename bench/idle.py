"""What it costs the API server to know of every holder whether it is idle."""

import time

import click

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.rig import NAMESPACE, Rig, gpu_nodes, rig_for
from gpulease.kube.api import LEASES
from gpulease.model.lease import Lease
from gpulease.model.lease_status import idle_since
from gpulease_sandbox.nodes.description import PREFIX
from gpulease_sandbox.plan import Plan


@click.command(context_settings={"show_default": True})
@click.option("--pods", type=click.IntRange(2, 4000), default=500)
@click.option("--seconds", type=click.IntRange(1), default=120, help="How long to watch once nothing changes.")
def main(pods: int, seconds: int) -> None:
    """Count the writes while half of the pods come to be idle, and afterwards."""
    with rig_for(Plan(gpu_nodes(50), values=["devicePlugin.idleAfter=60s"])) as rig:
        bodies = [GpuLease(rig, 8).pod(timing.fresh_name()) for _ in range(pods)]
        for body in bodies[: pods // 2]:
            body["metadata"]["annotations"][PREFIX + "idle"] = "true"
        with timing.leases_with(rig, phase="Active") as active:
            active.last_of(timing.create_all(rig, bodies))
        rig.wait_settled()
        early, before = _idle(rig), _writes(rig)
        rig.wait(lambda: _idle(rig) == pods // 2, "not all came to be idle", pause=2)
        rig.wait_settled()
        marked = _writes(rig)
        time.sleep(seconds)
        click.echo(f"\n{rig.describe()}\nWrites to ledgers, leases and pods, with {pods} holders:")
        click.echo(f"{marked - before} while {pods // 2 - early} came to be idle")
        click.echo(f"{_writes(rig) - marked} in the {seconds} s after that")


def _idle(rig: Rig) -> int:
    return sum(bool(idle_since(Lease.from_json(lease))) for lease in rig.api.items(LEASES, NAMESPACE))


def _writes(rig: Rig) -> int:
    ours = ((call, count) for call, count in rig.requests().items() if " gpu" in call or " pods" in call)
    return sum(count for call, count in ours if not call.startswith(("GET", "LIST")))


if __name__ == "__main__":
    main()
