"""What `top` shows, as data. `-o json` prints exactly this."""

import math
import re
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model import lease_status
from gpulease.model.ask import Ask
from gpulease.model.card import Card
from gpulease.model.grant import Grant, ParkState
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import Ledger
from gpulease.model.names import Json
from gpulease.model.quota import Quota
from gpulease.model.reasons import Reason
from gpulease.model.request import Request
from gpulease.model.shares import POD, Holder, Share, per_card
from gpulease.model.stored import encode
from gpulease.model.times import format_optional, format_time
from gpulease.rules.ranking import kept_for_replacements, nominated_ahead
from gpulease.rules.room import room_of
from gpulease_cli.describe import card_trouble, gang_wish, is_waking, node_trouble, shares_by_node, wish
from gpulease_cli.view import Queued, View

_LAST_IN_LINE = Ask.of(Holder(POD, "", "", ""), Request(), -(2**31))


class HolderPicture(Struct, frozen=True):
    """One holder's share of one card."""

    kind: str
    namespace: str
    name: str
    memory_mib: int
    used_mib: int | None
    compute: int | None
    priority: int
    granted_at: str | None
    expires_at: str | None
    reservation: str | None  # the one that it runs inside
    ending: str | None  # why it was told to stop
    over_budget: bool
    yielding: bool

    parked_at: str | None = None  # then `memory_mib` is what it has booked for waking, if anything
    parked_mib: int | None = None  # what it gets back
    waits_for: str | None = None  # to wake

    team: str | None = None
    borrowed: bool = False

    gang: int | None = None  # for a gang's place, how many members the gang has
    idle_since: str | None = None
    peak_mib: int | None = None  # on any one of its cards
    certain_mib: int | None = None  # these two are an elastic pod's
    max_mib: int | None = None
    copied_mib: int | None = None  # what it has in host RAM while it is parked
    utilisation: int | None = None  # percent


class CardPicture(Struct, frozen=True):
    """A user who may not read ledgers sees only the UUID and their own holders."""

    uuid: str
    booked_mib: int
    holders: list[HolderPicture]
    index: int | None = None
    model: str | None = None
    memory_mib: int | None = None
    used_mib: int | None = None
    unaccounted_mib: int = 0
    nominated_mib: int = 0
    free_mib: int | None = None
    closed: str | None = None
    utilisation: int | None = None  # percent


class NodePicture(Struct, frozen=True):
    """One node's cards, and why it is closed if it is."""

    name: str
    closed: str | None
    gpus: list[CardPicture]


class QuotaPicture(Struct, frozen=True):
    """One quota's use against its limits."""

    namespace: str
    name: str
    used_mib: int
    limit_mib: int | None
    used_leases: int
    limit_leases: int | None


class TeamPicture(Struct, frozen=True):
    """One team as its status has it, with the holders that the user may see."""

    name: str
    guaranteed: str
    used: str
    borrowed: str
    waiting: int
    holders: list[HolderPicture]
    gpus: list[Json] = []  # the figures by model
    trouble: str | None = None


class WaiterPicture(Struct, frozen=True):
    """One request in the queue."""

    kind: str
    namespace: str
    name: str
    request: str
    priority: int
    since: str
    reason: str
    message: str
    gang: bool = False
    members: list[str] | None = None  # of a gang
    waits_to: str | None = None  # wake or grow, for one that has its grant


class Picture(Struct, frozen=True):
    """All that `top` shows. `-o json` prints it as it is, so the names of its fields are public."""

    namespace: str | None
    whole_cards: bool
    nodes: list[NodePicture]
    quotas: list[QuotaPicture]
    queue: list[WaiterPicture]

    teams: list[TeamPicture] = []


class Drawn(dict[str, tuple[list[int], NodePicture]]):
    """Each node's last picture, with the versions that it was made from. It spares a live view most of its work."""


def picture_of(view: View, only_nodes: Collection[str] = (), drawn: Drawn | None = None) -> Picture:
    leases = {lease.holder.uid: lease for lease in view.leases.values()}
    if view.ledgers:
        nodes = _nodes(view.ledgers.values(), view, leases, Drawn() if drawn is None else drawn)
    else:
        nodes = _nodes_from_leases(leases.values())
    quotas = sorted(view.quotas.values(), key=lambda quota: (quota.namespace, quota.name)) if view.quotas else []
    return Picture(
        namespace=view.namespace,
        whole_cards=view.ledgers is not None,
        nodes=sorted((node for node in nodes if not only_nodes or node.name in only_nodes), key=_natural_order),
        quotas=[_quota(quota) for quota in quotas],
        queue=[_waiter(queued, view) for queued in view.queue()],
        teams=_teams(view, nodes),
    )


