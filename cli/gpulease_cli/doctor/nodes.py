"""Whether each GPU node can grant: its plugin, its cards, its self-test, and other plugins."""

from collections.abc import AsyncIterator, Iterator

from gpulease.kube.api import LEDGERS, NODES
from gpulease.model.card import SELF_TESTING, Card, Health
from gpulease.model.ledger import Ledger
from gpulease.model.names import ENABLED_LABEL
from gpulease.model.node import Node
from gpulease_cli.describe import card_trouble, holder_name
from gpulease_cli.doctor import self_tests
from gpulease_cli.doctor.finding import Finding, Status
from gpulease_cli.reading import load
from gpulease_cli.session import Session
from gpulease_cli.words import counted, listed, size

_PLUGIN_LOGS = "see the logs of the gpulease-device-plugin pod on that node"


async def check(session: Session) -> AsyncIterator[Finding]:
    nodes = await load(session.api, NODES, Node.from_json)
    ledgers = await load(session.api, LEDGERS, Ledger.from_json)
    enabled = [node for node in nodes.values() if node.labels.get(ENABLED_LABEL) == "true"]
    if not enabled:
        yield Finding("nodes", Status.FAULT, "no node has opted in", f"kubectl label node NODE {ENABLED_LABEL}=true")
        return
    enabled = [node for node in enabled if node.name not in ledgers.set_aside]  # the audit reports those
    books = {node.name: ledgers.get(node.name) or Ledger(node.name) for node in enabled}
    serving = [books[node.name] for node in enabled if node.usable and not node.cordoned]
    if cards := [card for ledger in serving for card in ledger.cards if ledger.accepts(card)]:
        memory = size(sum(card.memory_mib for card in cards))
        yield Finding("nodes", Status.OK, f"{counted(len(cards), 'GPU')} with {memory} open to grants")
    findings = [finding for node in enabled for finding in node_findings(node, books[node.name])]
    findings += [finding for ledger in serving for finding in self_tests.passes(ledger)]
    # Only the first few are printed, so faults come first and passes last.
    for finding in sorted(findings, key=lambda found: (found.status is not Status.FAULT, found.status is Status.OK)):
        yield finding


def node_findings(node: Node, ledger: Ledger) -> Iterator[Finding]:
    def fault(message: str, fix: str) -> Finding:
        return Finding("nodes", Status.FAULT, f"{node.name}: {message}", fix)

    if not node.ready:
        yield fault("the node is not Ready", f"kubectl describe node {node.name}")
    elif node.rival_resource:
        fix = "take the device plugin that offers it off this node; both would hand out the same cards"
        yield fault(f"it still advertises {node.rival_resource}, so it grants nothing", fix)
    elif not node.has_slots:
        yield fault("the device plugin has not registered with the kubelet", _PLUGIN_LOGS)
    elif ledger.closed == SELF_TESTING:
        yield Finding("nodes", Status.WARNING, f"{node.name}: {ledger.closed}")
    elif ledger.closed:
        yield fault(f"it grants nothing: {ledger.closed}", _PLUGIN_LOGS)
    elif not ledger.cards:
        yield fault("the device plugin has published no card", "run `gpulease device-plugin --probe` in its pod")
    else:
        if node.cordoned:
            yield Finding(
                "nodes", Status.WARNING, f"{node.name}: cordoned with kubectl", f"kubectl uncordon {node.name}"
            )
        yield from _card_findings(ledger)
        yield from self_tests.warnings(ledger)


def _card_findings(ledger: Ledger) -> Iterator[Finding]:
    indexes: dict[tuple[Status, str, str | None], list[str]] = {}
    for card in ledger.cards:
        if card.health in (Health.FAILED, Health.UNKNOWN):
            key = Status.FAULT, card_trouble(ledger, card), "check the card with nvidia-smi and dmesg"
            indexes.setdefault(key, []).append(str(card.index))
        elif trouble := card_trouble(ledger, card):
            indexes.setdefault((Status.WARNING, trouble, None), []).append(str(card.index))
        elif card.stray_mib:
            indexes.setdefault((Status.WARNING, *_stray_use(ledger, card)), []).append(str(card.index))
    for (status, trouble, fix), cards in indexes.items():
        yield Finding("nodes", status, f"{ledger.name}, GPU {listed(cards, 8)}: {trouble}", fix)


def _stray_use(ledger: Ledger, card: Card) -> tuple[str, str]:
    """Names only the pods whose own use the node has measured. Returns the trouble and the fix."""
    excess = {part.holder: part.memory_mib for part in card.excess}
    for grant in ledger.grants:
        for share in grant.devices if grant.over_since is not None else ():
            if share.uuid == card.uuid and (share.used_mib or 0) > share.memory_mib:
                excess.setdefault(grant.holder, (share.used_mib or 0) - share.memory_mib)
    if not excess:
        return f"{size(card.stray_mib)} is in use without a grant", "nvidia-smi names the process"
    pods = listed([f"{holder_name(holder)} ({size(mib)})" for holder, mib in excess.items()])
    return f"{size(card.stray_mib)} is in use beyond the grants, by {pods}", "give each a grant as large as its use"
