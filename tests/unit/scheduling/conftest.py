"""A scheduler whose caches a test fills by hand, on a clock that it sets. Ledger writes simply succeed."""

import itertools
from collections import Counter

import pytest
from msgspec.structs import replace

from gpulease.kube.cluster import Cluster
from gpulease.model.ledger import Ledger
from gpulease.planner.answers import Fits
from gpulease.planner.plan import plan
from gpulease.scheduling.scheduler import Scheduler
from gpulease.settings import Settings
from tests.unit.builders import HOST, ZONE, ledger, node_body, pod_body


class Bench:
    def __init__(self, **settings):
        self.now, self.woken, self.gone = 0.0, [], set()
        self._versions, self._ledgers = itertools.count(1), {}
        self.cluster = Cluster(self, Settings(**settings), lambda: self.now)
        self.scheduler = Scheduler(
            self.cluster, lambda ask: self.woken.append(ask.holder.name), lambda holder: holder.name not in self.gone
        )
        loads = self.cluster.loads
        for store in (loads.pods, loads.claims, loads.volumes, loads.storage_classes):
            store.complete = True

    def node(self, name, cards_gib, *grants, ready=True, zone="", cpus=64, **fields):
        """Makes the node, or changes it. Each grant gets a running pod."""
        body = node_body(name, ready=ready, version=next(self._versions), labels={ZONE: zone, HOST: name})
        body["status"]["allocatable"] |= {"cpu": str(cpus), "pods": "110"}
        self.cluster.nodes.observe(body)
        for grant in grants:
            self.cluster.pods.observe(self._pod(grant.holder, name))
        self.cluster.ledgers.observe(
            self._store(Ledger.to_json(replace(ledger(cards_gib, *grants, **fields), name=name)))
        )

    def load(self, name, node, *, cpus=0, labels=None, **spec):
        """What a bound pod takes of its node, whether or not it has a grant."""
        body = pod_body(name, node=node, labels=labels, version=next(self._versions))
        body["spec"] |= spec | {"containers": [{"resources": {"requests": {"cpu": str(cpus)}}}]}
        self.cluster.loads.pods.observe(body)

    def team(self, name, **entry):
        """A team with the one namespace of its own name. `entry` has its guarantee or its limit, in cards."""
        metadata = {"name": name, "uid": f"uid-{name}", "resourceVersion": str(next(self._versions))}
        spec = {"namespaces": [name], "gpus": [entry]}
        self.cluster.teams.observe({"metadata": metadata, "spec": spec, "status": {"swept": True}})

    def plan(self, ask, offered=None):
        return plan(self.cluster, ask, sorted(self.cluster.nodes.items) if offered is None else offered)

    def quota(self, memory, *, preempt_within=False, **charges):
        metadata = {"namespace": "team", "name": "quota", "uid": "uid", "resourceVersion": str(next(self._versions))}
        spec = {"memory": memory, "preemptWithin": preempt_within}
        body = {"metadata": metadata, "spec": spec, "status": {"charges": charges, "swept": True}}
        self.cluster.quotas.observe(body)

    def answer(self, ask):
        return self.scheduler.place(ask, sorted(self.cluster.nodes.items))

    def place(self, ask):
        """The request's node, or the reason why it has none."""
        answer = self.answer(ask)
        return answer.seats[0].node if isinstance(answer, Fits) else answer.reason

    @property
    def queue(self):
        return [waiter.ask.holder.name for waiter in self.scheduler.waiters]

    @property
    def nominations(self):
        """By nominee: the node, the reason and the victims."""
        ledgers = self.cluster.ledgers.values()
        return {n.holder.name: (each.name, n.reason, *n.victims) for each in ledgers for n in each.nominations}

    @property
    def kept_cards(self):
        """By nominee, how many cards have room kept for it."""
        kept = (nomination for books in self.cluster.ledgers.values() for nomination in books.nominations)
        return dict(Counter(nomination.holder.name for nomination in kept for _ in nomination.devices))

    async def replace(self, _resource, body, sub):
        return self._store(body)

    async def get(self, _resource, name, _namespace):
        return self._ledgers[name]

    def _pod(self, holder, node):
        body = pod_body(holder.name, node=node, version=next(self._versions), labels={"gpulease.io/managed": "true"})
        body["metadata"]["namespace"] = holder.namespace
        return body

    def _store(self, body):
        body["metadata"]["resourceVersion"] = str(next(self._versions))
        self._ledgers[body["metadata"]["name"]] = body
        return body


@pytest.fixture
def bench(request):
    return Bench(**getattr(request, "param", {}))