def _teams(view: View, nodes: Iterable[NodePicture]) -> list[TeamPicture]:
    if not (view.teams and view.teams.items):
        return []
    holders: dict[str | None, dict[tuple[str, str], HolderPicture]] = {}
    for outer in (holder for node in nodes for card in node.gpus for holder in card.holders if not holder.reservation):
        known = holders.setdefault(outer.team, {}).get(key := (outer.namespace, outer.name))
        holders[outer.team][key] = replace(outer, memory_mib=outer.memory_mib + known.memory_mib) if known else outer
    return [
        TeamPicture(
            name,
            team.status.guaranteed,
            team.status.used,
            team.status.borrowed,
            team.status.waiting or 0,
            [held for _, held in sorted(holders.get(name, {}).items())],
            list(map(encode, team.status.gpus)),
            next((condition.message or None for condition in team.status.conditions), None),
        )
        for name, team in sorted(view.teams.items.items())
    ]


def _natural_order(node: NodePicture) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), node.name)


def _nodes(ledgers: Iterable[Ledger], view: View, leases: Mapping[str, Lease], drawn: Drawn) -> list[NodePicture]:
    before = drawn.copy()
    drawn.clear()
    for ledger in ledgers:
        sources = ledger, (view.node_map or {}).get(ledger.name), *(leases.get(g.holder.uid) for g in ledger.grants)
        versions, known = [source.version if source else 0 for source in sources], before.get(ledger.name)
        drawn[ledger.name] = known if known and known[0] == versions else (versions, _node(ledger, view, leases))
    return [picture for _, picture in drawn.values()]


def _node(ledger: Ledger, view: View, leases: Mapping[str, Lease]) -> NodePicture:
    node = (view.node_map or {}).get(ledger.name)
    trouble = node_trouble(ledger, view.node_map) or ("cordoned with kubectl" if node and node.cordoned else "")
    plain = {card.uuid: card.free_mib for room in [room_of(ledger)] for card in room.all_cards}
    nominated = per_card([*nominated_ahead(ledger, _LAST_IN_LINE), *kept_for_replacements(ledger, _LAST_IN_LINE)])
    shown = [grant for grant in ledger.outer_grants if view.namespace in (None, grant.holder.namespace)]
    grants = [grant for outer in shown for grant in (outer, *ledger.inside(outer.id))]

    def card_picture(card: Card) -> CardPicture:
        free = max(0, plain[card.uuid])
        set_aside = min(free, nominated.get(card.uuid, (0, 0))[0])
        shares = ((grant, share) for grant in grants for share in grant.devices if share.uuid == card.uuid)
        return CardPicture(
            uuid=card.uuid,
            booked_mib=ledger.booked.get(card.uuid, (0, 0))[0],
            holders=[_holder(grant, share, ledger, leases.get(grant.holder.uid)) for grant, share in shares],
            index=card.index,
            model=card.model,
            memory_mib=card.memory_mib,
            used_mib=card.used_mib,
            unaccounted_mib=card.unaccounted_mib,
            nominated_mib=set_aside,
            free_mib=free - set_aside if ledger.accepts(card) and not trouble else 0,
            closed=card_trouble(ledger, card) or None,
            utilisation=card.utilisation or None,
        )

    return NodePicture(ledger.name, trouble or None, [card_picture(card) for card in ledger.cards])


def _holder(grant: Grant, share: Share, ledger: Ledger, lease: Lease | None) -> HolderPicture:
    outer = ledger.grant(grant.reservation)
    revoked = lease.reason if lease and lease.phase in (Phase.REVOKING, Phase.ENDED) else ""
    picture = HolderPicture(
        kind=grant.holder.kind,
        namespace=grant.holder.namespace,
        name=grant.holder.name,
        memory_mib=share.memory_mib,
        used_mib=share.used_mib,
        compute=share.compute or None,
        priority=grant.priority,
        granted_at=format_time(grant.granted_at) if grant.granted_at else None,
        expires_at=format_optional(lease.deadline if lease and lease.deadline else grant.expires_at),
        reservation=outer.holder.name if outer else None,
        gang=grant.gang or None,
        ending=revoked or grant.closing or None,
        utilisation=share.utilisation or None,
        over_budget=grant.over_since is not None,
        yielding=grant.has_yielded,
        idle_since=format_optional(grant.quiet_since or grant.idle_since),
        peak_mib=(lease and lease.peak_mib) or None,
        certain_mib=grant.elastic.certain[grant.devices.index(share)] if grant.elastic else None,
        max_mib=grant.elastic.maximum[grant.devices.index(share)] if grant.elastic else None,
        team=lease.status.team or None if lease else None,
        borrowed=bool(lease and lease.status.borrowed),
    )
    if grant.parking is None or grant.park_state is not ParkState.PARKED:
        return picture
    reason = lease.reason if lease and is_waking(lease) else Reason.WAKING.value
    return replace(
        picture,
        parked_at=format_optional(grant.parking.since),
        parked_mib=next(own.memory_mib for own in grant.entitled if own.uuid == share.uuid),
        copied_mib=grant.parking.copied[grant.devices.index(share)] if grant.parking.copied else None,
        waits_for=reason if grant.parking.wake_at else None,
    )


