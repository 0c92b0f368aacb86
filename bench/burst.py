"""A burst of pods through gpulease, plain kube-scheduler and DRA, in turn."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import median

import click

from bench.harness import timing
from bench.harness.contenders import DRA_GATE, Contender, Dra, GpuLease, Mixed, Plain, Sampling, WithTeams
from bench.harness.rig import CARD_MIB, CARDS_PER_NODE, EXTENDER, Rig, gpu_nodes, progress, rig_for
from gpulease.kube.api import PODS
from gpulease_sandbox.plan import Plan

_GIB = 8
_WARM_UP = 40
_PROFILED_SINGLES = 10
_CONTENDERS = ("plain", "dra", "gpulease", "mixed", "teams")


@dataclass
class Results:
    rates: list[float] = field(default_factory=list)
    lease_lags: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    single_writes: dict[str, float] = field(default_factory=dict)
    cpu: Counter[str] = field(default_factory=Counter)
    trailing_cpu: Counter[str] = field(default_factory=Counter)
    requests: Counter[str] = field(default_factory=Counter)


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(1, 5000), default=200)
@click.option("--pods", type=click.IntRange(1), default=1000)
@click.option("--rounds", type=click.IntRange(1), default=3, help="Bursts for each contender; the median counts.")
@click.option("--singles", type=click.IntRange(0), default=20, help="Pods timed one by one on the idle cluster.")
@click.option(
    "--only", type=click.Choice([*_CONTENDERS, "sampling"]), multiple=True, help="Run just these. Repeatable."
)
@click.option("--kubelets/--no-kubelets", default=True, help="Whether the simulated nodes run during the bursts.")
def main(nodes: int, pods: int, rounds: int, singles: int, only: tuple[str, ...], kubelets: bool) -> None:
    """Time a burst of 8Gi pods from the first create to the last bind."""
    if max(pods, singles) > (room := nodes * CARDS_PER_NODE * (CARD_MIB // 1024 // _GIB)):
        raise click.UsageError(f"{nodes} nodes hold {room} pods; raise --nodes")
    with _contenders(only or _CONTENDERS, nodes, pods) as contenders:
        results, rig = {contender: Results() for contender in contenders}, contenders[0].rig
        for contender in results:
            contender.install()
        for contender in results:
            contender.prepare()
            timing.burst(contender, min(pods, _WARM_UP))
            contender.clear()
        alone = (
            [contender for contender in contenders if not isinstance(contender, Mixed | WithTeams | Sampling)]
            if singles
            else []
        )
        for contender, latencies in _single_pods(alone, singles).items():
            results[contender].latencies = latencies
            results[contender].single_writes = _writes_of_one_pod(contender)
        order = list(results)
        for number in range(rounds):
            for contender in order:
                _measure_burst(contender, pods, kubelets, results[contender])
                progress(f"round {number + 1}, {contender.name}: {results[contender].rates[-1]:.1f} pods/s")
            order = [*order[1:], order[0]]
        _report_method(rig, list(results), nodes, pods, rounds, kubelets)
        _report_costs(results, pods * rounds)
        _report_speeds(results)


@contextmanager
def _contenders(keys: tuple[str, ...], nodes: int, pods: int) -> Iterator[list[Contender]]:
    plan, found = Plan(gpu_nodes(nodes), feature_gates=[DRA_GATE]), list[Contender]()
    with ExitStack() as stack:
        rig = stack.enter_context(rig_for(plan))
        found += [kind(rig, _GIB) for kind in (Plain, Dra, GpuLease, Mixed, Sampling) if kind.name.lower() in keys]
        if "teams" in keys:
            found.append(WithTeams(rig, _GIB, pods))
        yield found


def _single_pods(contenders: list[Contender], count: int) -> dict[Contender, list[float]]:
    """They take turns pod by pod, since the machine's speed drifts."""
    latencies: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    with ExitStack() as stack:
        bound = {rig: stack.enter_context(timing.bindings(rig)) for rig in {contender.rig for contender in contenders}}
        for _ in range(count):
            for contender in contenders:
                latencies[contender].append(_time_one_pod(contender, bound[contender.rig]))
    for contender in contenders:
        contender.clear()
    return latencies


def _time_one_pod(contender: Contender, bound: timing.Sightings) -> float:
    name, start = timing.fresh_name(), time.perf_counter()
    contender.rig.api.create(PODS, contender.pod(name))
    seconds = bound.last_of([name]) - start
    time.sleep(0.3)
    return seconds


def _writes_of_one_pod(contender: Contender) -> dict[str, float]:
    """The API server's mean time for each kind of write, by its own metrics, over further single pods."""
    rig = contender.rig
    seconds, requests = rig.write_seconds(), rig.requests()
    with timing.bindings(rig) as bound:
        for _ in range(_PROFILED_SINGLES):
            _time_one_pod(contender, bound)
    seconds, requests = rig.write_seconds() - seconds, rig.requests() - requests
    contender.clear()
    return {call: total / requests[call] for call, total in seconds.items() if requests[call] >= _PROFILED_SINGLES}


