"""What the browser is sent: one page of `top`'s picture or of `report`'s waste, filtered here so that it is small."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.names import Json
from gpulease_cli.report.waste import WasteReport, verdict_of, waste_of
from gpulease_cli.session import Session
from gpulease_cli.terminal import plain
from gpulease_cli.top.order import in_order
from gpulease_cli.top.picture import (
    CardPicture,
    Drawn,
    HolderPicture,
    NodePicture,
    closed_cards,
    picture_of,
    scope_note,
)
from gpulease_cli.view import View
from gpulease_cli.words import counted

Tab = Literal["cards", "queue", "teams", "waste"]
_PER_PAGE = {"cards": 24, "queue": 50, "teams": 24, "waste": 50}
_STATES: dict[str, Callable[[NodePicture, CardPicture], object]] = {
    "free": lambda node, card: card.free_mib,
    "idle": lambda node, card: any(holder.idle_since for holder in card.holders),
    "parked": lambda node, card: any(holder.parked_at for holder in card.holders),
    "borrowed": lambda node, card: any(holder.borrowed for holder in card.holders),
    "closed": lambda node, card: node.closed or card.closed,
}


class Query(Struct, frozen=True):
    """The part of a link after its `?`."""

    q: str = ""
    namespace: str = ""
    team: str = ""
    model: str = ""
    state: str = ""
    sort: str = ""
    page: int = 1

    def finds(self, *texts: str | None) -> bool:
        """Every word must be in one of the texts."""
        if not self.q:
            return True
        text = " ".join(filter(None, texts)).casefold()
        return all(word in text for word in self.q.casefold().split())

    def owns(self, namespace: str, team: str | None) -> bool:
        return self.namespace in ("", namespace) and self.team in ("", team)


class Pages:
    """The cluster at one moment. Each part is worked out once, when a page first needs it."""

    def __init__(self, session: Session, view: View, drawn: Drawn, min_age: int) -> None:
        self.picture = picture_of(view, drawn=drawn)
        self._session, self._view, self._min_age, self._standings = session, view, min_age, view.snapshot.standings

    @cached_property
    def waste(self) -> WasteReport:
        return waste_of(self._view, self._session.hint, time.time(), self._min_age)

    @cached_property
    def overview(self) -> Json:
        picture = self.picture
        cards = [card for node in picture.nodes for card in node.gpus]
        holders = [holder for card in cards for holder in card.holders]
        return {
            "namespace": picture.namespace,
            "wholeCards": picture.whole_cards,
            "scope": scope_note(picture),
            "closed": closed_cards(picture),
            "readsTeams": self._view.teams is not None,
            "nodes": len(picture.nodes),
            "cards": len(cards),
            "memoryMiB": sum(card.memory_mib or 0 for card in cards),
            "bookedMiB": sum(card.booked_mib for card in cards),
            "usedMiB": sum(card.used_mib or 0 for card in cards),
            "spareMiB": self.waste.spare_mib,
            "judged": self.waste.judged,
            "verdict": verdict_of(self.waste, self._min_age),
            "waiting": len(picture.queue),
            "parked": len({(holder.namespace, holder.name) for holder in holders if holder.parked_at}),
            "namespaces": _choices(row.namespace for part in (holders, picture.queue) for row in part),
            "teams": _choices([*(team.name for team in picture.teams), *(holder.team for holder in holders)]),
            "models": _choices(card.model for card in cards),
        }

    def page(self, tab: Tab, query: Query) -> Json:
        finders = {"cards": self._nodes, "queue": self._queue, "teams": self._teams, "waste": self._waste}
        found = finders[tab](query)
        shared = Query(query.q, query.namespace, query.team)  # the other filters stay behind with their view
        others = [other for other, find in finders.items() if query.q and not found and other != tab and find(shared)]
        size = _PER_PAGE[tab]
        pages = max(math.ceil(len(found) / size), 1)
        page = min(max(query.page, 1), pages)
        items = plain(found[(page - 1) * size : page * size])
        quotas = [quota for quota in self.picture.quotas if tab == "teams" and self._shows(quota.namespace, query)]
        paging = {"total": len(found), "page": page, "pages": pages}
        return {"overview": self.overview, "items": items, "quotas": plain(quotas), "elsewhere": others} | paging

    def _nodes(self, query: Query) -> Sequence[Any]:
        def shows(node: NodePicture, card: CardPicture) -> bool:
            if query.model not in ("", card.model) or (query.state in _STATES and not _STATES[query.state](node, card)):
                return False
            own = node.name, card.model, card.uuid
            if not (query.namespace or query.team) and query.finds(*own):
                return True
            return any(
                query.owns(holder.namespace, holder.team) and query.finds(*own, _name(holder))
                for holder in card.holders
            )

        narrowed = ((node, [card for card in node.gpus if shows(node, card)]) for node in self.picture.nodes)
        # A node whose plugin has read no card is worth seeing too.
        unfiltered = not (query.model or query.namespace or query.team) and query.state in ("", "closed")
        nodes = [
            replace(node, gpus=cards)
            for node, cards in narrowed
            if cards or (not node.gpus and unfiltered and query.finds(node.name))
        ]
        titles = {node.name: _cards_title(node) for node in self.picture.nodes}
        ordered = in_order(replace(self.picture, nodes=nodes), query.sort).nodes
        return [{"node": node, "title": titles[node.name]} for node in ordered]

    def _queue(self, query: Query) -> Sequence[Any]:
        return [
            {"place": place, "waiter": waiter}
            for place, waiter in enumerate(self.picture.queue, 1)
            if query.owns(waiter.namespace, self._team_of(waiter.namespace))
            and query.finds(f"{waiter.namespace}/{waiter.name}", waiter.reason, waiter.request, *waiter.members or ())
        ]

    def _teams(self, query: Query) -> Sequence[Any]:
        own = self._team_of(query.namespace) if query.namespace else None
        return [
            {"team": replace(team, holders=[]), "holders": len(team.holders)}
            for team in self.picture.teams
            if query.team in ("", team.name) and (not query.namespace or own == team.name) and query.finds(team.name)
        ]

    def _waste(self, query: Query) -> Sequence[Any]:
        return [
            workload
            for workload in self.waste.workloads
            if query.owns(workload.namespace, workload.team)
            and query.finds(f"{workload.namespace}/{workload.workload}", workload.team)
        ]

    def _shows(self, namespace: str, query: Query) -> bool:
        return query.owns(namespace, self._team_of(namespace)) and query.finds(namespace)

    def _team_of(self, namespace: str) -> str | None:
        """A user who may not read teams knows of one only from the leases."""
        if team := self._standings.team_of(namespace):
            return team.name
        return next(iter(self.overview["teams"]), None) if self.picture.namespace else None


def _cards_title(node: NodePicture) -> str:
    """Describes all of a node's cards, whichever a filter shows."""
    models = {card.model for card in node.gpus}
    model = models.pop() if len(models) == 1 else None
    return f"{len(node.gpus)} \N{MULTIPLICATION SIGN} {model}" if model else counted(len(node.gpus), "card")


def _name(holder: HolderPicture) -> str:
    return f"{holder.namespace}/{holder.name}"


def _choices(values: Iterable[str | None]) -> list[str]:
    return sorted(filter(None, set(values)))
