"""Finds the seats that cost a request the fewest victims. It evicts nobody: that is the operator's job."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpulease.model.account import Headroom
from gpulease.model.ask import Ask
from gpulease.model.gang import Member
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Reason
from gpulease.model.request import Policy, Request
from gpulease.planner import victims
from gpulease.planner.answers import FitsAfter, Relocation, Steps
from gpulease.planner.full_accounts import free_seats, has_displaceable_holders, make_room_in_accounts
from gpulease.planner.options import Option, Options
from gpulease.planner.replacements import Replacements
from gpulease.planner.seating import Seat, Seating, Site, by_node, cost_of_seats, hardest_first, seat_all
from gpulease.planner.sites import Sites
from gpulease.planner.snapshot import Snapshot
from gpulease.planner.victims import Cleared, Evictability, Shortage, loses_no_work
from gpulease.rules import placement
from gpulease.rules.accounts import is_charged, refund_for
from gpulease.rules.disruption import objection
from gpulease.rules.room import room_of

_SHORT_IN_AN_ACCOUNT = (Reason.WAITING_FOR_QUOTA, Reason.WAITING_FOR_TEAM_LIMIT)
# A full account counts too, since victims that are charged to it make room in it.
_SHORT = (Reason.WAITING_FOR_MEMORY, Reason.WAITING_FOR_COMPUTE, *_SHORT_IN_AN_ACCOUNT)


def make_room(snapshot: Snapshot, ask: Ask, offered: Sequence[str], refused: Reason) -> Steps[FitsAfter | None]:
    """Looks for victims on the cards first, and then in the request's accounts. A move is preferred to lost work."""
    left = snapshot.headroom_for_nominating(ask)
    nodes = _nodes_to_search(snapshot, ask, offered, refused, left)
    made = yield from _make_room_on(snapshot, ask, offered, nodes, left)
    if made and all(loses_no_work(grant) for grants in made.victims.values() for grant in grants):
        return made
    if made := (yield from _make_room_by_moves(snapshot, ask, offered, refused, left)) or made:
        return made
    if refused not in _SHORT_IN_AN_ACCOUNT or ask.is_gang or not has_displaceable_holders(snapshot, ask):
        return None
    choices = free_seats(snapshot, ask, offered)
    unbounded = Headroom(guarantee=left.guarantee)
    if not choices and (made := (yield from _make_room_on(snapshot, ask, offered, offered, unbounded))):
        choices = [made]
    return make_room_in_accounts(snapshot, ask, choices)


def _make_room_by_moves(
    snapshot: Snapshot, ask: Ask, offered: Sequence[str], refused: Reason, left: Headroom
) -> Steps[FitsAfter | None]:
    """A held allocation cannot wait for a pod to stop, and a replacement moves nobody in its turn."""
    may_move = (
        ask.may_preempt and snapshot.settings.preemption and not (ask.after_yield or ask.holds_a_call or ask.move)
    )
    if not (may_move and snapshot.moves.movable_on and snapshot.loads.need()):
        return None
    replacements = Replacements(snapshot)
    if ask.wakes and (own := _own_move(snapshot, ask, offered, replacements)):
        return own
    if not _is_enough_free_in_all(snapshot, ask):
        return None
    with_movable = sorted(snapshot.moves.movable_on.keys() & snapshot.ledgers.items.keys())
    offered_set = set(offered)
    if ask.is_gang:
        nodes = list(offered) if refused in (*_SHORT, Reason.UNSCHEDULABLE) else []
    else:
        nodes = [node for node in with_movable if node in offered_set] if refused in _SHORT else []
        others = [node for node in with_movable if node not in offered_set]
        nodes += [] if ask.grows else _short_of_resources(snapshot, ask, others, offered)
    return (yield from _Search(snapshot, ask, offered, nodes, left, replacements).run()) if nodes else None