def _measure_burst(contender: Contender, pods: int, kubelets: bool, result: Results) -> None:
    rig = contender.rig
    contender.prepare()
    if not kubelets:
        rig.stop("nodes")
    requests, cpu = rig.requests(), rig.cpu_seconds()
    names, start, end = timing.burst(contender, pods)
    cpu_at_end = rig.cpu_seconds()
    result.rates.append(pods / (end - start))
    if isinstance(contender, GpuLease):
        with timing.leases_with(rig, phase="Active") as active:
            result.lease_lags.append(active.last_of(names) - end)
    rig.wait_settled()
    result.cpu += cpu_at_end - cpu
    result.trailing_cpu += rig.cpu_seconds() - cpu_at_end
    result.requests += rig.requests() - requests
    if (booked := contender.booked_gib()) != (expected := contender.expected_gib(pods)):
        raise click.ClickException(f"{contender.name} booked {booked:g} GiB for pods that ask for {expected:g}")
    rig.sandbox.start("nodes")
    contender.clear()


def _report_method(rig: Rig, contenders: list[Contender], nodes: int, pods: int, rounds: int, kubelets: bool) -> None:
    settings = rig.sandbox.settings
    click.echo(f"\n{rig.describe()}")
    click.echo(f"{pods} pods of {_GIB}Gi from {timing.CLIENTS} clients on {nodes} simulated nodes of 8 x 80Gi.")
    click.echo(f"Bursts for each contender: {rounds}, in rotating order, with gpulease installed throughout.")
    click.echo(f"Every scheduler, controller and service may send {settings.api_qps} requests a second.")
    click.echo(
        "The stand-in kubelets start every contender's pods meanwhile, on the same cores."
        if kubelets
        else "The simulated nodes are stopped during every burst, so no pod starts and no agent runs."
    )
    for contender in contenders:
        click.echo(f"  {contender.name}: {contender.summary}")


def _by_part(cpu: Counter[str], pods: int) -> str:
    return ", ".join(f"{part} {1000 * seconds / pods:.1f}" for part, seconds in cpu.most_common())


def _report_costs(results: dict[Contender, Results], pods: int) -> None:
    click.echo("\nFor each pod of a burst:")
    for contender, result in results.items():
        calls = (f"{call} {count / pods:.2f}" for call, count in result.requests.most_common() if count > pods / 50)
        during, after = (1000 * usage.total() / pods for usage in (result.cpu, result.trailing_cpu))
        click.echo(f"  {contender.name}, {during:.1f} ms of CPU until the last bind: {_by_part(result.cpu, pods)}")
        click.echo(f"  {contender.name}, {after:.1f} ms more until all is quiet: {_by_part(result.trailing_cpu, pods)}")
        click.echo(f"  {contender.name}, calls: {', '.join(calls)}")
    click.echo("\nThe API server's mean time for the writes of a single pod, those after its bind included:")
    for contender, result in results.items():
        writes = (f"{call} {1000 * seconds:.1f}" for call, seconds in result.single_writes.items())
        if result.single_writes:
            click.echo(f"  {contender.name}, ms: {', '.join(writes)}")


def _report_speeds(results: dict[Contender, Results]) -> None:
    click.echo(f"\n{'':10}{'pods/s, median':>16}{'range':>18}{'one pod, median':>18}")
    for contender, result in results.items():
        spread = f"{min(result.rates):.1f} to {max(result.rates):.1f}"
        latency = f"{1000 * median(result.latencies):15.1f} ms" if result.latencies else ""
        click.echo(f"{contender.name:10}{median(result.rates):16.1f}{spread:>18}{latency}")
    click.echo()
    rates = {type(contender): result.rates for contender, result in results.items()}
    to_plain = ((kind, Plain) for kind in (GpuLease, Mixed, WithTeams))
    for one, other in (*to_plain, (GpuLease, Dra), (Sampling, Dra)):
        if one in rates and other in rates:
            ratio = median(rates[one]) / median(rates[other])
            ratios = ", ".join(f"{ours / theirs:.2f}" for ours, theirs in zip(rates[one], rates[other], strict=True))
            click.echo(f"{one.name} / {other.name}: {ratio:.2f} of the rate; round by round {ratios}")
    for contender, result in results.items():
        if result.lease_lags:
            extender, operator = map(contender.rig.peak_mib, (EXTENDER, "operator"))
            click.echo(
                f"{contender.name}: every lease is Active at most {max(result.lease_lags):.1f} s after the last bind; "
                f"the extender peaks at {extender:.0f} MiB, the operator at {operator:.0f} MiB"
            )


if __name__ == "__main__":
    main()
