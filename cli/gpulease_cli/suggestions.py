"""Names for tab completion. A failure suggests nothing, since an error would garble the command line."""

import asyncio
from collections.abc import Awaitable, Callable

import click

from gpulease.kube.api import LEASES, LEDGERS, Resource
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease_cli.invocation import Invocation
from gpulease_cli.kubeconfig import read_contexts
from gpulease_cli.session import Session, opened

_NAMESPACES = Resource("", "v1", "namespaces", False)
_PATIENCE = 3


def suggest(kind: str, ctx: click.Context) -> list[str]:
    invocation = Invocation(*(ctx.params.get(name) for name in Invocation._fields))

    async def ask() -> list[str]:
        async with asyncio.timeout(_PATIENCE), opened(invocation) as session:
            return await _FINDERS[kind](session, ctx)

    try:
        found = list(read_contexts(invocation).namespaces) if kind == "contexts" else asyncio.run(ask())
    except Exception:
        return []
    return sorted({name for name in found if name.isprintable()})


async def _names(session: Session, resource: Resource) -> list[str]:
    return [body["metadata"]["name"] for body in (await session.api.list(resource)).items]


async def _holders(session: Session, _: click.Context) -> list[str]:
    return [Lease.from_json(body).holder.name for body in (await session.api.list(LEASES, session.namespace)).items]


async def _cards(session: Session, ctx: click.Context) -> list[str]:
    # While `--gpu` lacks its value, click leaves the arguments unparsed.
    cards = Ledger.from_json(await session.api.get(LEDGERS, ctx.params.get("node") or ctx.args[0])).cards
    return [name for card in cards for name in (str(card.index), card.uuid)]


_FINDERS: dict[str, Callable[[Session, click.Context], Awaitable[list[str]]]] = {
    "namespaces": lambda session, _: _names(session, _NAMESPACES),
    "nodes": lambda session, _: _names(session, LEDGERS),
    "holders": _holders,
    "cards": _cards,
}
