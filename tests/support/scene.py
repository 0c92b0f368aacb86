"""One test's corner of the shared cluster: a namespace, and nodes that only its pods and reservations select."""

import contextlib
import itertools
import secrets
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from gpulease.kube.api import (
    BUDGETS,
    LEASES,
    LEDGERS,
    NAMESPACES,
    NODES,
    PODS,
    PRIORITY_CLASSES,
    QUOTAS,
    TEAMS,
    Resource,
)
from gpulease.kube.errors import Conflict, Forbidden, NotFound
from gpulease.model.names import API_VERSION, REQUEST_PREFIX
from gpulease.model.quantities import parse_memory
from gpulease_sandbox.client import SERVICE_ACCOUNTS
from gpulease_sandbox.follower import Follower
from gpulease_sandbox.nodes.description import PREFIX, PROBE_FAILED, CardSpec, node_object
from tests.support import audit
from tests.support.objects import HANDLES, Handle, annotations
from tests.support.waiting import eventually, eventually_equal

DEPLOYMENTS = Resource("apps", "v1", "deployments", True)
JOBS = Resource("batch", "v1", "jobs", True)
SCENE_LABEL = "test.gpulease.io/scene"

_WORKLOAD = (
    "start_delay",
    "ready_after",
    "run_for",
    "exit_code",
    "stop_delay",
    "uses",
    "idle",
    "utilisation",
    "park_fails",
)
_OWNERS = (DEPLOYMENTS, Resource("apps", "v1", "replicasets", True), Resource("apps", "v1", "statefulsets", True), JOBS)


def at_once(*actions):
    """Run them in threads that start together, and return their results in order."""
    barrier = threading.Barrier(len(actions))

    def run(action):
        barrier.wait()
        return action()

    with ThreadPoolExecutor(len(actions)) as pool:
        return list(pool.map(run, actions))


