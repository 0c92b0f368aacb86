"""What holders have had of the cards, times for how long."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gpulease.model.account import cards_of
from gpulease.model.cards import CARD
from gpulease.model.ledger import Ledger
from gpulease.model.usage import CardState
from gpulease.rules.accounts import is_charged
from gpulease_operator.cluster import OperatorCluster


class Use(NamedTuple):
    """What card-seconds are added up by."""

    state: CardState
    namespace: str
    model: str


class Meter:
    """A ledger's version is added up when the next one comes, so no grant is too short to count.

    Teams are looked at only in `read`: to work out who borrows at every change would slow a burst down.
    """

    def __init__(self, cluster: OperatorCluster) -> None:
        self.started_at = self.read_at = cluster.clock()
        self.card_seconds: dict[tuple[Use, str], float] = {}  # with the team's name
        self.mib_seconds = defaultdict[str, float](float)  # by namespace
        self._cluster = cluster
        self._counted_until: dict[str, float] = {}  # by node
        self._unread = defaultdict[Use, float](float)
        cluster.ledgers.listen(self._ledger_changed)

    def read(self) -> None:
        """Brings the sums up to now."""
        standings, now = self._cluster.standings, self._cluster.clock()
        elapsed, self.read_at = max(now - self.read_at, 0), now
        for ledger in self._cluster.ledgers.values():
            self._count(ledger, now)
            for grant in filter(standings.is_borrowed, ledger.grants) if standings.active else ():
                for model, amount in cards_of(ledger, grant.devices):
                    self._unread[Use(CardState.BORROWED, grant.holder.namespace, model)] += amount / CARD * elapsed
        for use in list(self._unread):
            team = standings.team_of(use.namespace)
            name = team.name if team and team.uid else ""
            if (use, name) in self.card_seconds:
                self.card_seconds[use, name] += self._unread.pop(use)
            else:  # Prometheus sees no increase in a series' first value, so that is zero
                self.card_seconds[use, name] = 0

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        now = self._cluster.clock()
        if old:
            self._count(old, now)
            del self._counted_until[old.name]
        if new:
            self._counted_until[new.name] = now

    def _count(self, ledger: Ledger, now: float) -> None:
        seconds = max(now - self._counted_until.get(ledger.name, now), 0)
        self._counted_until[ledger.name] = now
        for use, mib, card_mib in _uses(ledger):
            self._unread[use] += mib / card_mib * seconds
            if use.state is CardState.GRANTED:
                self.mib_seconds[use.namespace] += mib * seconds


def _uses(ledger: Ledger) -> Iterator[tuple[Use, int, int]]:
    """Each with its MiB, and those of the card."""
    cards = {card.uuid: card for card in ledger.cards if card.whole_mib}
    for grant in filter(is_charged, ledger.grants):
        for share, entitled in zip(grant.devices, grant.entitled, strict=True):
            if card := cards.get(share.uuid):
                amounts = (
                    (CardState.GRANTED, share.memory_mib),
                    (CardState.USED, share.used_mib),
                    (CardState.IDLE, grant.quiet_since and share.memory_mib),
                    (CardState.PARKED, grant.vacated and entitled.memory_mib),
                )
                for state, mib in amounts:
                    if mib:
                        yield Use(state, grant.holder.namespace, card.model), int(mib), card.whole_mib
