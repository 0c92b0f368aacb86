"""What a drain would meet: budgets that would block it, and holders that would find no other room."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpulease.kube.api import BUDGETS, LEASES, LEDGERS, NODES, PODS
from gpulease.model.ask import Ask
from gpulease.model.budgets import Budget
from gpulease.model.demands import Demands
from gpulease.model.grant import Grant
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger, Scope
from gpulease.model.node import Node
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease.model.shares import POD
from gpulease.rules import booking
from gpulease.rules.disruption import objection
from gpulease.rules.parking import is_stalled
from gpulease_cli.bare_pods import pods_under
from gpulease_cli.maintenance import widened
from gpulease_cli.reading import if_allowed, load
from gpulease_cli.session import Session


async def forecast(session: Session, ledger: Ledger, scope: Scope, grants: Sequence[Grant]) -> dict[str, list[str]]:
    """Notes by grant id. Room is judged by GPUs, selectors, affinity and taints, for the largest first."""
    api, notes = session.api, {grant.id: list[str]() for grant in grants}
    listing = await if_allowed(api.list(PODS, labels=MANAGED_PODS, fields=f"spec.nodeName={ledger.name}"))
    budgets, leases = (
        await if_allowed(load(api, BUDGETS, Budget.from_json)),
        await if_allowed(load(api, LEASES, Lease.from_json)),
    )
    nodes = await if_allowed(load(api, NODES, Node.from_json))
    if listing is None or budgets is None or leases is None or nodes is None:
        session.terminal.warn("you may not read all pods, leases, budgets and nodes, so nothing is foreseen")
        return notes
    bodies, evicted = {body["metadata"]["uid"]: body for body in listing.items}, list[Pod]()
    books = {books.name: books for books in (await load(api, LEDGERS, Ledger.from_json)).values()}
    down = [grant for book in books.values() for grant in book.grants if is_stalled(grant)]
    covered = {budget.namespace for budget in budgets.values()} & {grant.holder.namespace for grant in grants}
    stalled = await pods_under(session, [grant for grant in down if grant.holder.namespace in covered])
    books[ledger.name] = replace(ledger, drain=widened(ledger.drain, scope))
    for grant in sorted(grants, key=lambda grant: -grant.memory_mib):
        body, lease = bodies.get(grant.holder.uid), leases.get(grant.holder.name, grant.holder.namespace)
        pod = Pod.from_json(body) if body else None
        if pod and (blocker := objection(pod, budgets.values(), stalled, evicted)):
            notes[grant.id].append(f"blocked: {blocker.rstrip('.')}")
        elif pod:
            evicted.append(pod)
        if grant.gang:
            notes[grant.id].append(f"all {grant.gang} members of the gang would stop")
        elif body and pod and pod.request and not grant.reservation:
            notes[grant.id] += _rehouse(Ask.of(pod.holder, pod.request), Demands.from_json(body), books, nodes.items)
        elif grant.holder.kind != POD and lease and lease.request:
            notes[grant.id] += _rehouse(Ask.of(lease.holder, lease.request), lease.demands, books, nodes.items)
        if pod and pod.is_bare:
            notes[grant.id].append("no controller would make it again, so it takes --force")
    return notes


def _rehouse(ask: Ask, demands: Demands, books: dict[str, Ledger], nodes: dict[str, Node]) -> list[str]:
    for name, ledger in sorted(books.items()):
        if (node := nodes.get(name)) and node.usable and demands.accept(node) and booking.fits_now(ask, ledger):
            books[name] = booking.book(ledger, ask, f"moved-{ask.holder.uid}", 0)
            return []
    return ["nowhere to go"]
