"""What growing costs a program on real libcuda, under the real device plugin and operator. Needs a C compiler.

A simulated node grants the pods, and then the real plugin takes that node over, with the files that it would have made.
"""

import asyncio
import itertools
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import click

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.real_plugin import real_plugin
from bench.harness.rig import CARD_MIB, Rig, gpu_nodes, rig_for
from gpulease.kube.api import LEDGERS
from gpulease.model.ledger import Ledger
from gpulease.model.names import REQUEST_PREFIX
from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.capping.folders import CapFolders
from gpulease_sandbox.plan import Plan
from tests.cap.cuda.node import TENANT, Tenant, environment
from tests.cap.rig import build_library
from tests.support import nvml
from tests.support.libcuda import build_fake_driver, fetch_libcuda

_LOAD = "sum(allocate(2) for _ in range(10240))"
_CHURN = "any(allocate(6000) or free() for _ in iter(lambda: __import__('time').time() < {}, False))"


@click.command(context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(1, 3), default=3, help="Each takes two cards.")
@click.option(
    "--seconds", type=click.IntRange(70), default=90, help="How long to count the writes of a loop, and of rest."
)
def main(rounds: int, seconds: int) -> None:
    """Load 20 GiB in pieces of 2 MiB under a fixed grant and under an elastic one, and time single steps."""
    with rig_for(Plan(gpu_nodes(1))) as rig, tempfile.TemporaryDirectory() as folder:
        names = [f"{kind}-{number}" for kind in ("fixed", "elastic") for number in range(rounds)] + ["steps", "loop"]
        bodies = [GpuLease(rig, 60 if name.startswith("fixed") else 4).pod(name) for name in names]
        for body in bodies:
            most = {} if body["metadata"]["name"].startswith("fixed") else {REQUEST_PREFIX + "max-memory": "70Gi"}
            body["metadata"]["annotations"] |= most | {REQUEST_PREFIX + "policy": "spread"}
        with timing.leases_with(rig, phase="Active") as active:
            active.last_of(timing.create_all(rig, bodies))
        rig.stop("nodes")
        rig.wait_settled()
        click.echo(f"\n{rig.describe()}")
        asyncio.run(_measure(rig, Path(folder), rounds, seconds))


def _ledger(rig: Rig) -> Ledger:
    return Ledger.from_json(rig.api.items(LEDGERS)[0])


async def _measure(rig: Rig, folder: Path, rounds: int, seconds: int) -> None:
    ledger = _ledger(rig)
    cards = [nvml.Card(card.uuid, total_mib=CARD_MIB) for card in ledger.cards]
    driver = nvml.Driver(nvml.build(folder / "nvml"), cards, books=True)
    env = environment(f"{fetch_libcuda()}:{driver.folder}", build_fake_driver(folder), [card.uuid for card in cards])
    library, grants = build_library(folder), {grant.holder.name: grant for grant in ledger.grants}
    (folder / "state").mkdir()
    caps = CapFolders(folder / "state" / "grants", available=True)
    files = {name: caps.make(grant, None) for name, grant in grants.items()}
    del caps  # the plugin must be the pipes' only reader

    def start(name: str) -> Tenant:
        (files[name] / cap_files.LIBRARY).hardlink_to(library)
        preload = f"{files[name] / cap_files.LIBRARY} {env['LD_PRELOAD']}"
        own = {"LD_PRELOAD": preload, "FAKE_CARDS": grants[name].devices[0].uuid}
        tenant = Tenant([sys.executable, "-I", "-S", TENANT], files[name], env | own)
        assert tenant("start()") == 0
        return tenant

    def play() -> None:
        rig.wait(lambda: _ledger(rig).self_tests != ledger.self_tests, "it was never tested")
        rig.wait_settled()
        for kind in ("fixed", "elastic"):
            loads = [_timed(start(f"{kind}-{number}"), [_LOAD])[0] for number in range(rounds)]
            click.echo(
                f"loading 20 GiB under the {kind} grant: median {median(loads):.2f} s, at worst {max(loads):.2f} s"
            )
        # Each is larger than what the step before has booked ahead.
        steps = _timed(start("steps"), [f"allocate({mib})" for mib in (4200, 2400, 3600, 5400, 8000, 12_000, 18_000)])
        click.echo(f"one step: median {median(steps):.2f} s, at worst {max(steps):.2f} s")
        _count_amendments(rig, start("loop"), grants["loop"].id, seconds)

    async with real_plugin(rig, ledger.name, folder, library, env):
        await asyncio.to_thread(play)


def _timed(tenant: Tenant, calls: list[str]) -> list[float]:
    times = []
    try:
        for call in calls:
            began = time.perf_counter()
            assert tenant(call) == 0
            times.append(time.perf_counter() - began)
            time.sleep(0.5)
    finally:
        tenant.kill()
    return times


def _count_amendments(rig: Rig, tenant: Tenant, grant_id: str, seconds: int) -> None:
    def count_during(what: str) -> None:
        seen, end = [_ledger(rig).grant(grant_id)], time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(0.2)
            seen.append(_ledger(rig).grant(grant_id))
        changes = sum(before != after for before, after in itertools.pairwise(seen))
        sizes = " to ".join(str(size) for size, _ in itertools.groupby(grant.memory_mib for grant in seen if grant))
        click.echo(f"{what} for {seconds} s: its grant changed {changes} times, and booked {sizes} MiB")

    try:
        tenant.send(_CHURN.format(time.time() + seconds))
        count_during("allocating and freeing 6000 MiB in a loop")
        assert tenant.receive() is False and tenant("allocate(6000)") == 0
        time.sleep(15)  # for its figures to be written
        count_during("holding it")
    finally:
        tenant.kill()


if __name__ == "__main__":
    main()