def _is_enough_free_in_all(snapshot: Snapshot, ask: Ask) -> bool:
    """Moves gather free memory and add none, so on a cluster that is too full this spares the whole search."""
    ledgers = snapshot.ledgers.values()
    smallest_mib = min((card.memory_mib for ledger in ledgers for card in ledger.cards if card.memory_mib), default=0)
    missing_mib = sum(
        (request.gpus or 1) * (request.memory_mib or smallest_mib * request.whole)
        for request in (member.request for member in ask.members)
        if request and not request.mib_by_card
    )
    for ledger in ledgers:
        missing_mib -= sum(card.memory_mib for card in ledger.cards)
        for grant in ledger.outer_grants:
            pod = snapshot.pod(grant.holder)
            missing_mib += grant.memory_mib if pod and not (pod.leaving or loses_no_work(grant)) else 0
        if missing_mib <= 0:
            return True
    return False


def _own_move(snapshot: Snapshot, ask: Ask, offered: Sequence[str], replacements: Replacements) -> FitsAfter | None:
    """A movable pod whose wake has waited a turn is itself moved."""
    ledgers = filter(None, map(snapshot.ledgers.get, offered))
    own = [(ledger, grant) for ledger in ledgers for grant in ledger.grants if grant.holder == ask.holder]
    is_overdue = snapshot.clock() >= ask.created_at + snapshot.settings.parking_turn
    if not (own and is_overdue) or snapshot.moves.obstacle(own[0][1]):
        return None
    # The API server counts it as available, so its budget must allow one more, however long it has been down.
    pod = snapshot.pod(ask.holder)
    is_protected = pod is None or objection(
        pod, snapshot.budgets_in[pod.namespace], snapshot.holders.stalled_in(pod.namespace)
    )
    moves = [] if is_protected else replacements.seat(own)
    return FitsAfter(ask, [], {}, moves=moves) if moves else None


def _nodes_to_search(
    snapshot: Snapshot, ask: Ask, offered: Sequence[str], refused: Reason, left: Headroom
) -> list[str]:
    """Returns the nodes on which somebody could give way to the request, the most promising first."""
    if ask.grows:
        return list(offered) if refused in _SHORT else []
    promising = snapshot.holders.nodes_worth_searching(ask, may_reclaim=_may_reclaim(snapshot, ask, offered, left))
    if ask.is_gang:
        # Its other members may need free room on any node.
        hopeful = promising and snapshot.loads.known and refused in (*_SHORT, Reason.UNSCHEDULABLE)
        return list(offered) if hopeful else []
    offered_set = set(offered) if promising else set()
    nodes = [node for node in promising if node in offered_set] if refused in _SHORT else []
    return nodes + _short_of_resources(snapshot, ask, [node for node in promising if node not in offered_set], offered)


def _may_reclaim(snapshot: Snapshot, ask: Ask, offered: Sequence[str], left: Headroom) -> bool:
    if left.guarantee is None or ask.after_yield:
        return False
    # The node that it needs may not be among the offered ones, and then the search itself checks the guarantee.
    has_other_nodes = ask.members[0].demands.takes_resources and len(offered) < len(snapshot.ledgers.items)
    return has_other_nodes or any(map(left.guarantees, snapshot.rooms.possible_costs(ask, offered)))


def _short_of_resources(snapshot: Snapshot, ask: Ask, others: Sequence[str], offered: Sequence[str]) -> list[str]:
    """Returns the nodes that kube-scheduler has refused a pod only for lack of CPU or RAM.

    Victims would die in vain on a node that it refuses for a reason which the planner does not know.
    """
    member = ask.members[0]
    if not member.demands.takes_resources or member.demands.claims_devices:
        return []
    accepted = [node for node in others if (known := snapshot.nodes.get(node)) and member.demands.accept(known)]
    if not accepted or not snapshot.loads.need():
        return []
    sites = Sites(snapshot, ask)
    if not sites.volumes_are_ready(member):
        return []

    def is_allowed(site: Site) -> bool:
        return not sites.neighbours or sites.neighbours.allow(member, site.node.name)

    # With no node offered, one that would do by our books shows that those are behind or incomplete.
    if not offered and any(site.takes(member) and is_allowed(site) for site in sites.now(snapshot.ledgers.items)):
        return []
    return [site.node.name for site in sites.now(accepted) if not site.takes(member) and is_allowed(site)]


