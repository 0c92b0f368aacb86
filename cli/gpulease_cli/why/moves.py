"""Which pods it would take to move for a waiter, if they were movable."""

from gpulease.model.ask import Ask
from gpulease.model.names import REQUEST_PREFIX, Json
from gpulease.model.pod import Pod
from gpulease.model.reasons import Reason
from gpulease.planner.answers import FitsAfter
from gpulease.planner.plan import plan
from gpulease.rules.asks import nodes_for
from gpulease_cli.describe import holder_name
from gpulease_cli.reading import if_allowed
from gpulease_cli.session import Session
from gpulease_cli.whole_cluster import load_snapshot
from gpulease_cli.why.explanation import Explanation
from gpulease_cli.words import listed

_MOVABLE = REQUEST_PREFIX + "movable"


async def add_moves(session: Session, answer: Explanation, ask: Ask | None) -> None:
    """Adds nothing for a user who may not read the whole cluster."""
    if ask is None or answer.reason not in (Reason.WAITING_FOR_MEMORY, Reason.WAITING_FOR_COMPUTE):
        return
    unmovable: set[str] = set()  # UIDs

    def as_if_movable(body: Json) -> Pod:
        pod, metadata = Pod.from_json(body), body["metadata"]
        if pod.is_bare or pod.request is None or pod.request.movable:
            return pod
        unmovable.add(pod.uid)
        return Pod.from_json(
            body | {"metadata": metadata | {"annotations": metadata["annotations"] | {_MOVABLE: "true"}}}
        )

    if (snapshot := await if_allowed(load_snapshot(session.api, as_if_movable))) is None:
        return
    found = plan(snapshot, ask, nodes_for(ask, snapshot.nodes.values()), keep=False)
    moves = found.moves if isinstance(found, FitsAfter) else ()
    if any(replacement.holder.uid in unmovable for replacement, _ in moves):
        places = listed([f"{holder_name(replacement.holder)} to {seat.node}" for replacement, seat in moves], 8)
        fix = f'It would fit after moving {places}. For that, their pod templates need {_MOVABLE}: "true".'
        answer.fixes.insert(max(len(answer.fixes) - 1, 0), fix)
