"""Controllers that run gangs, and what must hold of gangs, worked out again from the stored JSON."""

import asyncio
from collections import Counter

from gpulease.kube.api import BUDGETS, LEASES, LEDGERS, PODS, QUOTAS
from gpulease_webhook.gangs import admit_member
from gpulease_webhook.surroundings import Surroundings
from tests.simulation import books, teams
from tests.simulation.books import status
from tests.simulation.scheduler import offered_nodes

_REPLACEMENTS = 6


class Jobs:
    """Each replaces a pod that has failed or is being deleted, a few times over. Some gangs so end up incomplete."""

    def __init__(self, world, priorities):
        self._world, self._server, self._rng = world, world.server, world.rng
        self._priorities, self._left, self._templates = priorities, Counter(), {}
        self.replacing = True
        world.server.listeners.append(self._notice)

    def submit(self):
        rng, name = self._rng, f"job{self._server.version}"
        if sum(not books.deleted(pod) and bool(books.note(pod, "gang")) for pod in self._server.all(PODS)) > 8:
            return
        size, sizes = (
            rng.randint(2, 4),
            ({"memory": "2048Mi"}, {"memory": "4096Mi"}, {"memory": "6144Mi"}, {"gpus": "1"}),
        )
        usual, terms = rng.choice(sizes), {"ttl": "50s"} if rng.random() < 0.1 else {}
        wishes = [
            rng.choice((*sizes, {})) if rng.random() < 0.2 else usual for _ in range(size + (rng.random() < 0.15))
        ]
        labels = {"gpulease.io/managed": "true", "app": rng.choice(("server", "server", "batch", "web"))}
        container = {"name": "main", "resources": {"requests": {"cpu": rng.choice(("100m", "100m", "3"))}}}
        spec = {"containers": [container], "priority": rng.choice(self._priorities)}
        metadata = {"namespace": rng.choice(books.NAMESPACES), "labels": labels}
        metadata["ownerReferences"] = [{"kind": "Set", "name": name, "uid": name, "controller": True}]
        self._left[name] = _REPLACEMENTS
        for index, wish in enumerate(wishes):
            written = {"gang-size": str(size), **(wish and wish | terms)}
            annotations = {f"gpulease.io/{key}": value for key, value in written.items()}
            annotations["batch.kubernetes.io/job-completion-index"] = str(index)
            self._world.spawn(self._create({**metadata, "annotations": annotations}, spec))

    async def _create(self, metadata, spec):
        await self._world.pause(20)
        if self.replacing:
            name = f"{metadata['ownerReferences'][0]['name']}-{self._server.version}"
            named = {**metadata, "name": name, "annotations": dict(metadata["annotations"])}
            pod = {"kind": "Pod", "metadata": named, "spec": dict(spec)}
            admit_member(pod, self._world.settings, Surroundings(), {}, reads_markers=True)
            self._templates[books.uid(self._server.create(PODS, pod))] = metadata, spec

    def _notice(self, change):
        if change.resource == PODS and change.old and (books.deleted(change.new) or books.finished(change.new)):
            template = self._templates.pop(books.uid(change.old), None)
            if template and status(change.new).get("phase") != "Succeeded":
                self._left[name := template[0]["ownerReferences"][0]["name"]] -= 1
                if self._left[name] >= 0:
                    asyncio.get_running_loop().call_soon(self._world.spawn, self._create(*template))


