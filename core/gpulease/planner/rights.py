"""The right of return: on each card, a parked pod must fit beside the grants that would not give way to its wake.

Nothing is stored for it. Any process can tell from the ledgers and the accounts which pods have the right.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.model.account import Account, Cost, headroom_of
from gpulease.model.ask import Ask, Right
from gpulease.model.cards import Cards, added
from gpulease.model.grant import Grant, ParkState
from gpulease.model.ledger import Ledger
from gpulease.model.names import PARK_FEATURE
from gpulease.model.pod import Pod, same_pod
from gpulease.model.store import Store
from gpulease.model.times import Clock
from gpulease.planner.standings import Standings
from gpulease.planner.victims import Standing, displacement_reason
from gpulease.rules import placement
from gpulease.rules.parking import last_worked
from gpulease.rules.room import left_beside, room_of
from gpulease.settings import Settings


class _Ranked(NamedTuple):
    """A grant, with the rank that it has or that its wake would have."""

    grant: Grant
    team: str
    guaranteed: bool

    def outranks(self, other: "_Ranked") -> bool:
        """Inside a team only the priority counts."""
        if self.team != other.team and self.guaranteed != other.guaranteed:
            return self.guaranteed
        return self.grant.priority > other.grant.priority

    def standing_for(self, rival: "_Ranked") -> Standing:
        if self.team == rival.team:
            return Standing.OWN
        return Standing.GUARANTEED if self.guaranteed else Standing.BORROWED


class Rights:
    """Knows which parked pods have the right, and which of those rights bind a request."""

    def __init__(
        self,
        ledgers: Store[Ledger],
        pods: Store[Pod],
        standings: Standings,
        accounts_of: Callable[[str], Sequence[Account]],
        settings: Settings,
        clock: Clock,
    ) -> None:
        self.nodes: set[str] = set()  # those with a pod that is parked
        self._ledgers, self._pods, self._standings, self._accounts_of = ledgers, pods, standings, accounts_of
        self._settings, self._clock = settings, clock
        self._parked_in: dict[str, dict[str, tuple[Ledger, Grant]]] = {}  # by namespace, then grant id
        self._admitted: dict[str, dict[str, bool]] = {}  # what `_admitted_in` has worked out, by namespace
        self._admitted_at = 0
        ledgers.listen(self._ledger_changed)
        standings.on_new_terms.append(self.reconsider)

    def reconsider(self, *_changes: object) -> None:
        """Call it when an account has changed."""
        self._admitted = {}

    def held_on(self, ledger: Ledger) -> dict[str, bool]:
        """The ids of the grants that have the right here, each with whether its wake is guaranteed."""
        return {sleeper.grant.id: sleeper.guaranteed for sleeper in self._sleepers(ledger)}

    def against(self, ask: Ask, ledger: Ledger) -> tuple[Right, ...]:
        """The rights that the request must leave room for: those that it neither outranks nor would give way to.

        A wake is bound by none. Its pod was let in beside them, and two wakes could otherwise keep each other out.
        """
        if ask.wakes or ask.request.lease or not (sleepers := list(self._sleepers(ledger))):
            return ()
        rival = self._as_granted(ask, ledger)
        binding = (
            sleeper
            for sleeper in sleepers
            if sleeper.grant.holder != ask.holder and not (rival.outranks(sleeper) or self._gives_way(rival, sleeper))
        )
        return tuple(self._right_of(sleeper, sleepers, ledger) for sleeper in binding)

    def _sleepers(self, ledger: Ledger) -> Iterator[_Ranked]:
        """An idle pod counts too, since it is parked as soon as somebody takes its room."""
        now = self._clock()
        for grant in ledger.grants:
            may_be_parked = (
                grant.parking and grant.parks and (grant.has_yielded or grant.park_state is not ParkState.AWAKE)
            )
            if not (may_be_parked and self._may_return(ledger, grant, now)):
                continue
            # A live read can be ahead of the cache. A pod that it alone shows as parked was charged a moment ago.
            if grant.memory_mib or grant.id not in self._parked_in.get(grant.holder.namespace, ()):
                yield self._ranked(grant)
            elif (guaranteed := self._admitted_in(grant.holder.namespace).get(grant.id)) is not None:
                yield _Ranked(grant, self._team_name(grant), guaranteed)

    def _may_return(self, ledger: Ledger, grant: Grant, now: float) -> bool:
        """Whether it has the right, as far as its accounts admit."""
        pod = same_pod(self._pods.get(grant.holder.name, grant.holder.namespace), grant.holder)
        has_left = pod.leaving if pod else self._pods.complete
        if has_left or grant.parking is None or grant.parking.held:
            return False
        fits_alone = all(
            (card := ledger.card(share.uuid)) and share.memory_mib <= card.memory_mib for share in grant.entitled
        )
        return fits_alone and now < last_worked(grant, now) + self._settings.return_for

    def _admitted_in(self, namespace: str) -> dict[str, bool]:
        """The parked grants of the namespace's team that their accounts admit, and whether each is guaranteed.

        They are counted as if all woke, the most recently used first. Parking would otherwise hold cards for free.
        """
        now = self._clock()
        if int(now) != self._admitted_at:
            self._admitted, self._admitted_at = {}, int(now)
        if namespace in self._admitted:
            return self._admitted[namespace]
        team = self._standings.team_of(namespace)
        namespaces = self._standings.members(team) if team and team.uid else [namespace]
        parked = {grant_id: found for name in namespaces for grant_id, found in self._parked_in.get(name, {}).items()}
        # The charge of a pod that has just been parked is not refunded yet.
        left = {
            name: headroom_of(account.refunded(parked) for account in self._accounts_of(name)) for name in namespaces
        }
        admitted: dict[str, bool] = {}
        guaranteed_cards: Cards = ()
        for ledger, grant in sorted(parked.values(), key=lambda found: (-last_worked(found[1], now), found[1].id)):
            own, cost = grant.holder.namespace, Cost.of(ledger, grant.entitled, leases=0)
            limit = left[own].limit
            if (
                self._may_return(ledger, grant, now)
                and cost.memory_mib <= left[own].memory_mib
                and (limit is None or limit.admits(cost.cards))
            ):
                left = {name: room.less(cost if name == own else Cost(cards=cost.cards)) for name, room in left.items()}
                spare = (
                    self._standings.position(team).spare(grant.priority, ()) if team and team.has_guarantee else None
                )
                admitted[grant.id] = spare is not None and spare.less(guaranteed_cards).admits(cost.cards)
                guaranteed_cards = added([guaranteed_cards, cost.cards]) if admitted[grant.id] else guaranteed_cards
        self._admitted |= dict.fromkeys([namespace, *namespaces], admitted)
        return admitted

    def _right_of(self, sleeper: _Ranked, sleepers: Sequence[_Ranked], ledger: Ledger) -> Right:
        own, uuids = sleeper.grant, {share.uuid for share in sleeper.grant.devices}
        awake = (self._ranked(grant) for grant in ledger.outer_grants if grant.memory_mib)
        parked_equals = (other for other in sleepers if not other.grant.memory_mib and not other.outranks(sleeper))
        blockers = [
            other
            for other in (*awake, *parked_equals)
            if other.grant is not own and other.grant.shares_a_card_with(own) and not self._gives_way(other, sleeper)
        ]

        def beside(some: Sequence[_Ranked]) -> Right:
            # To park a blocker frees nothing for good, so those that park are counted whether or not they are awake.
            returning = (share for other in some if other.grant.parks for share in other.grant.entitled)
            shares = (*own.entitled, *(share for share in returning if share.uuid in uuids))
            return Right(own.holder, shares, frozenset(other.grant.id for other in some if not other.grant.parks))

        right = beside(blockers)
        if all(min(amounts) >= 0 for amounts in left_beside(ledger, right).values()):
            return right
        # A higher rank has its room. What is left may be used, as long as it fits again once that has gone.
        return beside([other for other in blockers if not other.outranks(sleeper)])

    def _gives_way(self, holder: _Ranked, sleeper: _Ranked) -> bool:
        """Whether the sleeper's wake could have the holder's room, even if the holder never stopped working."""
        own, working = sleeper.grant, replace(holder.grant, idle_since=None)
        if not (self._settings.preemption and own.parking and own.parking.may_preempt):
            return False
        wake = Ask(own.holder, (), own.priority, guaranteed=sleeper.guaranteed)
        return displacement_reason(wake, working, holder.standing_for(sleeper), turn_is_over=working.parks) is not None

    def _as_granted(self, ask: Ask, ledger: Ledger) -> _Ranked:
        """What the request would be on this node once it had its grant."""
        own = next((grant for grant in ledger.grants if grant.holder == ask.holder), None) if ask.grows else None
        if own:
            return self._ranked(own)
        grant = ask.grant("", (), 0)
        if PARK_FEATURE not in ledger.features:
            grant = replace(grant, parking=None)
        spare = None if ask.is_gang else self._standings.spare(ask)
        costs = placement.possible_costs(ask.request, room_of(ledger)) if spare else ()
        return _Ranked(grant, self._team_name(grant), ask.guaranteed or bool(spare and any(map(spare.admits, costs))))

    def _ranked(self, grant: Grant) -> _Ranked:
        return _Ranked(grant, self._team_name(grant), self._standings.is_guaranteed(grant))

    def _team_name(self, grant: Grant) -> str:
        return team.name if (team := self._standings.team_of(grant.holder.namespace)) else ""

    def _ledger_changed(self, old: Ledger | None, new: Ledger | None) -> None:
        self.reconsider()
        if old and old.parked:
            self.nodes.discard(old.name)
            for grant in (grant for grant in old.grants if grant.is_off_card):
                del self._parked_in[grant.holder.namespace][grant.id]
                if not self._parked_in[grant.holder.namespace]:
                    del self._parked_in[grant.holder.namespace]
        if new and new.parked:
            self.nodes.add(new.name)
            for grant in (grant for grant in new.grants if grant.is_off_card):
                self._parked_in.setdefault(grant.holder.namespace, {})[grant.id] = new, grant
