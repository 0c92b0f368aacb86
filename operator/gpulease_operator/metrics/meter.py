"""What holders have had of the cards, times for how long."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpulease.model.account import cards_of
from gpulease.model.card import Card
from gpulease.model.cards import CARD
from gpulease.model.grant import Grant
from gpulease.model.ledger import Ledger
from gpulease.model.shares import POD
from gpulease.model.store import key_of
from gpulease.model.usage import CardState
from gpulease.rules.accounts import is_charged
from gpulease_operator.cluster import OperatorCluster

# A series that has stopped growing stays this long, so that Prometheus is sure to see its last value.
LINGER = 900.0


class Use(NamedTuple):
    """What card-seconds are added up by."""

    state: CardState
    namespace: str
    model: str
    workload: str = ""


@dataclass(slots=True)
class Total:
    """One series of a counter."""

    since: float
    grew_at: float
    seconds: float = 0.0


class Meter:
    """A ledger's version is added up when the next one comes, so no grant is too short to count.

    Teams are looked at only in `read`: to work out who borrows at every change would slow a burst down.
    """

    def __init__(self, cluster: OperatorCluster) -> None:
        self.started_at = self.read_at = cluster.clock()
        # The keys have the team's name too. Each use counts under its workload, and again under none.
        self.card_seconds: dict[tuple[Use, str], Total] = {}
        self.mib_seconds = defaultdict[str, float](float)  # by namespace
        self._cluster = cluster
        self._counted_until: dict[str, float] = {}  # by node
        self._unread = defaultdict[Use, float](float)
        self._workloads: dict[str, str] = {}  # by holder's UID, since a grant can outlast its pod
        cluster.ledgers.listen(self._ledger_changed)

    def read(self) -> None:
        """Brings the sums up to now."""
        standings, now = self._cluster.standings, self._cluster.clock()
        elapsed, self.read_at = max(now - self.read_at, 0), now
        for ledger in self._cluster.ledgers.values():
            self._count(ledger, now)
            for grant in filter(standings.is_borrowed, ledger.grants) if standings.active else ():
                for model, amount in cards_of(ledger, grant.devices):
                    self._add(CardState.BORROWED, grant, model, amount / CARD * elapsed)
        for use in list(self._unread):
            team = standings.team_of(use.namespace)
            name = team.name if team and team.uid else ""
            if total := self.card_seconds.get((use, name)):
                total.seconds, total.grew_at = total.seconds + self._unread.pop(use), now
            else:  # Prometheus sees no increase in a series' first value, so that is zero
                self.card_seconds[use, name] = Total(now, now)
        self._forget_the_departed(now)

    def _forget_the_departed(self, now: float) -> None:
        """Namespaces and workloads come and go, and their series must not pile up."""
        cluster = self._cluster
        self.card_seconds = {
            (use, team): total
            for (use, team), total in self.card_seconds.items()
            if now < total.grew_at + LINGER or (not use.workload and use.namespace in cluster.namespaces.items)
        }
        for namespace in self.mib_seconds.keys() - {use.namespace for use, _ in self.card_seconds}:
            del self.mib_seconds[namespace]
        holding = {grant.holder.uid for _, grant in cluster.bookings.values()}
        self._workloads = {uid: name for uid, name in self._workloads.items() if uid in holding}

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        now = self._cluster.clock()
        if old:
            self._count(old, now)
            del self._counted_until[old.name]
        if new:
            self._counted_until[new.name] = now
        if now > self.read_at + LINGER:  # nobody scrapes this replica
            self.read()

    def _count(self, ledger: Ledger, now: float) -> None:
        seconds = max(now - self._counted_until.get(ledger.name, now), 0)
        self._counted_until[ledger.name] = now
        for state, grant, card, mib in _uses(ledger):
            self._add(state, grant, card.model, mib / card.whole_mib * seconds)
            if state is CardState.GRANTED:
                self.mib_seconds[grant.holder.namespace] += mib * seconds

    def _add(self, state: CardState, grant: Grant, model: str, card_seconds: float) -> None:
        for workload in ("", self._workload_of(grant)):
            self._unread[Use(state, grant.holder.namespace, model, workload)] += card_seconds

    def _workload_of(self, grant: Grant) -> str:
        cluster, holder = self._cluster, grant.holder
        if known := self._workloads.get(holder.uid):
            return known
        pods = [cluster.pod(holder)] if holder.kind == POD else cluster.members[key_of(holder.namespace, holder.name)]
        if made_by := next((pod.workload for pod in pods if pod and pod.workload), ""):
            self._workloads[holder.uid] = made_by
        return made_by or f"{'Pod' if holder.kind == POD else 'Gang' if grant.gang else 'Reservation'}/{holder.name}"


def _uses(ledger: Ledger) -> Iterator[tuple[CardState, Grant, Card, int]]:
    """Each with its MiB."""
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
                        yield state, grant, card, int(mib)
