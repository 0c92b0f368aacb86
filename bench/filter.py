"""The latency of the extender's filter over HTTP, with every node offered and the ledgers changing between calls."""

import http.client
import os
import random
import time
from collections import defaultdict
from contextlib import nullcontext
from typing import Any
from urllib.parse import urlsplit

import click
import orjson
from msgspec.structs import replace

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.population import populate
from bench.harness.rig import CARDS_PER_NODE, EXTENDER, NAMESPACE, Rig, rig_for
from gpulease.kube.api import LEDGERS, PODS
from gpulease.model.ledger import MAX_GRANTS, Ledger
from gpulease.model.names import REQUEST_PREFIX, Json
from gpulease_sandbox.plan import Plan

_ORDINARY, _PREFERRING, _REFUSED = "ordinary pods", "with a preference (all nodes that fit)", "fitting nowhere"
_SHARED = "The extender shares its cores with the API server and etcd, which this loop keeps busy:"
_APART = "The extender and its caller share one core, and the API server and etcd have the rest:"
_TURN = 100


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(2, 5000), default=200)
@click.option("--grants-per-node", type=click.IntRange(CARDS_PER_NODE, MAX_GRANTS // 4), default=20)
@click.option("--calls", type=click.IntRange(10), default=1000, help="For each layout of the cores.")
@click.option("--holders/--no-holders", default=True, help="Without pods it starts sooner, but understates memory.")
@click.option(
    "--preferring", type=click.FloatRange(0, 1), default=0.2, help="The share of pods with a soft preference."
)
@click.option("--seed", default=1)
def main(nodes: int, grants_per_node: int, calls: int, holders: bool, preferring: float, seed: int) -> None:
    """Play kube-scheduler: create a pod, time its filter call, bind it, and free a grant elsewhere."""
    rng = random.Random(seed)
    names = [f"gpu-node-{number:04}" for number in range(nodes)]
    with rig_for(Plan(without=("extender", "operator", "nodes"))) as rig:
        rig.stop("scheduler", "default-scheduler", "controller-manager")
        populate(rig, names, grants_per_node, rng, with_pods=holders)
        start = time.perf_counter()
        rig.sandbox.start(EXTENDER)
        ready_after = time.perf_counter() - start
        rig.wait_quiet()
        quiet_after = time.perf_counter() - start
        schedulers = {layout: _Scheduler(rig, names) for layout in (_SHARED, _APART)[: len(os.sched_getaffinity(0))]}
        # In turns, since the machine's speed drifts and the cluster fills.
        for done in range(0, calls, _TURN):
            for layout, scheduler in schedulers.items():
                with rig.on_own_core(EXTENDER) if layout == _APART else nullcontext():
                    for _ in range(min(_TURN, calls - done)):
                        scheduler.schedule(*_random_pod(rig, rng, preferring))
                        _free_a_grant(rig, rng.choice(names), rng)
        click.echo(f"\n{rig.describe()}")
        whose = "each with its bound pod" if holders else "whose pods do not exist"
        click.echo(f"{nodes} nodes of 8 x 80Gi hold {nodes * grants_per_node} grants, {whose}.")
        click.echo("Requests mix sizes, percentages, card counts, models and policies. Before each call, the last pod")
        click.echo("is bound and another grant is freed. No scheduler, operator or node agent runs.")
        for layout, scheduler in schedulers.items():
            _report(layout, scheduler)
        click.echo(f"\nextender: ready in {ready_after:.1f} s, has read every pod within {quiet_after:.1f} s")
        click.echo(f"extender: peak memory {rig.peak_mib(EXTENDER):.0f} MiB")


def _report(layout: str, scheduler: "_Scheduler") -> None:
    click.echo(f"\n{layout}\n{'ms':42}{'calls':>6}{'p50':>8}{'p99':>8}{'max':>8}")
    rows = dict(sorted(scheduler.latencies.items()))
    rows["all filter calls"] = [latency for latencies in rows.values() for latency in latencies]
    if scheduler.prioritizing:
        rows["prioritize, where several nodes passed"] = scheduler.prioritizing
    for kind, latencies in rows.items():
        figures = "".join(f"{1000 * timing.percentile(latencies, percent):8.2f}" for percent in (50, 99, 100))
        click.echo(f"{kind:42}{len(latencies):6}{figures}")


class _Scheduler:
    def __init__(self, rig: Rig, nodes: list[str]) -> None:
        self.latencies: dict[str, list[float]] = defaultdict(list)
        self.prioritizing: list[float] = []
        self._rig, self._nodes = rig, nodes
        self._connection = http.client.HTTPConnection(urlsplit(rig.sandbox.part(EXTENDER).url).netloc, timeout=60)

    def schedule(self, kind: str, body: Json) -> None:
        pod = self._rig.api.create(PODS, body)
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        del pod["metadata"]["managedFields"]
        reply, seconds = self._call("filter", {"Pod": pod, "Nodes": None, "NodeNames": self._nodes})
        fitting = reply.get("NodeNames") or []
        self.latencies[kind if fitting else _REFUSED].append(seconds)
        if len(fitting) > 1:
            self.prioritizing.append(self._call("prioritize", {"Pod": pod, "Nodes": None, "NodeNames": fitting})[1])
        if fitting:
            self._call("bind", {"PodName": name, "PodNamespace": NAMESPACE, "PodUID": uid, "Node": fitting[0]})
        else:
            self._rig.api.delete(PODS, name, NAMESPACE)

    def _call(self, verb: str, arguments: Json) -> tuple[Any, float]:
        content = orjson.dumps(arguments)
        start = time.perf_counter()
        self._connection.request("POST", f"/{verb}", content, {"Content-Type": "application/json"})
        response = self._connection.getresponse()
        answer = response.read()
        seconds = time.perf_counter() - start
        if response.status != 200 or (isinstance(reply := orjson.loads(answer), dict) and reply.get("Error")):
            raise click.ClickException(f"{verb} failed with {response.status}: {answer[:300]!r}")
        return reply, seconds


def _free_a_grant(rig: Rig, node: str, rng: random.Random) -> None:
    ledger = Ledger.from_json(rig.api.get(LEDGERS, node))
    kept = rng.sample(ledger.grants, max(0, len(ledger.grants) - 1))
    rig.api.replace(LEDGERS, Ledger.to_json(replace(ledger, grants=tuple(kept))), "status")


def _random_pod(rig: Rig, rng: random.Random, preferring: float) -> tuple[str, Json]:
    request = {"memory": f"{rng.randrange(256, 30 * 1024)}Mi" if rng.random() < 0.85 else f"{rng.randrange(5, 40)}%"}
    for key, value, share in (("gpus", "2", 0.1), ("models", "H100", 0.1), ("policy", "spread", 0.1)):
        if rng.random() < share:
            request[key] = value
    if rng.random() < 0.05:
        request = {"gpus": str(CARDS_PER_NODE)}
    pod = GpuLease(rig, 1).pod(timing.fresh_name())
    pod["metadata"]["annotations"] = {REQUEST_PREFIX + key: value for key, value in request.items()}
    if rng.random() < preferring:
        wish = {"weight": 1, "preference": {"matchExpressions": [{"key": "example.com/zone", "operator": "Exists"}]}}
        pod["spec"]["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
        return _PREFERRING, pod
    return _ORDINARY, pod


if __name__ == "__main__":
    main()
