"""The planner's answer for every node. Only the extender's short-lived assumptions are missing."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpulease.model.account import Headroom
from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import Reason, nearest
from gpulease.planner.answers import NeverFits, Waits
from gpulease.planner.plan import plan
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
    snapshot = view.snapshot
    result = Survey(snapshot.headroom(ask))
    for ledger in sorted(snapshot.ledgers.values(), key=lambda ledger: ledger.name):
        node = view.nodes.get(ledger.name) if view.nodes else None
        (room,) = snapshot.rooms.of(ask, [ledger.name])
        answer = plan(snapshot, ask, [ledger.name], displace=False, keep=False)
        reason = answer.reason if isinstance(answer, Waits | NeverFits) else None
        verdict = Verdict(ledger, room, reason, node_trouble(ledger, view.node_map))
        # A node that is down carries taints too, but "not Ready" is the cause that helps.
        if cause := wait.ruled_out(node if node.ready else replace(node, taints=())) if node else "":
            result.ruled_out.setdefault(cause, []).append(verdict)
        else:
            result.verdicts.append(verdict)
    return result
