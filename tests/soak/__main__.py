"""Runs the churn and the faults side by side, lets the cluster recover, and gives the verdict."""

import math
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import click
import psutil

from gpulease.kube.api import LEASES, LEDGERS, PODS
from gpulease_sandbox.follower import Follower
from tests.soak.auditor import Auditor
from tests.soak.churn import Churn
from tests.soak.havoc import SPARED, Havoc
from tests.soak.regulars import Regulars
from tests.support import audit
from tests.support.cluster import QUICK_VALUES, SPARES, Cluster
from tests.support.scene import Scene
from tests.support.waiting import eventually_equal

_VALUES = (
    *QUICK_VALUES,
    "leases.retention=10s",
    "queue.starvationAfter=20s",
    "gangs.startDeadline=15s",
    "parking.turn=2s",
    "moves.interval=1s",
)
# Under the five minutes after which kube-scheduler would retry a forgotten pod by itself.
_DRAIN_TIME = 240
_MEMORY_GROWTH = 1.1


class Soak:
    def __init__(self, cluster, seed):
        cluster.prepare()
        cluster.start(*SPARES)
        self.cluster, self.scene = cluster, Scene(cluster)
        nodes = [self.scene.node(*["40Gi"] * cards) for cards in (2, 2, 2, 4)]
        namespaces = [self.scene.namespace, self.scene.new_namespace(), self.scene.new_namespace()]
        self.limits = {namespaces[0]: (64 * 1024, 100), namespaces[1]: (200 * 1024, 4)}
        for namespace, (mib, leases) in self.limits.items():
            self.scene.quota(f"{mib}Mi", leases=leases, namespace=namespace)
        self.scene.team({"guaranteed": 5}, namespaces=namespaces[:2])
        self.scene.team({"guaranteed": 3, "limit": 5}, namespaces=namespaces[2:])
        self.limits[namespaces[2]] = (5 * 40 * 1024, math.inf)
        self.auditor = Auditor()
        self.steps = Counter()
        self.endings = Counter()
        self.ledgers = Follower(cluster.api, LEDGERS, self._ledger_changed)
        self.pods = Follower(cluster.api, PODS, lambda old, new: self.auditor.pod_changed(old, new, self.pods.version))
        self.leases = Follower(cluster.api, LEASES, self._lease_changed)
        self.churn = Churn(self.scene, namespaces, random.Random(seed))
        self.regulars = Regulars(self.scene, random.Random(seed))
        self.havoc = Havoc(cluster, nodes + self.regulars.nodes, random.Random(seed))
        # Nothing gives it cause to stop, so it must be there at the end.
        quiet = self.scene.node("8Gi", name="quiet", taints=[{"key": "quiet", "effect": "NoSchedule"}])
        self.resident = self.scene.running_pod("8Gi", on=quiet, spec={"tolerations": [{"key": "quiet"}]})
        self.memory = {part: [] for part in SPARED}

    def run(self, seconds):
        start = time.monotonic()

        def repeat(step, pause):
            while time.monotonic() < start + seconds:
                step()
                time.sleep(pause)

        pool = ThreadPoolExecutor()
        loops = [
            pool.submit(repeat, lambda: self.churn.step(*self._seen()), 0.1),
            pool.submit(repeat, lambda: self.regulars.step(self._seen()[0]), 0.5),
            pool.submit(repeat, self.havoc.step, 2),
        ]
        try:
            while time.monotonic() < start + seconds and not any(loop.done() for loop in loops):
                time.sleep(1)
                self._sample(time.monotonic() - start)
        finally:
            seconds = 0
            pool.shutdown()
        for loop in loops:
            loop.result()

    def verdict(self):
        self.cluster.start(*self.cluster.sandbox.state["ready"])
        self.regulars.leave()
        faults = []
        for what, check in (("stuck", self._drain), ("leak", self.scene.assert_books_right)):
            try:
                check()
            except AssertionError as error:
                faults.append(f"{what}: {error}")
        if self.resident.told_to_stop or self.resident.phase != "Running":
            faults.append("the pod on the quiet node was stopped")
        if not (self.ledgers.alive and self.pods.alive and self.leases.alive):
            faults.append("the auditor stopped watching")
        faults += self.auditor.faults(self.limits, {self.havoc.lost_node.name})
        faults += [f"{part} crashed" for part in self.cluster.crashes()]
        return faults + [f"{part} grew" for part, (early, late) in self._growth() if late > _MEMORY_GROWTH * early]

    def report(self):
        grants = {holding.grant_id: holding.is_pod for holding in self.auditor.holdings}
        pods = sum(grants.values())
        gaps = self.ledgers.gaps + self.pods.gaps + self.leases.gaps
        tallies = {"churn": self.churn.done, "faults": self.havoc.done, "seen": self.steps, "endings": self.endings}
        for title, counts in tallies.items():
            click.echo(f"{title}: {', '.join(f'{name} {count}' for name, count in sorted(counts.items()))}")
        click.echo(f"audited: {pods} bound pods, {len(grants) - pods} granted reservations, ", nl=False)
        click.echo(f"{self.auditor.ledger_versions} ledger versions; {gaps} gaps in the auditor's watches")
        for part, (early, late) in self._growth():
            click.echo(f"memory of {part}: {early:.0f} MiB in the second quarter, {late:.0f} MiB in the last")

    def _seen(self):
        pods = [pod for pod in self.pods.objects.copy().values() if pod["metadata"]["name"] != self.resident.name]
        return pods, list(self.leases.objects.copy().values())

    def _drain(self):
        def left():
            pods, leases = self._seen()
            self.churn.tidy(pods, leases)
            unended = [each for each in leases if each.get("status", {}).get("phase") != "Ended"]
            return sorted(each["metadata"]["name"] for each in pods + unended)

        eventually_equal(left, [self.resident.lease.name], _DRAIN_TIME)

    def _sample(self, elapsed):
        for part, samples in self.memory.items():
            if pid := self.cluster.sandbox.pid(part):
                samples.append(psutil.Process(pid).memory_info().rss / 2**20)
        if len(samples) % 30 == 0:
            click.echo(f"{elapsed:.0f} s: {len(self.auditor.holdings)} grants, {self.havoc.done.total()} faults")

    def _growth(self):
        for part, samples in self.memory.items():
            quarter = len(samples) // 4
            yield part, (median(samples[quarter : 2 * quarter]), median(samples[-quarter:]))

    def _ledger_changed(self, old, new):
        """These steps are counted here, since a lease may skip a state that is soon over."""
        self.auditor.ledger_changed(old, new)
        earlier = {grant["id"]: grant for grant in audit.grants_in(old)}
        for grant in (grant for grant in audit.grants_in(new) if grant["id"] in earlier):
            was, now = (each.get("parking", {}) for each in (earlier[grant["id"]], grant))
            is_newly_parked = now.get("state") == "Parked" != was.get("state")
            steps = {
                "parked": is_newly_parked,
                "woken": was.get("state") == "Parked" and now.get("state") == "Awake",
                "turns": is_newly_parked and "Its turn is over" in now.get("message", ""),
                "grown": "elastic" in grant and audit.size_of(grant) > audit.size_of(earlier[grant["id"]]),
            }
            self.steps.update(name for name, happened in steps.items() if happened)

    def _lease_changed(self, old, new):
        self.auditor.lease_changed(old, new, self.leases.version)
        before, after = ((each or {}).get("status", {}) for each in (old, new))
        if after.get("phase") == "Ended" != before.get("phase"):
            self.endings[after["reason"]] += 1
        steps = {
            "resized": before.get("phase") == after.get("phase") == "Active"
            and "maxMiB" not in after
            and before.get("memory") != after.get("memory"),
            "borrowed": after.get("borrowed") and not before.get("borrowed"),
            "gangs granted": "gang" in after and after.get("phase") == "Active" != before.get("phase"),
        }
        self.steps.update(name for name, happened in steps.items() if happened)