def _make_room_on(
    snapshot: Snapshot, ask: Ask, offered: Sequence[str], nodes: Sequence[str], left: Headroom
) -> Steps[FitsAfter | None]:
    """Inside its team's guarantee a request may also reclaim, so it is tried at both ranks."""
    ranks = [replace(ask, guaranteed=True), ask] if left.guarantee and not ask.after_yield else [ask]
    found: list[tuple[tuple[object, ...], FitsAfter]] = []
    for ranked in ranks if nodes else ():
        search = _Search(snapshot, ranked, offered, nodes, left)
        if made := (yield from search.run()):
            found.append((search.cost(made), made))
    return min(found, key=lambda pair: pair[0])[1] if found else None


class _Search:
    """One search at one rank. A victim that was chosen for one member counts as leaving for the next."""

    def __init__(
        self,
        snapshot: Snapshot,
        ask: Ask,
        offered: Sequence[str],
        nodes: Sequence[str],
        left: Headroom,
        replacements: Replacements | None = None,
    ) -> None:
        """With `replacements`, those who would lose work give way only by being moved."""
        self._replacements = replacements
        self._snapshot, self._ask, self._nodes, self._left = snapshot, ask, nodes, left
        self._sites = Sites(snapshot, ask, offered)
        sample = not (ask.is_gang or replacements)
        self._options = Options(nodes, self._find, self._is_affordable, self._sites.neighbours, sample=sample)
        self._rules: dict[str, Evictability] = {}  # by node
        self._victims: list[str] = []  # their `Grant.unit`, in the order of their choice
        self._spent = Counter[str]()  # evictions, by disruption budget

    def run(self) -> Steps[FitsAfter | None]:
        for member in hardest_first(self._ask.members, self._sites.accepting(self._nodes)):
            if (option := (yield from self._options.take_cheapest(member))) is None:
                return None
            self._note_victims(option)
        # It will be seated as any request is, so that must find the room before anybody is stopped for it.
        used = by_node(self._options.seats)
        sites = [self._sites.without(node, self._gone(node)) for node in used]
        left = self._refunded(used, self._victims)
        budget = left.within_guarantee if self._ask.guaranteed else left
        if not (seats := seat_all(self._ask.members, sites, budget, neighbours=self._sites.neighbours)):
            return None
        self._spare_needless_victims(seats)
        return self._answer(seats, budget)

    def cost(self, made: FitsAfter) -> tuple[object, ...]:
        chosen = [grant for grants in made.victims.values() for grant in grants]
        return victims.joined(self._rules[node] for node in made.victims).cost(chosen)

    def _find(self, member: Member, node: str) -> Iterator[Option]:
        if member.kind not in self._sites.kinds_on(node):
            return
        taken, ledger = self._options.taken_on(node), self._sites.ledger(node)
        site = self._sites.without(node, self._gone(node)).less(taken)
        if member.request is None or ledger is None:
            if site.takes(member):
                yield Option((0, []), Seat(member, node))
            return
        rules = self._rules_now(ledger)
        shortages = list(self._resource_shortages(member, site, ledger))
        for request in self._choices_of_cards(member.request, ledger):
            ask = self._sites.ask_on(ledger).with_request(request)
            if cleared := victims.clear_cards(ask, ledger, site.room, rules, shortages):
                cost = self._crowding(node, cleared), rules.cost(cleared.victims)
                yield Option(cost, Seat.on(site.room, member, cleared.devices), cleared.victims)

    @property
    def _balances(self) -> bool:
        return self._ask.request.park and self._ask.request.policy is Policy.SPREAD

    def _crowding(self, node: str, cleared: Cleared) -> tuple[bool, int]:
        """A pod that parks takes the least oversubscribed cards, among those where only idle pods are parked for it."""
        stops_work = not all(grant.parks and grant.has_yielded for grant in cleared.victims)
        if not self._balances or stops_work:
            return True, 0
        needs = {share.uuid: share.memory_mib for share in cleared.devices}
        cards = (card for card in self._snapshot.rooms.of(self._ask, [node])[0].cards if card.uuid in needs)
        return False, -sum(placement.spare_mib(card.free_mib - needs[card.uuid], card) for card in cards)

    def _resource_shortages(self, member: Member, site: Site, ledger: Ledger) -> Iterator[Shortage]:
        for name, need in member.demands.amounts:
            if need > site.free[name]:
                freed_by = Counter[str]()
                for grant in ledger.outer_grants:
                    freed_by[grant.unit] += self._sites.freed_by(ledger, grant, name)
                yield Shortage(need - site.free[name], freed_by)

    def _choices_of_cards(self, request: Request, ledger: Ledger) -> Iterator[Request]:
        """The request, and then the same on fewer cards, since it may be refused the first, or prefer others."""
        left = self._left
        if self._ask.guaranteed:
            # A wake's cards are given, and may each take another amount.
            count = 1 if self._ask.grows else request.gpus or 1
            cards = room_of(ledger).all_cards
            request = _avoiding(
                request,
                (card.uuid for card in cards if not left.guarantees(placement.cost_of(request, [card] * count))),
            )
        yield request
        if (self._balances or self._replacements) and (request.gpus or 1) == 1:
            for own in ledger.cards:
                yield _avoiding(request, (card.uuid for card in ledger.cards if card is not own))
        if left.budget_mib < math.inf and not request.memory_mib:
            for size in sorted({card.memory_mib for card in ledger.cards}, reverse=True)[1:]:
                yield _avoiding(request, (card.uuid for card in ledger.cards if card.memory_mib > size))
        if left.limit and len(models := sorted({card.model for card in ledger.cards})) > 1:
            for model in models:
                yield _avoiding(request, (card.uuid for card in ledger.cards if card.model != model))

    def _rules_at_start(self, ledger: Ledger) -> Evictability:
        if ledger.name not in self._rules:
            rules = self._snapshot.holders.evictability(ledger, self._ask)
            self._rules[ledger.name] = (
                self._with_moves(ledger, rules, self._replacements) if self._replacements else rules
            )
        return self._rules[ledger.name]

    def _with_moves(self, ledger: Ledger, rules: Evictability, replacements: Replacements) -> Evictability:
        """A waiter moves only pods of its own priority or a lower one."""
        ask = self._ask
        working = [grant for grant in ledger.outer_grants if not (loses_no_work(grant) and rules.can_end(ask, grant))]
        moving = {
            grant.id
            for grant in working
            if grant.memory_mib and grant.priority <= ask.priority and grant.holder != ask.holder
            if not self._snapshot.moves.obstacle(grant) and replacements.has_room_elsewhere(ledger, grant)
        }
        staying = (grant.id for grant in working if grant.id not in moving)
        return replace(rules, moving=moving, unevictable={*rules.unevictable, *staying})

    def _moves(self, seats: Seating, chosen: Sequence[str]) -> list[Relocation] | None:
        """Seats the replacements of those of the chosen victims that are moved. None if one finds no seat."""
        ledgers = filter(None, map(self._sites.ledger, sorted({seat.node for seat in seats})))
        moving = [
            (ledger, grant)
            for ledger in (ledgers if self._replacements else ())
            for grant in ledger.outer_grants
            if grant.unit in chosen and grant.id in self._rules_at_start(ledger).moving
        ]
        # The search pauses, and a pod may have changed meanwhile.
        if self._replacements is None or any(self._snapshot.moves.obstacle(grant) for _, grant in moving):
            return None if moving else []
        found = self._replacements.seat(moving, beside=seats, paid=seats)
        return found if len(found) == len(moving) else None

    def _rules_now(self, ledger: Ledger) -> Evictability:
        rules = self._rules_at_start(ledger)
        allowed = {budget: count - self._spent[budget] for budget, count in rules.allowed.items()}
        return replace(rules, leaving=self._gone(ledger.name), allowed=allowed)

    def _gone(self, node: str) -> set[str]:
        """The ids of the grants that are leaving, or that have been chosen."""
        if (ledger := self._sites.ledger(node)) is None:
            return set()
        chosen = (grant.id for grant in ledger.outer_grants if grant.unit in self._victims)
        return {*self._rules_at_start(ledger).leaving, *chosen}

    def _note_victims(self, option: Option) -> None:
        for grant in option.victims:
            if grant.unit not in self._victims:
                self._victims.append(grant.unit)
                self._spent.update(spends := self._rules[option.seat.node].spends.get(grant.id, ()))
                if spends or grant.gang:  # either changes what other nodes offer
                    self._options.forget_all()

    def _is_affordable(self, option: Option) -> bool:
        seats, chosen = [*self._options.seats, option.seat], [*self._victims, *(grant.unit for grant in option.victims)]
        return self._admits(seats, chosen) and self._moves(seats, chosen) is not None

    def _admits(self, seats: Seating, chosen: Sequence[str]) -> bool:
        left, cost = self._refunded({seat.node for seat in seats}, chosen), cost_of_seats(seats)
        return left.refusal(cost) is None and (not self._ask.guaranteed or left.guarantees(cost.cards))

    def _refunded(self, nodes: Iterable[str], chosen: Sequence[str]) -> Headroom:
        """What its accounts admit once the chosen victims and the leaving holders of these nodes have gone."""
        left, namespace = self._left, self._ask.holder.namespace
        for ledger in filter(None, map(self._sites.ledger, nodes)) if left.is_bounded else ():
            rules = self._rules_at_start(ledger)
            for grant in filter(is_charged, ledger.outer_grants):
                # The charge of a pod that has finished is refunded already, so its end frees no more.
                # That of a moved pod goes to its replacement.
                is_refunded = (
                    self._snapshot.is_in_accounts(grant) if grant.id in rules.leaving else grant.unit in chosen
                )
                if is_refunded and grant.id not in rules.moving and not self._snapshot.moves.of_grant(grant.id):
                    left = left.less_of(-refund_for(grant, ledger), grant.holder.namespace, namespace)
        return left

    def _spare_needless_victims(self, seats: Seating) -> None:
        """Starting with the last, it takes back each victim without whom the seats are still there."""
        for unit in reversed(self._victims.copy()):
            needed = self._victims
            self._victims = [other for other in needed if other != unit]
            still_fit = (self._sites.without(node, self._gone(node)).holds(own) for node, own in by_node(seats).items())
            if not (all(still_fit) and self._admits(seats, self._victims)):
                self._victims = needed

    def _answer(self, seats: Seating, budget: Headroom) -> FitsAfter | None:
        on_node = {node: own for node, own in by_node(seats).items() if any(seat.devices for seat in own)}
        named = {}
        for ledger in filter(None, map(self._sites.ledger, on_node)):
            staying = (grant for grant in ledger.outer_grants if grant.id not in self._rules[ledger.name].leaving)
            named[ledger.name] = tuple(grant for grant in staying if grant.unit in self._victims)
        # A victim on a node without a nomination would never be told to stop.
        if set(self._victims) - {grant.unit for grants in named.values() for grant in grants}:
            return None
        # A wake passes the nominations of a lower rank only with a nomination of its own.
        unnominated = Sites(
            self._snapshot,
            replace(self._ask, guaranteed=self._ask.guaranteed and not self._ask.grows),
            self._sites.offered,
        )
        now = {site.node.name: site for site in unnominated.now(on_node)}
        if now.keys() != on_node.keys() or not self._frees_room(now, on_node):
            return None
        if self._lacks_only_refunds(seats, unnominated, budget):
            return None
        short = frozenset(node for node, own in on_node.items() if not now[node].has_resources_for(own))
        moves = self._moves(seats, self._victims)
        return None if moves is None else FitsAfter(self._ask, seats, named, short, moves=moves)

    def _frees_room(self, now: dict[str, Site], on_node: dict[str, list[Seat]]) -> bool:
        """A nomination is of use only for room that is not there yet. A full account alone displaces nobody here."""
        return not all(now[node].holds(own) for node, own in on_node.items())

    def _lacks_only_refunds(self, seats: Seating, sites: Sites, budget: Headroom) -> bool:
        """Whether other cards are free for it, so that the victims would go for the sake of its accounts alone."""
        if self._ask.grows or self._left.refusal(cost_of_seats(seats)) is None:
            return False
        return bool(seat_all(self._ask.members, sites.now(sites.offered), budget, neighbours=sites.neighbours))


def _avoiding(request: Request, uuids: Iterable[str]) -> Request:
    return replace(request, exclude_uuids=(*request.exclude_uuids, *uuids))