class Checks:
    """After every write."""

    def __init__(self, world):
        self._world, self._places = world, {}  # every place that was ever committed, by id
        world.server.listeners.append(self._check)

    def _check(self, change):
        old, new, seen = change.old, change.new, self._world.seen
        if change.resource == LEASES and new and "gang" in new["spec"]:
            before = {place["id"]: place for place in books.places(old)}
            if books.places(new) and status(new)["grantId"] != status(old).get("grantId"):
                self._check_commit(new)
            for place in books.places(new):
                if place["id"] in before and place.get("podUID") not in (None, before[place["id"]].get("podUID")):
                    seen["members replaced"] += 1
            if status(new).get("phase") == "Revoking" != status(old).get("phase"):
                seen[f"gangs taken down: {status(new)['reason']}"] += 1
            if status(new).get("phase") == "Active" and status(old).get("phase") == "Revoking":
                self._world.fail("lease went back", f"the takedown of {books.name(new)} was undone")
        elif change.resource == PODS and old and new and books.note(new, "gang"):
            if new["spec"].get("nodeName") and not old["spec"].get("nodeName"):
                self._check_binding(new)
        elif change.resource == LEDGERS:
            grants = books.grants(new)
            for grant in grants.values():
                if "gang" in grants.get(grant.get("reservation"), ()) and books.park_state(grant) != "Awake":
                    self._world.fail("gang parked", grant["id"])

    def _check_commit(self, lease):
        places = books.places(lease)
        self._world.seen["gangs granted"] += 1
        self._world.seen["gangs granted across nodes"] += len({place["node"] for place in places}) > 1
        self._places |= {place["id"]: place for place in places}
        if len({place["podUID"] for place in places}) != status(lease)["gang"]["size"]:
            self._world.fail("gang granted in part", str(status(lease)))

    def _check_binding(self, pod):
        if (told := books.note(pod, "place")) == "none":
            self._world.seen["members let go"] += 1
            return
        place, inside = self._places.get(told, {}), books.note(pod, "reservation")
        self._world.seen["members without a GPU bound"] += not inside
        if place.get("node") != pod["spec"]["nodeName"] or inside != (told if "devices" in place else ""):
            self._world.fail("bound outside its place", f"{books.name(pod)} was told {told!r}")


def complaints(world):
    server, members = world.server, {}
    for pod in server.all(PODS):
        if books.in_gang(pod) and not books.finished(pod):
            members.setdefault((books.note(pod, "gang"), pod["metadata"]["namespace"]), []).append(pod)
    for key, pods in members.items():
        lease = server.find(LEASES, *key)
        bound = {(books.uid(pod), books.note(pod, "place")) for pod in pods if pod["spec"].get("nodeName")}
        if bound != {(place.get("podUID"), place["id"]) for place in books.places(lease)} or 0 < len(bound) < len(pods):
            yield "partial gang", f"{key} has {bound} of {len(pods)} bound, and its lease says {status(lease)}"
        elif not bound and status(lease).get("phase") != "Pending":
            yield "stale lease", f"{key} waits, and its lease says {status(lease)}"
        elif not bound and (how := _could_start(world, lease, pods)):
            yield "stuck gang", f"{key} could {how}: {status(lease)}"


def _could_start(world, lease, pods):
    """Only for members that are all alike, where counting is exact, and which no account can refuse."""
    server, pod, namespace = world.server, pods[0], lease["metadata"]["namespace"]
    wishes = {
        tuple(each["metadata"]["annotations"].get(f"gpulease.io/{k}") for k in ("memory", "gpus")) for each in pods
    }
    size, (memory, gpus) = int(books.note(pod, "gang-size")), next(iter(wishes))
    limited = any("limit" in each for each in teams.team_of(server, namespace)["spec"]["gpus"])
    if len(wishes) > 1 or len(pods) < size or not (memory or gpus) or limited or server.list(QUOTAS, namespace).items:
        return ""

    def seats(node, gives_way):
        ledger = server.find(LEDGERS, node)
        outer = (each for each in books.grants(ledger).values() if "reservation" not in each and not gives_way(each))
        others = (each for each in status(ledger).get("nominations", ()) if each["holder"]["uid"] != books.uid(lease))
        taken = sum(
            (Counter({d["uuid"]: d["memoryMiB"]}) for each in (*outer, *others) for d in each["devices"]), Counter()
        )
        taken.update(books.unaccounted(ledger))
        sizes = world.hosts[node].sizes.items()
        by_gpu = sum(max(mib - taken[uuid], 0) // (books.mib(memory) if memory else mib) for uuid, mib in sizes)
        there = (each for each in server.all(PODS) if each["spec"].get("nodeName") == node and not books.finished(each))
        return min(by_gpu, max(8000 - sum(map(_cpu, there)), 0) // _cpu(pod))

    def is_lower(grant):
        protected = server.list(BUDGETS, grant["holder"]["namespace"]).items or teams.is_foreign(
            server, grant, namespace
        )
        return world.settings.preemption and grant.get("priority", 0) < pod["spec"]["priority"] and not protected

    ways = ("start", lambda _: False), ("preempt", is_lower)
    return next((how for how, rule in ways if sum(seats(n, rule) for n in offered_nodes(server, None)) >= size), "")


def _cpu(pod):
    cpu = pod["spec"]["containers"][0].get("resources", {}).get("requests", {}).get("cpu", "0m")
    return int(cpu[:-1]) if cpu.endswith("m") else 1000 * int(cpu)
