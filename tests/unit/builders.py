"""Ledgers, grants and requests for table tests. Sizes are GiB, and cards are named a, b, c and so on."""

from string import ascii_lowercase

from gpulease.model.ask import Ask, Purpose
from gpulease.model.card import Card
from gpulease.model.demands import Demands
from gpulease.model.gang import Member
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import LeaseStatus
from gpulease.model.ledger import Ledger
from gpulease.model.node import Node
from gpulease.model.nomination import Nomination
from gpulease.model.pod import Pod
from gpulease.model.quota import Quota, QuotaStatus
from gpulease.model.request import Request
from gpulease.model.shares import LEASE, POD, Holder, Share
from gpulease.model.store import key_of
from gpulease.model.stored import encode
from gpulease.planner.snapshot import Snapshot
from gpulease.planner.victims import Evictability, clear_cards, room_without
from gpulease.settings import Settings

GI = 1024
ZONE = "topology.kubernetes.io/zone"
HOST = "kubernetes.io/hostname"


def holder(name, kind=POD, namespace="team"):
    return Holder(kind, namespace, name, f"uid-{name}")


def shares(gib, on="a", compute=0):
    return tuple(Share(uuid, int(gib * GI), compute) for uuid in on)


def grant(name, gib, on="a", *, compute=0, namespace="team", **fields):
    return Grant(name, holder(name, namespace=namespace), shares(gib, on, compute), **fields)


def reservation(name, gib, on="a", **fields):
    return Grant(name, holder(name, LEASE), shares(gib, on), **fields)


def nomination(name, gib, on="a", *, priority=0, **fields):
    return Nomination(f"for-{name}", holder(name), shares(gib, on), priority, 0.0, **fields)


def ledger(cards_gib, *grants, **fields):
    cards = tuple(Card(ascii_lowercase[i], i, "A100", gib * GI, gib * GI) for i, gib in enumerate(cards_gib))
    return Ledger("node", "uid-node", 1, **{"cards": cards, "grants": grants} | fields)


def ask(gib=None, *, name="asker", priority=0, namespace="team", at=0.0, cpus=0, **request):
    asker, demands = holder(name, namespace=namespace), Demands((("cpu", cpus * 1000),) if cpus else ())
    return Ask(asker, (Member(asker, Request(memory_mib=gib and int(gib * GI), **request), demands),), priority, at)


def gang(size, gib=None, *, name="gang", priority=0, namespace="team", at=0.0, spec=None, **request):
    """Its members have the label `app: NAME`. `spec` is that of their pods."""
    labels, wanted = {"app": name}, Request(memory_mib=gib and int(gib * GI), **request)
    demands = Demands.from_json({"metadata": {"namespace": namespace, "labels": labels}, "spec": spec or {}})
    pods = (holder(f"{name}-{number}", namespace=namespace) for number in range(size))
    members = tuple(Member(member, wanted, demands, labels) for member in pods)
    return Ask(holder(name, LEASE, namespace), members, priority, at, purpose=Purpose.START_GANG)


def pod_body(name, *, annotations=None, labels=None, phase="Running", ready=True, version=1, node="node"):
    metadata = {"namespace": "team", "name": name, "uid": f"uid-{name}", "resourceVersion": str(version)}
    written = {"gpulease.io/memory": "1Gi", "grant.gpulease.io/id": name} | (annotations or {})
    return {
        "metadata": metadata | {"labels": labels or {}, "annotations": written},
        "spec": {"nodeName": node},
        "status": {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready)}]},
    }


def pod(name, **options):
    return Pod.from_json(pod_body(name, **options))


def lease(name="p", *, of_pod=True, status=None, version=1, **spec):
    """The lease of the pod of this name, or a reservation."""
    metadata = {"namespace": "team", "name": name, "uid": f"uid-{'lease-' * of_pod}{name}", "resourceVersion": version}
    spec = {"memory": "4Gi"} | spec | ({"podRef": {"name": name, "uid": f"uid-{name}"}} if of_pod else {})
    metadata["labels"] = {"gpulease.io/pod": name, "velero.io/exclude-from-backup": "true"} if of_pod else {}
    stored = encode(status) if isinstance(status, LeaseStatus) else status
    return Lease.from_json({"metadata": metadata, "spec": spec, "status": stored})


def node_body(name="node", *, ready=True, version=1, labels=None, taints=()):
    metadata = {"name": name, "resourceVersion": str(version), "labels": labels or {}}
    status = {"allocatable": {"gpulease.io/slot": "256"}, "conditions": [{"type": "Ready", "status": str(ready)}]}
    return {"metadata": metadata, "spec": {"taints": list(taints)}, "status": status}


def node(name="node", **options):
    return Node.from_json(node_body(name, **options))


def quota(gib=None, charges=None, name="quota", swept=True, **fields):
    limit = {} if gib is None else {"memory_mib": gib * GI}
    return Quota(name, namespace="team", status=QuotaStatus(charges=charges or {}, swept=swept), **limit | fields)


def ranks_of(scores):
    in_order = sorted(set(scores.values()))
    return {name: in_order.index(score) for name, score in scores.items()}


def cleared(asking, books, rules=None):
    """The victims that the planner would choose on this one node."""
    rules = rules or Evictability()
    return clear_cards(asking, books, room_without(asking, books, rules.leaving), rules)


def snapshot_of(*, now=0.0, settings=None, **objects):
    """A snapshot that holds these objects. Each keyword names a store, such as `ledgers` or `quotas`."""
    snapshot = Snapshot(settings or Settings(), lambda: now)
    for store, items in objects.items():
        for item in items:
            getattr(snapshot, store).put(key_of(getattr(item, "namespace", None), item.name), item)
    return snapshot
