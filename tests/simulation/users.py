"""What users, admins and bad luck do to the cluster. Each seed draws its own mix, so that rare pairs meet often."""

import asyncio
import contextlib
from functools import partial

from gpulease.kube.api import BUDGETS, LEASES, LEDGERS, NODES, PODS, PRIORITY_CLASSES, QUOTAS, TEAMS
from gpulease.kube.api import NAMESPACES as NAMESPACE_OBJECTS
from gpulease.model.request import InvalidRequest
from gpulease.model.times import format_time
from gpulease_device_plugin.machine import Mode
from gpulease_webhook.leases import admit_update
from tests.simulation import books, moves
from tests.simulation.books import NAMESPACES
from tests.simulation.gangs import Jobs
from tests.simulation.loop import clock
from tests.simulation.server import copy

PRIORITIES = {"low": -10, "high": 10}
# Few names, so that they are used again.
POD_NAMES = tuple(f"pod{number}" for number in range(8))
RESERVATION_NAMES = ("desk", "bench")
FIRST_QUOTA = "first"  # there before any process starts, so no cache can be unaware of it


class Users:
    def __init__(self, world):
        self._world, self._server, self._rng = world, world.server, world.rng
        self._repairs = set()
        self._traits = {
            trait
            for trait in ("ttl", "priority", "yield", "choosy", "park", "teams", "gangs", "elastic", "moves")
            if self._rng.random() < 0.6 or trait == {"serving": "park"}.get(world.focus, world.focus)
        }
        optional = {
            self.reserve: 3, self.delete_pod: 4, self.force_delete_pod: 2, self.replace_pod: 2, self.renew: 4,
            self.delete_lease: 2, self.change_quota: 2, self.toggle_quota: 1, self.toggle_budget: 1,
            self.cordon_or_drain: 1, self.lose_node: 1, self.fail_card: 0.5, self.fail_probe: 0.5,
            self.delete_ledger: 0.5, self.kill_service: 2, self.burst: 2, self.overuse: 1, self.stop_api_server: 0.3,
            self.add_unknown_fields: 1, self.require_a_feature: 1,
            self.restore_reservation: 2, self.restore_etcd: 0.5, self.kubectl_cordon: 1, self.delete_with_finalizer: 1,
            self.deploy_idler: 2, self.resize: 6, self.upgrade_plugin: 2, self.keep_writing: 2,
        }  # fmt: skip
        if "park" in self._traits:
            optional |= {self.call_cuda: 6, self.order_parking: 3, self.run_short_of_ram: 0.5, self.open_notebook: 4}
            optional |= {self.deploy_replicas: 3, self.shift_load: 4}
        self._movers = moves.Controllers(world, self._create)
        if "moves" in self._traits:
            optional |= {self._movers.deploy: 6, self.empty_node: 1}
        if "elastic" in self._traits:
            optional |= {self.allocate: 8}
        if "teams" in self._traits:
            optional |= {self.deploy_server: 6, self.change_team: 0.5}
            self._form_teams()
        self._jobs = Jobs(world, (0, *PRIORITIES.values()))
        if "gangs" in self._traits:
            optional |= {self._jobs.submit: 8, self.hold_up_member: 2}
        scaled = {act: weight * self._rng.choice((0, 0, 1, 1, 4)) for act, weight in optional.items()}
        scaled |= {
            "park": {self.open_notebook: 16, self.call_cuda: 16, self.order_parking: 24},
            "serving": {self.open_notebook: 32, self.deploy_replicas: 16, self.shift_load: 64, self.call_cuda: 32},
            "elastic": {self.allocate: 48, self.open_notebook: 12},
            "moves": {self._movers.deploy: 24, self.empty_node: 3, self.ask_for_a_whole_card: 8, self.delete_pod: 12},
            "gangs": {self._jobs.submit: 24, self.delete_lease: 4},
        }.get(world.focus, {})
        self._mix = {self.create_pod: 12} | {act: weight for act, weight in scaled.items() if weight}
        self._inner_share = self._rng.choice((0.3, 0.7)) if self.reserve in self._mix else 0
        self._replacing = self._idlers_replaced = True
        self._restless = set()  # the UIDs of the objects whose owners write them before every write of the product's
        # These owners go on through the calm, so anything that they could hold off would never converge.
        self._restless_namespace = self._rng.choice((None, None, *NAMESPACES))
        world.server.before_update.append(self._write_first)
        world.server.listeners.append(self._replace_evicted)
        for name, value in PRIORITIES.items():
            self._server.create(PRIORITY_CLASSES, {"metadata": {"name": name}, "value": value})
        for namespace in NAMESPACES:
            if self._rng.random() < 0.6:
                self._create(QUOTAS, "GPUQuota", namespace, FIRST_QUOTA, self._limits())

    def _form_teams(self):
        """Green is with red, or in no team. The guarantees often add up to more than exists."""
        for name in NAMESPACES:
            self._server.create(NAMESPACE_OBJECTS, {"metadata": {"name": name, "labels": {"team": name}}})
        members = {"namespaces": self._rng.choice((["red"], ["red", "green"]))}
        for name, who in (("reds", members), ("blues", {"namespaceSelector": {"matchLabels": {"team": "blue"}}})):
            self._create(TEAMS, "GPUTeam", None, name, who | self._terms())

    def _terms(self):
        def entry():
            guaranteed = self._rng.choice((0, 0.5, 1, 1, 2))
            limit = {"limit": guaranteed + self._rng.choice((0, 0.5, 1))} if self._rng.random() < 0.4 else {}
            return {"guaranteed": guaranteed, **limit}

        by_model = [{"models": ["T4"], **entry()}] if self._rng.random() < 0.4 else []
        return {"gpus": [*by_model, entry()], "weight": self._rng.choice((1, 1, 3))}

    def change_team(self):
        team = self._any(TEAMS)
        self._server.replace(TEAMS, {**team, "spec": team["spec"] | self._terms()})

    def deploy_server(self, controller=None):
        """A Deployment that never idles, whose replacement is there as soon as it is evicted."""
        controller = controller or f"{self._rng.choice(NAMESPACES)}-{self._rng.choice(list(PRIORITIES))}"
        namespace, priority = controller.split("-")
        self._deploy(controller, namespace, "server", {}, {"priority": PRIORITIES[priority]})

    async def act_for(self, seconds):
        end = clock() + seconds
        while clock() < end:
            self._rng.choices(list(self._mix), list(self._mix.values()))[0]()
            await self._world.pause(12)

    async def repaired(self):
        """Two idle Deployments would go on taking turns, ever more slowly, so their pods are no longer replaced."""
        self._idlers_replaced = False
        while self._repairs:
            await asyncio.sleep(1)

    def delete_everything(self):
        self._replacing = self._jobs.replacing = self._movers.replacing = False
        for resource in (BUDGETS, PODS, LEASES):
            for body in self._server.all(resource):
                self._delete(resource, body)

    def create_pod(self, namespace=None, name=None):
        rng = self._rng
        namespace, name = namespace or rng.choice(NAMESPACES), name or rng.choice(POD_NAMES)
        if self._server.find(PODS, name, namespace):
            return
        wish, spec = self._wish(), {"containers": [{"name": "main"}], **self._node_selector()}
        if rng.random() < self._inner_share:
            wish = {
                "lease": rng.choice(RESERVATION_NAMES),
                **rng.choice(({}, {"memory": "2048Mi"}, {"memory": "4096Mi"})),
            }
        elif rng.random() < 0.1:
            wish["serial-start"] = "true"
        if "park" in self._traits and rng.random() < 0.6:
            wish["park"] = "true"
        if "elastic" in self._traits and "memory" in wish and rng.random() < 0.5:
            wish |= {"memory": "2048Mi", "max-memory": "100%"}
        if "priority" in self._traits:
            spec["priority"] = rng.choice((0, *PRIORITIES.values()))
            spec["preemptionPolicy"] = "Never" if rng.random() < 0.15 else "PreemptLowerPriority"
        if rng.random() < 0.15:
            spec["topologySpreadConstraints"] = [{"whenUnsatisfiable": "ScheduleAnyway"}]
        if rng.random() < 0.15:
            spec["terminationGracePeriodSeconds"] = 10**6
        annotations = {f"gpulease.io/{key}": str(value) for key, value in wish.items()}
        labels = {"gpulease.io/managed": "true", "app": rng.choice(("web", "batch"))}
        self._create(PODS, "Pod", namespace, name, spec, annotations=annotations, labels=labels)

    def deploy_idler(self, controller=None):
        """A Deployment whose pod never works. Two with room for one take turns."""
        controller = controller or self._rng.choice(("lab", "demo", "toy"))
        namespace = "blue" if controller == "toy" else "red"
        self._deploy(controller, namespace, "idler", {"gpulease.io/yield-when-idle": "10s"}, {})

    def _deploy(self, controller, namespace, app, annotations, spec):
        owners, pods = [{"uid": controller, "controller": True}], self._server.all(PODS)
        if not any(pod["metadata"].get("ownerReferences") == owners and not books.deleted(pod) for pod in pods):
            metadata = {
                "annotations": {"gpulease.io/memory": "6144Mi", **annotations},
                "labels": {"gpulease.io/managed": "true", "app": app},
                "ownerReferences": owners,
            }
            name, spec = f"{controller}-{self._server.version}", {"containers": [{"name": "main"}], **spec}
            self._create(PODS, "Pod", namespace, name, spec, **metadata)

    def hold_up_member(self):
        if pod := self._any(PODS, lambda pod: books.in_gang(pod) and not pod["spec"].get("nodeName")):
            uid, held = books.uid(pod), self._world.unbindable
            self._for_a_while("a missing volume", uid, partial(held.add, uid), partial(held.remove, uid))

    def open_notebook(self):
        name = self._rng.choice(POD_NAMES)
        if not self._server.find(PODS, name, "blue"):
            wish = {"memory": "6144Mi", "yield-when-idle": "10s", "park": "true"}
            if "elastic" in self._traits and self._rng.random() < 0.5:
                wish |= {"memory": "2048Mi", "max-memory": "8192Mi"}
            annotations = {f"gpulease.io/{key}": value for key, value in wish.items()}
            labels, spec = {"gpulease.io/managed": "true", "app": "idler"}, {"containers": [{"name": "main"}]}
            self._create(PODS, "Pod", "blue", name, spec, annotations=annotations, labels=labels)

    def deploy_replicas(self):
        """A Deployment of three servers that park."""
        controller = self._rng.choice(("chat", "draw"))
        owners = [{"kind": "ReplicaSet", "name": controller, "uid": controller, "controller": True}]
        wish = {"memory": "4096Mi", "yield-when-idle": "10s", "park": "true"}
        metadata = {
            "annotations": {f"gpulease.io/{key}": value for key, value in wish.items()},
            "labels": {"gpulease.io/managed": "true", "gpulease.io/serving": "true", "app": "idler"},
            "ownerReferences": owners,
        }
        present = sum(pod["metadata"].get("ownerReferences") == owners for pod in self._server.all(PODS))
        for _ in range(3 - present):
            name = f"{controller}-{self._server.version}"
            self._create(PODS, "Pod", "green", name, {"containers": [{"name": "main"}]}, **metadata)

    def shift_load(self):
        """Some of the pods that park begin to work, and the others stop."""
        for sandbox in self._any_host().sandboxes.values():
            if (
                sandbox.pod["metadata"]["labels"]["app"] == "idler"
                and "gpulease.io/park" in sandbox.pod["metadata"]["annotations"]
            ):
                sandbox.busy = self._rng.random() < 0.4

    def allocate(self):
        """Elastic pods take more or give some back, several at once."""
        for host in self._world.hosts.values():
            for sandbox in host.sandboxes.values():
                if sandbox.maxima and self._rng.random() < 0.5:
                    uuid, mib = self._rng.choice(list(sandbox.maxima)), self._rng.choice((500, 500, 3000, 5000, 8000))
                    self._world.spawn(host.change_use(sandbox, uuid, mib))

    def ask_for_a_whole_card(self):
        metadata = {"annotations": {"gpulease.io/gpus": "1"}, "labels": {"gpulease.io/managed": "true", "app": "batch"}}
        self._create(
            PODS, "Pod", "red", f"large-{self._server.version}", {"containers": [{"name": "main"}]}, **metadata
        )

    def empty_node(self):
        if ledger := self._any(LEDGERS):
            self._server.patch(LEDGERS, books.name(ledger), None, {"spec": {"emptySince": format_time(clock())}})

    def call_cuda(self):
        for sandbox in self._any_host().sandboxes.values():
            sandbox.calling |= sandbox.mode is not Mode.AWAKE and self._rng.random() < 0.7

    def order_parking(self):
        action = self._rng.choice(("Park", "Hold", "Wake", "Wake"))
        parked = action == "Wake" and self._any(LEASES, lambda lease: books.status(lease).get("phase") == "Parked")
        if lease := parked or self._any(LEASES, lambda each: "podRef" in each["spec"] and "node" in books.status(each)):
            order = {"action": action, "id": f"order-{self._server.version}"}
            self._server.replace(LEASES, {**lease, "spec": {**lease["spec"], "parking": order}})

    def run_short_of_ram(self):
        host = self._any_host()
        self._for_a_while("a shortage of RAM", host.name, *_switch(host.driver, "short_of_ram"))

    def _replace_evicted(self, change):
        if change.resource != PODS or not change.new or books.deleted(change.old) or not books.deleted(change.new):
            return
        if self._replacing and self._world.network.caller != "world":
            for owner in (each for each in change.new["metadata"].get("ownerReferences", ()) if "kind" not in each):
                self._world.seen["evicted pods replaced"] += 1
                deploy = self.deploy_server if "-" in owner["uid"] else self.deploy_idler
                if "-" in owner["uid"] or self._idlers_replaced:
                    asyncio.get_running_loop().call_soon(deploy, owner["uid"])

    def keep_writing(self):
        if body := self._any(self._rng.choice((PODS, LEASES))):
            uid = books.uid(body)
            self._for_a_while(
                "a loop of writes", uid, partial(self._restless.add, uid), partial(self._restless.remove, uid)
            )

    def _write_first(self, resource, stored):
        network = self._world.network
        if resource not in (PODS, LEASES) or (caller := network.caller) == "world":
            return
        is_granted_record = "podRef" in stored["spec"] and books.status(stored).get("phase") in (
            "Active",
            "Parked",
            "Revoking",
        )
        if books.uid(stored) in self._restless or (
            is_granted_record and stored["metadata"]["namespace"] == self._restless_namespace
        ):
            self._world.seen["writes that an owner got in before"] += 1
            network.caller = "world"
            self._server.touch(resource, stored)
            network.caller = caller

    def burst(self):
        for _ in range(4):
            self.create_pod()

    def reserve(self, namespace=None, name=None):
        namespace, name = namespace or self._rng.choice(NAMESPACES), name or self._rng.choice(RESERVATION_NAMES)
        if self._server.find(LEASES, name, namespace):
            return
        spec = self._wish() | self._node_selector()
        if "yield-when-idle" in spec:
            spec["yieldWhenIdle"] = spec.pop("yield-when-idle")
        if "models" in spec:
            spec["models"] = [spec["models"]]
        if "priority" in self._traits and self._rng.random() < 0.6:
            spec["priorityClassName"] = self._rng.choice(list(PRIORITIES))
        self._create(LEASES, "GPULease", namespace, name, spec)

    def delete_pod(self, grace=None):
        if pod := self._any(PODS):
            self._delete(PODS, pod, grace)
        return pod

    def force_delete_pod(self):
        return self.delete_pod(grace=0)

    def replace_pod(self):
        if pod := self.force_delete_pod():
            self.create_pod(pod["metadata"]["namespace"], pod["metadata"]["name"])

    def delete_lease(self):
        if lease := self._any(LEASES, self._rng.choice((bool, lambda lease: "podRef" not in lease["spec"]))):
            self._delete(LEASES, lease)
            if _is_reservation(lease) and self._rng.random() < 0.5:
                self.reserve(lease["metadata"]["namespace"], lease["metadata"]["name"])

    def delete_with_finalizer(self):
        if lease := self._any(LEASES, lambda lease: "podRef" not in lease["spec"] and not books.deleted(lease)):
            lease["metadata"]["finalizers"] = ["somebody"]  # nothing of the product's reads it
            remove = partial(self._server.remove, LEASES, lease)
            self._for_a_while("a finalizer", books.uid(lease), partial(self._delete, LEASES, lease), remove)

    def restore_reservation(self):
        """It comes back with a new UID and no status, before or after its node's ledger, if that was lost too."""
        lease = self._any(LEASES, lambda lease: _is_reservation(lease) and not books.deleted(lease))
        if lease is None:
            return
        metadata = lease["metadata"]

        def come_back():
            if not self._server.find(LEASES, metadata["name"], metadata["namespace"]):
                kept = {key: metadata[key] for key in ("labels", "annotations") if key in metadata}
                spec = {key: value for key, value in lease["spec"].items() if key not in ("renewTime", "resizeTime")}
                self._create(LEASES, "GPULease", metadata["namespace"], metadata["name"], spec, **kept)

        ledger = self._server.find(LEDGERS, books.status(lease).get("node"))
        if ledger and self._rng.random() < 0.6:
            self._delete(LEDGERS, ledger)
            self._for_a_while("a restore", books.uid(lease), partial(self._delete, LEASES, lease), come_back)
        else:
            self._delete(LEASES, lease)
            come_back()

    def restore_etcd(self):
        self._world.trace("world", "etcd is restored")
        self._world.seen["restores of etcd"] += 1
        self._world.network.restore_etcd()

    def kubectl_cordon(self):
        name = self._any_host().name

        def set_unschedulable(value):
            if self._server.find(NODES, name):
                self._server.patch(NODES, name, None, {"spec": {"unschedulable": value}})

        self._for_a_while("kubectl cordon", name, partial(set_unschedulable, True), partial(set_unschedulable, False))

    def renew(self):
        if old := self._any(
            LEASES, lambda lease: "ttl" in lease["spec"] and books.status(lease).get("phase") in ("Active", "Parked")
        ):
            lease = copy(old)
            lease["spec"]["renewTime"] = format_time(clock())
            with contextlib.suppress(InvalidRequest):
                admit_update(lease, old, clock())
                self._server.replace(LEASES, lease)
                self._world.seen["renewals"] += 1

    def resize(self):
        if old := self._any(LEASES, lambda lease: books.status(lease).get("phase") in ("Active", "Parked")):
            lease, sizes = copy(old), ("1024Mi", "2048Mi", "4096Mi", "6144Mi", "8192Mi", "75%")
            ttl = self._rng.random() < 0.15
            lease["spec"] |= {"ttl": self._rng.choice(("15s", "40s"))} if ttl else {"memory": self._rng.choice(sizes)}
            with contextlib.suppress(InvalidRequest):
                admit_update(lease, old, clock())
                self._server.replace(LEASES, lease)

    def change_quota(self):
        if quota := self._any(QUOTAS):
            self._server.replace(QUOTAS, {**quota, "spec": self._limits()})

    def toggle_quota(self):
        self._toggle(QUOTAS, "GPUQuota", self._rng.choice(NAMESPACES), "extra", self._limits())

    def toggle_budget(self):
        namespace = self._rng.choice(NAMESPACES)
        if self._toggle(
            BUDGETS, "PodDisruptionBudget", namespace, "web", {"selector": {"matchLabels": {"app": "web"}}}
        ):
            state = {"disruptionsAllowed": 0, "observedGeneration": 1}
            self._server.patch(BUDGETS, "web", namespace, {"status": state}, "status")

    def cordon_or_drain(self):
        host, key = self._any_host(), self._rng.choice(("cordon", "drain", "drain"))
        scope = self._rng.choice(({"node": True}, {"gpus": [self._rng.choice(list(host.sizes))]}))
        if key == "drain" and self._rng.random() < 0.5:
            scope["deadline"] = format_time(clock() + 10)

        def set_scope(value):
            if ledger := self._server.find(LEDGERS, host.name):
                self._server.replace(LEDGERS, {**ledger, "spec": {key: value} if value else {}})

        self._for_a_while(key, host.name, lambda: set_scope(scope), lambda: set_scope(None))

    def lose_node(self):
        host = self._any_host()
        if host.online:
            self._repairs.add(("offline", host.name))
            host.set_online(False)
            self._world.trace("world", f"{host.name} goes offline")
            self._world.spawn(self._outage(host))

    def fail_card(self):
        host = self._any_host()
        uuid = self._rng.choice(list(host.sizes))
        self._for_a_while("failed card", host.name, lambda: host.failed_cards.add(uuid), host.failed_cards.clear)

    def fail_probe(self):
        host = self._any_host()
        self._for_a_while("failed probe", host.name, *_switch(host, "probe_fails"))

    def overuse(self):
        host = self._any_host()
        stray = {self._rng.choice(list(host.sizes)): {self._rng.choice((None, *host.sandboxes)): 3000}}
        self._for_a_while("overuse", host.name, lambda: host.stray_use.update(stray), host.stray_use.clear)

    def stop_api_server(self):
        self._for_a_while("outage", "the API server", *_switch(self._world.network, "down"))

    def delete_ledger(self):
        if ledger := self._any(LEDGERS):
            self._delete(LEDGERS, ledger)

    def add_unknown_fields(self):
        """As a later build would, in a status and in each entry of its lists."""
        resource = self._rng.choice((LEDGERS, LEASES, QUOTAS))
        if body := self._any(resource, books.status):
            status = copy(body["status"])
            for each in books.parts(status).values():
                each["later"] = True
            self._server.replace(resource, {**body, "status": status}, "status")
            self._world.seen["objects given unknown fields"] += 1

    def require_a_feature(self):
        resource = self._rng.choice((LEDGERS, LEASES, QUOTAS))
        if (body := self._any(resource, books.status)) is None:
            return
        name, namespace = body["metadata"]["name"], body["metadata"].get("namespace")

        def require(features):
            if (live := self._server.find(resource, name, namespace)) and books.uid(live) == books.uid(body):
                self._server.patch(resource, name, namespace, {"status": {"requires": features}}, "status")
                self._world.seen["objects set aside"] += bool(features)

        self._for_a_while("a later feature", books.name(body), lambda: require(["later"]), lambda: require(None))

    def kill_service(self):
        self._rng.choice(self._world.services).kill()

    def upgrade_plugin(self):
        """It comes back with another build of the library, which it must test among the pods that are there."""
        host = self._any_host()
        host.agent.kill()
        host.tester.build = f"build-{self._server.version}"

    async def _outage(self, host):
        """The node controller marks the node. Sometimes an admin deletes it, and then the pod collector its pods."""
        await self._world.pause(15)
        host.report(ready=False)
        await asyncio.sleep(self._rng.uniform(0, 60))
        if self._rng.random() < 0.4:
            self._server.delete(NODES, host.name)
            await asyncio.sleep(self._rng.uniform(0, 40))
            for pod in self._server.list(PODS, fields=f"spec.nodeName={host.name}").items:
                self._delete(PODS, pod, grace=0)
            await asyncio.sleep(self._rng.uniform(0, 80))
        self._world.trace("world", f"{host.name} is back")
        host.set_online(True)
        host.report(ready=True)
        self._repairs.remove(("offline", host.name))

    def _for_a_while(self, what, where, begin, end):
        def repair():
            self._world.trace("world", f"{what} on {where} ends")
            end()
            self._repairs.remove((what, where))

        if (what, where) not in self._repairs:
            self._repairs.add((what, where))
            self._world.trace("world", f"{what} on {where}")
            begin()
            asyncio.get_running_loop().call_later(self._rng.uniform(0, 45), repair)

    def _wish(self):
        rng = self._rng
        sizes = [{"memory": memory} for memory in ("2048Mi", "4096Mi", "6144Mi", "6144Mi", "10240Mi", "50%")]
        wish = dict(rng.choice((*sizes, {"gpus": 1}, {"gpus": 2, "memory": "4096Mi"})))
        options = {
            "ttl": {"ttl": rng.choice(("10s", "25s", "50s"))},
            "yield": {"yield-when-idle": "10s"},
            "choosy": rng.choice(({"compute": 60}, {"models": rng.choice(("T4", "A10"))}, {"policy": "spread"})),
        }
        for trait, option in options.items():
            if trait in self._traits and rng.random() < 0.35:
                wish |= option
        return wish

    def _node_selector(self):
        pinned = "choosy" in self._traits and self._rng.random() < 0.2
        return {"nodeSelector": {"host": self._any_host().name}} if pinned else {}

    def _limits(self):
        memory, leases = {"memory": f"{self._rng.choice((6, 8, 16, 24)) * 1024}Mi"}, {"leases": self._rng.randint(1, 4)}
        return self._rng.choice((memory, memory, leases, memory | leases)) | {"preemptWithin": self._rng.random() < 0.5}

    def _any(self, resource, wanted=bool):
        candidates = list(filter(wanted, self._server.all(resource)))
        return self._rng.choice(candidates) if candidates else None

    def _any_host(self):
        return self._rng.choice(list(self._world.hosts.values()))

    def _create(self, resource, kind, namespace, name, spec, **metadata):
        metadata |= {"namespace": namespace, "name": name}
        return self._server.create(resource, {"kind": kind, "metadata": metadata, "spec": spec})

    def _delete(self, resource, body, grace=None):
        self._server.delete(resource, body["metadata"]["name"], body["metadata"].get("namespace"), grace=grace)

    def _toggle(self, resource, kind, namespace, name, spec):
        if body := self._server.find(resource, name, namespace):
            return self._delete(resource, body)
        return self._create(resource, kind, namespace, name, spec)


def _is_reservation(lease):
    return not {"podRef", "gang"} & lease["spec"].keys()


def _switch(owner, flag):
    return lambda: setattr(owner, flag, True), lambda: setattr(owner, flag, False)