class Scene:
    def __init__(self, cluster):
        self.cluster, self.api = cluster, cluster.api
        self.id = f"t{secrets.token_hex(4)}"
        self.selector = {SCENE_LABEL: self.id}
        self.ledger_history = []  # every version of every ledger
        self.foreign = []  # other tools' objects, which go with the test
        self._overbookings = []
        self._counters = Counter()
        self._numbering = threading.Lock()
        self._namespaces = []
        self._classes = set()
        self._follower = Follower(self.api, LEDGERS, self._ledger_changed)
        self.namespace = self.new_namespace()

    def new_namespace(self, labels=None):
        """Another one, to give to the builders as `namespace`."""
        name = self._name(self.id)
        self.api.create(NAMESPACES, {"metadata": {"name": name, "labels": labels or {}}})
        self._namespaces.append(name)
        with contextlib.suppress(Conflict):  # sooner than its controller would
            self.api.create(SERVICE_ACCOUNTS, {"metadata": {"name": "default", "namespace": name}})
        return name

    def create(self, resource, body):
        if resource.namespaced and not body["metadata"].get("namespace"):
            body = body | {"metadata": body["metadata"] | {"namespace": self.namespace}}
        return self._handle(resource, self.api.create(resource, body))

    def node(self, *cards, model="A100", name=None, labels=None, taints=(), cpu=None, wait=True, **play):
        """A card is "8Gi" or ("T4", "16Gi") or a CardSpec. Returns once they are in the ledger."""
        cards = [(model, card) if isinstance(card, str) else card for card in cards]
        cards = [each if isinstance(each, CardSpec) else CardSpec(each[0], parse_memory(each[1]).mib) for each in cards]
        body = node_object(name or self._name(f"{self.id}-node"), cards, self.cluster.settings.slots)
        body["metadata"]["labels"] |= self.selector | (labels or {})
        body["metadata"]["annotations"] |= annotations(PREFIX, play)
        body["spec"] = {"taints": list(taints)}
        if cpu:
            body["status"]["allocatable"]["cpu"] = str(cpu)
        node = self.create(NODES, body)
        if wait and cards and not play.get("fault"):
            eventually_equal(lambda: sum("mig" not in each for each in node.cards), len(cards))
        elif wait and cards and play["fault"] == PROBE_FAILED:
            eventually(lambda: node.ledger.status.get("closed"), what="the ledger does not say that the probe failed")
        return node

    def pod_body(self, memory=None, *, name=None, namespace=None, labels=None, spec=None, **options):
        """`spec` adds to the pod's. The other options are:

        - `priority` (a number or a class's name), `on` (a node), `cpu`, and `annotations` to be taken as they are;
        - a workload's: start_delay, ready_after, run_for, exit_code, stop_delay, uses, idle;
        - all else is the request: gpus=2, models="T4", ttl="5s", yield_when_idle="1s", lease=reservation.name.
        """
        container = {"name": "main", "image": "none"}
        if cpu := options.pop("cpu", None):
            container["resources"] = {"requests": {"cpu": str(cpu)}}
        ours = {"containers": [container], "restartPolicy": "Never", "automountServiceAccountToken": False}
        ours |= self._placing(options.pop("on", None), options.pop("priority", None))
        written = options.pop("annotations", {})
        workload = {key: options.pop(key) for key in _WORKLOAD if key in options}
        request = options | ({} if memory is None else {"memory": memory})
        metadata = {"name": name or self._name("pod"), "namespace": namespace or self.namespace, "labels": labels or {}}
        metadata["annotations"] = annotations(REQUEST_PREFIX, request) | annotations(PREFIX, workload) | written
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": ours | (spec or {})}

    def pod(self, memory=None, **options):
        return self.create(PODS, self.pod_body(memory, **options))

    def pods(self, count, memory=None, **options):
        """Created at the same moment."""
        return at_once(*[lambda: self.pod(memory, **options)] * count)

    def running_pod(self, memory=None, **options):
        return self.pod(memory, **options).wait_running()

    def unscheduled_pods(self, count, memory=None, **options):
        """kube-scheduler finds no node for these and leaves them alone, so the test can call the extenders itself."""
        pods = self.pods(count, memory, spec={"nodeSelector": {SCENE_LABEL: "nowhere"}}, **options)
        return [pod.wait_unschedulable() for pod in pods]

    def unscheduled_pod(self, memory=None, **options):
        return self.unscheduled_pods(1, memory, **options)[0]

    def deployment(self, replicas, memory=None, **options):
        name = self._name("app")
        pod = self.pod_body(memory, **options)
        metadata = {"labels": pod["metadata"]["labels"] | {"app": name}, "annotations": pod["metadata"]["annotations"]}
        template = {"metadata": metadata, "spec": pod["spec"] | {"restartPolicy": "Always"}}
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
        return self.create(
            DEPLOYMENTS, {"metadata": {"name": name, "namespace": options.get("namespace")}, "spec": spec}
        )

    def job(self, size, memory=None, *, job=None, owner=None, **options):
        """An indexed Job whose pods are one gang. `job` adds to its spec, and `owner` are its annotations."""
        pod = self.pod_body(memory, **({} if owner else {"gang_size": size}) | options)
        metadata, template = pod["metadata"], {key: pod["metadata"][key] for key in ("labels", "annotations")}
        spec = {"completions": size, "parallelism": size, "completionMode": "Indexed", "backoffLimit": 100} | (
            job or {}
        )
        spec["template"] = {"metadata": template, "spec": pod["spec"]}
        made = self.create(
            JOBS, {"metadata": metadata | {"name": self._name("job"), "annotations": owner}, "spec": spec}
        )
        made.members = lambda: [pod for pod in self.find(PODS, f"job-name={made.name}") if not pod.told_to_stop]
        made.gang = eventually(made.members)[0].gang
        return made

    def gang(self, size, memory=None, **options):
        """Bare pods, created at the same moment."""
        return self.pods(size, memory, gang=self._name("gang"), gang_size=size, **options)

    def reservation(self, memory=None, *, name=None, namespace=None, priority=None, on=None, **spec):
        """`spec` is in the CRD's own spelling: gpus=2, ttl="5s", yieldWhenIdle="1s", models=["T4"]."""
        spec = self._placing(on, priority) | ({} if memory is None else {"memory": memory}) | spec
        metadata = {"name": name or self._name("reservation"), "namespace": namespace}
        return self.create(LEASES, {"apiVersion": API_VERSION, "kind": "GPULease", "metadata": metadata, "spec": spec})

    def quota(self, memory=None, *, leases=None, name=None, namespace=None, wait=True, **more):
        """Returns once the operator has swept it, since it admits nothing before."""
        spec = {key: value for key, value in (("memory", memory), ("leases", leases)) if value is not None} | more
        metadata = {"name": name or self._name("quota"), "namespace": namespace}
        quota = self.create(QUOTAS, {"apiVersion": API_VERSION, "kind": "GPUQuota", "metadata": metadata, "spec": spec})
        return quota.wait(lambda: quota.status.get("swept"), "was not swept") if wait else quota

    def team(self, *gpus, namespaces=None, name=None, **spec):
        """Each of `gpus` is an entry. Without `namespaces` it has a new one, which is its handle's `home`."""
        namespaces = [self.new_namespace()] if namespaces is None else namespaces
        metadata = {"name": name or self._name(f"{self.id}-team"), "labels": self.selector}
        spec = {"namespaces": namespaces, "gpus": list(gpus)} | spec
        team = self.create(TEAMS, {"apiVersion": API_VERSION, "kind": "GPUTeam", "metadata": metadata, "spec": spec})
        team.home, limited = next(iter(namespaces), None), any("limit" in each for each in gpus)
        return team.wait(lambda: "used" in team.status and team.status.get("swept", False) == limited, "has no status")

    def priority_class(self, value, preemption_policy="PreemptLowerPriority"):
        """Returns its name."""
        name = f"{self.id}-{value}-{preemption_policy.lower()}"
        if name not in self._classes:
            metadata = {"name": name, "labels": self.selector}
            body = {"metadata": metadata, "value": value, "preemptionPolicy": preemption_policy}
            with contextlib.suppress(Conflict):
                self.api.create(PRIORITY_CLASSES, body)
            eventually(lambda: self._admits_class(name), what=f"the API server admits no pod of the class {name}")
            self._classes.add(name)
        return name

    def budget(self, labels, *, protects, namespace=None, **spec):
        """A PodDisruptionBudget, such as minAvailable=1. Returns once it counts `protects` healthy pods."""
        metadata = {"name": self._name("budget"), "namespace": namespace}
        budget = self.create(BUDGETS, {"metadata": metadata, "spec": {"selector": {"matchLabels": labels}} | spec})
        counted = {"observedGeneration": 1, "currentHealthy": protects}
        return budget.wait(lambda: counted.items() <= budget.status.items(), f"does not count {protects} pods")

    def find(self, resource, labels=""):
        """Handles on what is in the scene's namespaces, such as the pods of a Deployment."""
        return [self._handle(resource, body) for body in self._items(resource, labels)]

    def assert_never_overbooked(self):
        """In any version of any ledger since the test began. Every test ends with this."""
        assert self._follower.alive
        assert not self._overbookings, "\n".join(self._overbookings)

    def assert_books_right(self):
        """No card was ever overbooked, and ledgers and quotas come to hold exactly the live holders."""
        __tracebackhide__ = True

        def leaks():
            nodes = {node["metadata"]["name"] for node in self.api.items(NODES, labels=f"{SCENE_LABEL}={self.id}")}
            ledgers = [ledger for ledger in self.api.items(LEDGERS) if ledger["metadata"]["name"] in nodes]
            return audit.leaks(ledgers, self._items(QUOTAS), self._items(PODS), self._items(LEASES))

        eventually_equal(leaks, [])
        self.assert_never_overbooked()

    def describe(self):
        kinds = "pods,gpuleases,gpuquotas,gputeams,events"
        tables = [self.cluster.kubectl("get", kinds, "-owide", "-n", name).stdout for name in self._namespaces]
        ledgers = [f"{each['metadata']['name']}: {each.get('status')}" for each in self.api.items(LEDGERS)]
        return "\n".join(tables + ledgers)

    def clean_up(self):
        """The namespaces stay, since deleting one costs the API server more than most tests do."""
        self._follower.stop()
        for node in self.api.items(NODES):
            with contextlib.suppress(NotFound):
                self._handle(NODES, node).play(kill_leftovers=True)
        # Nodes go first, or their agents would make the ledgers again.
        self.api.delete_all(NODES)
        for namespace, resource in itertools.product(self._namespaces, (*_OWNERS, PODS, LEASES, QUOTAS, BUDGETS)):
            self.api.delete_all(resource, namespace)
        for made in self.foreign:
            made.delete()
        self.api.delete_all(LEDGERS)
        self.api.delete_all(TEAMS)
        self.api.delete_all(PRIORITY_CLASSES, labels=f"{SCENE_LABEL}={self.id}")

    def _admits_class(self, name):
        """Admission reads classes from a cache, which lags."""
        with contextlib.suppress(Forbidden):
            return self.api.create(PODS, self.pod_body(name="probe", priority=name), dry_run=True)

    def _ledger_changed(self, old, new):
        if new:
            self.ledger_history.append(new)
            self._overbookings += audit.overbookings(new, old)

    def _placing(self, node, priority):
        host = {"kubernetes.io/hostname": node.get()["metadata"]["labels"]["kubernetes.io/hostname"]} if node else {}
        name = self.priority_class(priority) if isinstance(priority, int) else priority
        return {"nodeSelector": self.selector | host} | ({"priorityClassName": name} if name else {})

    def _handle(self, resource, body):
        return HANDLES.get(resource, Handle)(self.api, resource, body["metadata"])

    def _items(self, resource, labels=""):
        return [each for namespace in self._namespaces for each in self.api.items(resource, namespace, labels)]

    def _name(self, kind):
        with self._numbering:
            self._counters[kind] += 1
            return f"{kind}-{self._counters[kind]}"
