"""Cordons and drains, which are the spec of a node's ledger."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from gpulease.kube.api import LEDGERS
from gpulease.kube.errors import Conflict
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger, Scope
from gpulease.model.names import Json
from gpulease.model.quantities import quoted
from gpulease.model.times import format_optional
from gpulease_cli.describe import card_trouble
from gpulease_cli.lookup import checked_name, did_you_mean
from gpulease_cli.reading import find, load
from gpulease_cli.session import Failure, Session
from gpulease_cli.words import counted, listed

_ATTEMPTS = 30


async def ledger_of(session: Session, node: str) -> Ledger:
    if body := await find(session.api, LEDGERS, checked_name(node.removeprefix("node/"))):
        return Ledger.from_json(body)
    advice = did_you_mean(node, list((await load(session.api, LEDGERS, Ledger.from_json)).items))
    raise Failure(f"there is no GPU node {node}; {advice or 'see `kubectl get gpuledgers`'}")


def scope_of(ledger: Ledger, typed: Sequence[str]) -> Scope:
    known = {name.lower(): card.uuid for card in ledger.cards for name in (str(card.index), card.uuid)}
    # A card that was taken out while cordoned must still be possible to name.
    known |= {uuid.lower(): uuid for uuid in ledger.cordon.gpus + ledger.drain.gpus}
    names = [name.strip() for text in typed for name in text.split(",")]
    for name in names:
        if name.lower() not in known:
            indexes = listed([str(card.index) for card in ledger.cards], 16) or "none"
            raise Failure(f"{ledger.name} has no GPU {quoted(name)}; give a UUID or an index (it has {indexes})")
    return Scope(node=not names, gpus=tuple(dict.fromkeys(known[name.lower()] for name in names)))


def scope_name(ledger: Ledger, scope: Scope) -> str:
    if scope.node:
        return ledger.name
    cards = [str(card.index) if (card := ledger.card(uuid)) else uuid for uuid in scope.gpus]
    return f"GPU {listed(cards, 16)} of {ledger.name}"


def widened(scope: Scope, more: Scope) -> Scope:
    """There is one deadline, and the newest command's wins: an old one must not cut a new drain short."""
    if scope.node or more.node:
        return Scope(node=True, deadline=more.deadline)
    return Scope(gpus=tuple(dict.fromkeys(scope.gpus + more.gpus)), deadline=more.deadline)


def narrowed(scope: Scope, less: Scope, ledger: Ledger) -> Scope:
    covered = dict.fromkeys([*scope.gpus, *(card.uuid for card in ledger.cards if scope.covers(card.uuid, ledger))])
    # A GPU that stayed would go on covering the instance that is taken out, so its other instances take its place.
    parents = {card.physical for card in ledger.cards if card.uuid in less.gpus}
    left = tuple(uuid for uuid in covered if not less.covers(uuid, ledger) and uuid not in parents)
    return Scope(gpus=left, deadline=scope.deadline) if left else Scope()


async def change_spec(
    session: Session,
    ledger: Ledger,
    edit: Callable[[Ledger], Ledger],
    check: Callable[[Ledger], Awaitable[None]] | None = None,
) -> Ledger:
    """Conditional on the version, so that two admins who cordon different cards both get theirs.

    `check` sees the very version that is changed, and can raise Failure.
    """
    for _ in range(_ATTEMPTS):
        wanted = edit(ledger)
        if wanted == ledger:
            return ledger
        if check:
            await check(ledger)
        spec = {
            "cordon": _patch_of(wanted.cordon),
            "drain": _patch_of(wanted.drain),
            "emptySince": format_optional(wanted.empty_since),
        }
        patch = {"metadata": {"resourceVersion": str(ledger.version)}, "spec": spec}
        try:
            return Ledger.from_json(await session.api.patch(LEDGERS, ledger.name, None, patch))
        except Conflict:
            ledger = await ledger_of(session, ledger.name)
    raise Failure(f"the ledger of {ledger.name} changed under {_ATTEMPTS} writes in a row; try again")


def _patch_of(scope: Scope) -> Json | None:
    if not scope.node and not scope.gpus:
        return None
    return {"node": scope.node or None, "gpus": list(scope.gpus) or None, "deadline": format_optional(scope.deadline)}


def state_of(ledger: Ledger) -> Json:
    cards = [
        {"index": card.index, "uuid": card.uuid, "state": card_trouble(ledger, card) or "open"} for card in ledger.cards
    ]
    return {"node": ledger.name, "gpus": cards}


def holders_in(ledger: Ledger, scope: Scope) -> list[Grant]:
    return [grant for grant in ledger.grants if any(scope.covers(share.uuid, ledger) for share in grant.devices)]


async def cordon(session: Session, node: str, gpus: Sequence[str]) -> None:
    before = await ledger_of(session, node)
    scope = scope_of(before, gpus)
    after = await change_spec(session, before, lambda ledger: replace(ledger, cordon=widened(ledger.cordon, scope)))
    name, staying = scope_name(after, scope), len(holders_in(after, scope))
    session.terminal.say(
        f"{name} was cordoned already." if after is before else f"Cordoned {name}.",
        f" It keeps its {counted(staying, 'holder')}; `drain` evicts them." if staying else "",
    )
    session.terminal.result(state_of(after))


async def uncordon(session: Session, node: str, gpus: Sequence[str]) -> None:
    before = await ledger_of(session, node)
    scope = scope_of(before, gpus)

    def reopened(ledger: Ledger) -> Ledger:
        cordon, drain = (narrowed(present, scope, ledger) for present in (ledger.cordon, ledger.drain))
        return replace(ledger, cordon=cordon, drain=drain, empty_since=None)

    after = await change_spec(session, before, reopened)
    name = scope_name(after, scope)
    session.terminal.say(f"{name} was not cordoned." if after is before else f"Uncordoned {name}.")
    session.terminal.result(state_of(after))
