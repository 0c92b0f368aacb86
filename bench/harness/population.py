"""A large, busy cluster, written straight to the API server: scheduling it would take far longer."""

import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from bench.harness.contenders import GpuLease
from bench.harness.rig import CARD_MIB, CARDS_PER_NODE, NAMESPACE, Rig, progress
from gpulease.kube.api import LEDGERS, NODES, PODS, Resource
from gpulease.model.card import Card
from gpulease.model.grant import Grant
from gpulease.model.grant_annotations import to_annotations
from gpulease.model.ledger import Ledger
from gpulease.model.names import API_VERSION, MANAGED_LABEL, REQUEST_PREFIX, Json
from gpulease.model.shares import POD, Holder, Share
from gpulease_sandbox.nodes import description

_MODELS = ("A100-80GB", "H100-80GB")
_WEBHOOKS = Resource("admissionregistration.k8s.io", "v1", "mutatingwebhookconfigurations", False)


def populate(rig: Rig, nodes: list[str], grants_per_node: int, rng: random.Random, *, with_pods: bool) -> None:
    def admitted() -> Json:
        return rig.api.create(PODS, GpuLease(rig, 1).pod("probe"), dry_run=True)

    def webhook_acts() -> bool:
        return MANAGED_LABEL in admitted()["metadata"].get("labels", {})

    template = admitted() if with_pods else None
    ledgers = [_random_ledger(node, grants_per_node, rng) for node in nodes]
    # The webhook would refuse pods that are already bound.
    webhooks = rig.api.get(_WEBHOOKS, "gpulease")["webhooks"]
    rig.api.patch(_WEBHOOKS, "gpulease", None, {"webhooks": None})
    rig.wait(lambda: not webhook_acts(), "the webhook stayed on")
    with ThreadPoolExecutor(4) as pool:
        for done, _ in enumerate(pool.map(lambda ledger: _publish(rig, ledger, template), ledgers)):
            if done % 500 == 0:
                progress(f"Writing node {done + 1} of {len(nodes)}")
    rig.api.patch(_WEBHOOKS, "gpulease", None, {"webhooks": webhooks})
    rig.wait(webhook_acts, "the webhook stayed off")


def _random_ledger(node: str, grant_count: int, rng: random.Random) -> Ledger:
    """Every card holds a grant, so a request for all of a node's cards fits nowhere at first."""
    model = rng.choice(_MODELS)
    cards = tuple(Card(description.card_uuid(node, n), n, model, CARD_MIB, CARD_MIB) for n in range(CARDS_PER_NODE))
    largest = CARD_MIB // -(-grant_count // CARDS_PER_NODE)
    grants = []
    for number in range(grant_count):
        holder = Holder(POD, NAMESPACE, f"{node}-pod-{number}", str(uuid.UUID(int=rng.getrandbits(128))))
        share = Share(cards[number % CARDS_PER_NODE].uuid, rng.randrange(256, largest + 1, 256))
        grants.append(Grant(f"{rng.getrandbits(64):016x}", holder, (share,), granted_at=time.time()))
    return Ledger(node, cards=cards, grants=tuple(grants))


def _publish(rig: Rig, ledger: Ledger, template: Json | None) -> None:
    cards = [description.CardSpec(card.model, card.memory_mib) for card in ledger.cards]
    rig.api.create(NODES, description.node_object(ledger.name, cards, slots=256))
    if template:
        ledger = replace(ledger, grants=tuple(_with_pod(rig, grant, ledger, template) for grant in ledger.grants))
    empty = {"apiVersion": API_VERSION, "kind": "GPULedger", "metadata": {"name": ledger.name}, "spec": {}}
    created = Ledger.from_json(rig.api.create(LEDGERS, empty))
    rig.api.replace(LEDGERS, Ledger.to_json(replace(ledger, uid=created.uid, version=created.version)), "status")


def _with_pod(rig: Rig, grant: Grant, ledger: Ledger, template: Json) -> Grant:
    notes = to_annotations(grant, ledger, "", 0, False)
    annotations = {key: value for key, value in notes["annotations"].items() if value}
    metadata = {
        "name": grant.holder.name,
        "namespace": NAMESPACE,
        "labels": template["metadata"]["labels"] | notes["labels"],
        "annotations": annotations | {REQUEST_PREFIX + "memory": f"{grant.memory_mib}Mi"},
    }
    pod = rig.api.create(PODS, {"metadata": metadata, "spec": template["spec"] | {"nodeName": ledger.name}})
    return replace(grant, holder=replace(grant.holder, uid=pod["metadata"]["uid"]))
