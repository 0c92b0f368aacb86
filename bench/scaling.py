"""What ten times the pods, and ten times the waiters, cost."""

import time
from statistics import median

import click

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.rig import CARD_MIB, CARDS_PER_NODE, EXTENDER, NAMESPACE, Rig, gpu_nodes, progress, rig_for
from gpulease.kube.api import PODS
from gpulease.model.reasons import Reason
from gpulease_sandbox.plan import Plan

_FACTOR = 10
_GIB = 8
_RELEASES = 8
_REST = 10
_WAITERS_NODES = 4

Figures = dict[str, float]


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(1, 5000), default=200, help="For the bursts.")
@click.option("--pods", type=click.IntRange(0), default=300, help="The smaller burst; 0 skips both.")
@click.option("--waiters", type=click.IntRange(0), default=200, help="The shorter queue; 0 skips both.")
def main(nodes: int, pods: int, waiters: int) -> None:
    """Measure a burst and a queue, each at one size and at ten times that, each on a new cluster."""
    if _FACTOR * pods > (room := nodes * CARDS_PER_NODE * (CARD_MIB // 1024 // _GIB)):
        raise click.UsageError(f"{nodes} nodes hold {room} pods; raise --nodes")
    if 0 < waiters < _RELEASES:
        raise click.UsageError(f"--waiters must be 0, or at least {_RELEASES}")
    runs = (
        (f"pods of {_GIB}Gi on {nodes} simulated nodes of 8 x 80Gi", _burst, pods, nodes),
        (f"waiters for a whole card on {_WAITERS_NODES} full nodes", _queue, waiters, _WAITERS_NODES),
    )
    for title, measure, size, node_count in runs:
        if not size:
            continue
        figures = []
        for count in (size, _FACTOR * size):
            progress(f"Measuring {count} {title}")
            with rig_for(Plan(gpu_nodes(node_count))) as rig:
                figures.append(measure(rig, count) | {"extender's peak memory, MiB": rig.peak_mib(EXTENDER)})
                machine = rig.describe()
        click.echo(f"\n{machine}\nWith {GpuLease.summary}.\n{title:56}{size:9}{_FACTOR * size:9}    ratio")
        for name, small in figures[0].items():
            large = figures[1][name]
            click.echo(f"  {name:54}{small:9.2f}{large:9.2f}" + (f"{large / small:9.1f}" if small else ""))


def _burst(rig: Rig, count: int) -> Figures:
    gpulease = GpuLease(rig, _GIB)
    gpulease.install()
    rig.wait_quiet()
    before = rig.cpu_seconds()
    names, start, end = timing.burst(gpulease, count)
    with timing.leases_with(rig, phase="Active") as active:
        recorded = active.last_of(names)
    cpu = rig.cpu_seconds() - before
    return {
        "seconds until all are bound": end - start,
        "seconds until every lease is Active": recorded - start,
        "CPU seconds of all parts": cpu.total(),
        "CPU seconds of the extender and the operator": cpu[EXTENDER] + cpu["operator"],
    }


def _queue(rig: Rig, count: int) -> Figures:
    gpulease = GpuLease(rig, CARD_MIB // 1024)
    gpulease.install()
    holders, _, _ = timing.burst(gpulease, _WAITERS_NODES * CARDS_PER_NODE)
    rig.wait_quiet()
    with timing.leases_with(rig, reason=Reason.WAITING_FOR_MEMORY) as explained:
        start = time.perf_counter()
        names = timing.create_all(rig, [gpulease.pod(timing.fresh_name()) for _ in range(count)])
        queued = explained.last_of(names) - start
    rig.wait_settled()
    requests, cpu = rig.requests(), rig.cpu_seconds()
    time.sleep(_REST)
    resting_cpu, resting_requests = rig.cpu_seconds() - cpu, rig.requests() - requests
    cpu = rig.cpu_seconds()
    waits = _handovers(rig, holders[:_RELEASES])
    return {
        "seconds until every lease says why it waits": queued,
        "at rest: API requests a second": resting_requests.total() / _REST,
        "at rest: percent of a core, all parts": 100 * resting_cpu.total() / _REST,
        "median seconds from a deletion to a waiter's bind": median(waits),
        "CPU seconds of all parts for each such handover": (rig.cpu_seconds() - cpu).total() / _RELEASES,
    }


def _handovers(rig: Rig, holders: list[str]) -> list[float]:
    waits = []
    with timing.bindings(rig) as bound:
        for holder in holders:
            before, start = len(bound.times), time.perf_counter()
            rig.api.delete(PODS, holder, NAMESPACE)
            waits.append(bound.number(before + 1) - start)
            rig.wait_quiet()
    return waits


if __name__ == "__main__":
    main()
