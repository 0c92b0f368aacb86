"""What parked pods cost the real device plugin, and how soon it wakes one. Needs a C compiler.

A simulated node parks the pods, and then the real plugin takes that node over, with the files that it would have made.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import click

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.real_plugin import real_plugin
from bench.harness.rig import CARD_MIB, CARDS_PER_NODE, NAMESPACE, Rig, gpu_nodes, rig_for
from gpulease.kube.api import LEASES, LEDGERS
from gpulease.model.grant import Grant
from gpulease.model.labels import lease_name
from gpulease.model.ledger import Ledger
from gpulease.model.names import REQUEST_PREFIX
from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.capping.limits import limits_of
from gpulease_device_plugin.machine import Mode
from gpulease_sandbox.nodes.description import PREFIX
from gpulease_sandbox.plan import Plan
from tests.cap.cuda.node import TENANT, Tenant, environment
from tests.cap.rig import build_library
from tests.support import nvml
from tests.support.libcuda import build_fake_driver, fetch_libcuda


@click.command(context_settings={"show_default": True})
@click.option("--pods", type=click.IntRange(1, 500), default=500)
@click.option("--seconds", type=click.IntRange(1), default=60, help="How long to watch while nothing happens.")
@click.option("--wakes", type=click.IntRange(1), default=20)
def main(pods: int, seconds: int, wakes: int) -> None:
    """Park pods on one node, read its plugin's CPU time, and then wake some by a call of real libcuda."""
    plan = Plan(gpu_nodes(1), values=[f"devicePlugin.slots={pods}"])
    with rig_for(plan) as rig, tempfile.TemporaryDirectory() as folder:
        ledger = _park_all(rig, pods)
        click.echo(f"\n{rig.describe()}")
        asyncio.run(_measure(rig, ledger, Path(folder), seconds, wakes))


def _ledger(rig: Rig) -> Ledger:
    return Ledger.from_json(rig.api.items(LEDGERS)[0])


def _park_all(rig: Rig, pods: int) -> Ledger:
    bodies = [GpuLease(rig, 1).pod(timing.fresh_name()) for _ in range(pods)]
    for body in bodies:
        body["metadata"]["annotations"] |= {REQUEST_PREFIX + "park": "true", PREFIX + "idle": "true"}
    with timing.leases_with(rig, phase="Active") as active:
        active.last_of(timing.create_all(rig, bodies))
    for grant in _ledger(rig).grants:
        order = {"spec": {"parking": {"action": "Park", "id": "bench"}}}
        rig.api.patch(LEASES, lease_name(grant.holder.name, grant.holder.uid), NAMESPACE, order)
    rig.wait(lambda: all(grant.vacated for grant in _ledger(rig).grants), "not all were parked", pause=2)
    rig.stop("nodes")
    rig.wait_settled()
    return _ledger(rig)


async def _measure(rig: Rig, ledger: Ledger, folder: Path, seconds: int, wakes: int) -> None:
    cards = [nvml.Card(card.uuid, total_mib=CARD_MIB) for card in ledger.cards[:CARDS_PER_NODE]]
    driver = nvml.Driver(nvml.build(folder / "nvml"), cards, books=True)
    env = environment(f"{fetch_libcuda()}:{driver.folder}", build_fake_driver(folder), [card.uuid for card in cards])
    library, grants = build_library(folder), folder / "state" / "grants"
    grants.mkdir(parents=True)
    for grant in ledger.grants:
        cap_files.create(grants / grant.id, grant.id, grant.holder.name, limits_of(grant), Mode.PARKED)
    async with real_plugin(rig, ledger.name, folder, library, env) as plugin:
        await asyncio.to_thread(rig.wait, lambda: _ledger(rig).self_tests != ledger.self_tests, "it was never tested")
        await asyncio.to_thread(rig.wait_settled)
        before = sum(plugin.cpu_times()[:2])
        await asyncio.sleep(seconds)
        share, parked = (sum(plugin.cpu_times()[:2]) - before) / seconds, sum(g.vacated for g in _ledger(rig).grants)
        click.echo(f"{parked} parked pods: {share:.2%} of a core, and {plugin.memory_info().rss >> 20} MiB")
        times = [
            await asyncio.to_thread(_wake, grant, grants / grant.id, library, env) for grant in ledger.grants[:wakes]
        ]
    click.echo(f"from the sign until the pod is awake: median {median(times):.2f} s, at worst {max(times):.2f} s")


def _wake(grant: Grant, files: Path, library: Path, env: dict[str, str]) -> float:
    """A new process in the pod starts CUDA, which waits for the wake. There is nothing to copy."""
    (files / cap_files.LIBRARY).hardlink_to(library)
    own = {"LD_PRELOAD": f"{files / cap_files.LIBRARY} {env['LD_PRELOAD']}", "FAKE_CARDS": grant.devices[0].uuid}
    tenant = Tenant([sys.executable, "-I", "-S", TENANT], files, env | own)
    try:
        tenant.send("start()")
        while not cap_files.is_up(files, cap_files.Flag.A_CALL_WAITS):
            time.sleep(0.001)
        began = time.perf_counter()
        while cap_files.mode_of(files) is not Mode.AWAKE:
            time.sleep(0.002)
        seconds = time.perf_counter() - began
        assert tenant.receive() == 0
    finally:
        tenant.kill()
    time.sleep(1)  # so that the work that this wake has left is not counted in the next
    return seconds


if __name__ == "__main__":
    main()
