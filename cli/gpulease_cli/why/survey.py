"""Every node judged as the filter judges it. Only the extender's short-lived assumptions are missing."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Reason, nearest
from gpulease.rules import booking, placement
from gpulease.rules.quota import Headroom
from gpulease.rules.room import Room
from gpulease_cli.describe import node_trouble
from gpulease_cli.view import View
from gpulease_cli.why.wait import Wait


class Verdict(NamedTuple):
    """One node's answer to the request."""

    ledger: Ledger
    room: Room
    reason: Reason | None  # None where it fits
    trouble: str


@dataclass
class Survey:
    """Every node's verdict. Those that kube-scheduler would not offer to the filter are kept apart."""

    left: Headroom
    verdicts: list[Verdict] = field(default_factory=list)
    ruled_out: dict[str, list[Verdict]] = field(default_factory=dict)  # by cause

    @property
    def reason(self) -> Reason | None:
        reasons = {verdict.reason for verdict in self.verdicts}
        return None if None in reasons else nearest({reason for reason in reasons if reason})

    def refused_for(self, reason: Reason | None) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.reason is reason]


def survey(wait: Wait, ask: Ask, view: View) -> Survey:
    result = Survey(view.headroom(ask))
    standings = view.standings()
    for ledger in sorted(view.ledgers.values() if view.ledgers else (), key=lambda ledger: ledger.name):
        node = view.nodes.get(ledger.name) if view.nodes else None
        usable = node.usable if node else view.nodes is None
        room = booking.room_for(standings.ranked_on(ask, ledger), ledger, usable=usable)
        fits = placement.choose(ask.request, room, result.left)
        reason = None if fits else booking.refusal(ask.request, room, result.left)
        verdict = Verdict(ledger, room, reason, node_trouble(ledger, view.node_map))
        # A node that is down carries taints too, but "not Ready" is the cause that helps.
        if cause := wait.ruled_out(node if node.ready else replace(node, taints=())) if node else "":
            result.ruled_out.setdefault(cause, []).append(verdict)
        else:
            result.verdicts.append(verdict)
    return result