def _nodes_from_leases(leases: Iterable[Lease]) -> list[NodePicture]:
    def reservation_first(lease: Lease) -> tuple[str, bool, str]:
        return lease.status.reservation or lease.name, not lease.is_reservation, lease.name

    nodes: dict[str, dict[str, list[HolderPicture]]] = {}
    for lease in sorted((lease for lease in leases if lease.has_grant), key=reservation_first):
        for node, share in shares_by_node(lease):
            nodes.setdefault(node, {}).setdefault(share.uuid, []).append(_own_holder(lease, share))
    return [
        NodePicture(name, None, [_own_card(uuid, holders) for uuid, holders in cards.items()])
        for name, cards in nodes.items()
    ]


def _own_card(uuid: str, holders: list[HolderPicture]) -> CardPicture:
    outer = [holder for holder in holders if not holder.reservation]
    # A gang's lease records no use, and its members' leases do.
    used = [holder.used_mib for holder in holders if holder.kind == POD and holder.used_mib is not None]
    return CardPicture(uuid, sum(holder.memory_mib for holder in outer), holders, used_mib=sum(used) if used else None)


def _own_holder(lease: Lease, share: Share) -> HolderPicture:
    parked, uuids = lease.phase is Phase.PARKED, [own.uuid for own in lease.status.devices]
    booked, copied = (dict(zip(uuids, sizes, strict=False)) for sizes in (lease.booked, lease.status.copied))
    return HolderPicture(
        kind=lease.holder.kind,
        namespace=lease.namespace,
        name=lease.holder.name,
        memory_mib=booked.get(share.uuid, share.memory_mib),
        copied_mib=copied.get(share.uuid),
        utilisation=share.utilisation or None,
        used_mib=share.used_mib,
        compute=share.compute or None,
        priority=lease.status.priority,
        granted_at=format_optional(lease.status.granted_at),
        expires_at=format_optional(lease.deadline),
        reservation=lease.status.reservation or None,
        ending=lease.reason if lease.phase is Phase.REVOKING else None,
        over_budget=bool(lease.status.warning("OverBudget")),
        yielding=False,
        idle_since=format_optional(lease_status.idle_since(lease)),
        peak_mib=lease.peak_mib or None,
        certain_mib=lease.status.certain_mib or None,
        max_mib=lease.status.max_mib or None,
        gang=lease.gang.size if lease.gang else None,
        team=lease.status.team or None,
        borrowed=lease.status.borrowed,
        parked_at=format_optional(lease.status.parked_at) if parked else None,
        parked_mib=share.memory_mib if parked else None,
        waits_for=lease.reason if is_waking(lease) else None,
    )


def _quota(quota: Quota) -> QuotaPicture:
    memory, leases = (None if math.isinf(limit) else int(limit) for limit in (quota.memory_mib, quota.leases))
    return QuotaPicture(quota.namespace, quota.name, quota.used_mib, memory, len(quota.charges), leases)


def _waiter(queued: Queued, view: View) -> WaiterPicture:
    return WaiterPicture(
        kind=queued.holder.kind,
        namespace=queued.holder.namespace,
        name=queued.holder.name,
        request=gang_wish(queued.gang) if queued.gang else wish(queued.request) if queued.request else "invalid",
        gang=queued.gang is not None,
        members=sorted(pod.name for pod in view.unbound_members(queued.gang)) if queued.gang else None,
        waits_to=queued.stall.purpose if queued.stall else None,
        priority=queued.priority,
        since=format_time(queued.created_at),
        reason=queued.reason,
        message=queued.message,
    )


def scope_note(picture: Picture) -> str:
    """Says whose view this is, so that a tenant does not take their own corner for the cluster."""
    if picture.whole_cards or not picture.namespace:
        return f"Only the holders of {picture.namespace} are shown." if picture.namespace else ""
    own = "Only the cards that it uses are shown" if picture.nodes else "It holds no GPU memory"
    return f"This is the namespace {picture.namespace}. {own}, and you may not see the rest of the cluster."


def closed_cards(picture: Picture) -> int:
    return sum(bool(node.closed or card.closed) for node in picture.nodes for card in node.gpus if card.memory_mib)