@click.command(context_settings={"show_default": True})
@click.option("--minutes", type=click.FloatRange(0.25, 600), default=10.0)
@click.option("--seed", type=int, help="Fixes the order of the faults, but not their timing.  [default: random]")
def main(minutes, seed):
    """Churn and faults with two active schedulers and two operators. Exits 1 if the auditor finds a fault."""
    seed = random.randrange(10**6) if seed is None else seed
    root = Path(tempfile.mkdtemp(prefix="gpulease-soak-"))
    click.echo(f"Seed {seed}. The logs are in {root / 'logs'}, and stay there unless the soak passes.")
    cluster = Cluster(root, _VALUES)
    try:
        soak = Soak(cluster, seed)
        soak.run(60 * minutes)
        click.echo("The faults are over. Every pod must now finish.")
        if faults := soak.verdict():
            (root / "logs/objects.txt").write_text(soak.scene.describe())
        soak.report()
    finally:
        cluster.close()
    if faults:
        sys.exit("\n".join([*faults[:30], f"FAILED with {len(faults)} faults; see {root / 'logs'}"]))
    shutil.rmtree(root)
    click.echo("PASSED: no card overbooked, no quota exceeded, no leak, no pod stuck, no crash, flat memory")


if __name__ == "__main__":
    main()
