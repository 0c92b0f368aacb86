"""A request's place in the queue, and when its turn may come."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpulease.model.ask import Ask
from gpulease.model.ledger import Ledger
from gpulease.model.reasons import HOPELESS
from gpulease.model.shares import Holder
from gpulease.rules import booking
from gpulease.rules.ranking import queue_key
from gpulease_cli.view import Queued
from gpulease_cli.words import listed

# Why one request is ahead of another, for each part of `queue_key`.
_GROUNDS = ("inside a team's guarantee", "of a higher priority", "of a team that borrows less", "older")


class Line(Struct, frozen=True):
    """What is known of the rest of the cluster while requests are explained."""

    queue: Sequence[Queued]
    only_in: str | None  # the namespace, if the user may not see the others' requests
    deadlines: Mapping[str, float]  # by UID, of pods with activeDeadlineSeconds

    def place_of(self, holder: Holder) -> str:
        """Says where a request stands in the queue, or nothing if it is not in it."""
        contenders = self._contenders(holder)
        if (own := next((rival for rival in contenders if rival.holder == holder), None)) is None:
            return ""
        ahead = contenders[: contenders.index(own)]
        grounds = Counter(_ground(rival, own) for rival in ahead)
        scope = f" among the requests of {self.only_in}" if self.only_in else ""
        why = listed([f"{grounds[ground]} {ground}" for ground in _GROUNDS if grounds[ground]], len(_GROUNDS))
        place = f"It is number {len(ahead) + 1} of {len(contenders)} in the queue{scope}."
        return f"{place} Ahead of it: {why}." if ahead else place

    def estimate(self, ask: Ask, ledgers: Iterable[Ledger], now: float) -> tuple[float, Holder] | None:
        """When it fits, and after whom, if holders leave only at their deadlines and those ahead are served first."""
        books, contenders = (
            {ledger.name: replace(ledger, nominations=()) for ledger in ledgers},
            self._contenders(ask.holder),
        )
        place = next((at for at, rival in enumerate(contenders) if rival.holder == ask.holder), 0)
        line, ends = [*(rival for rival in contenders[:place] if not (rival.is_gang or rival.grows)), ask], []
        for name, ledger in books.items():
            for grant in ledger.grants:
                if end := min(filter(None, (grant.expires_at, self.deadlines.get(grant.holder.uid))), default=0):
                    ends.append((max(end, now), name, grant.id))
        heapq.heapify(ends)
        while ends:
            at, name, grant_id = heapq.heappop(ends)
            if (last := books[name].grant(grant_id)) is None:
                continue
            rest = tuple(grant for grant in books[name].grants if grant_id not in (grant.id, grant.reservation))
            books[name] = replace(books[name], grants=rest)
            for waiting in list(line):
                if booking.fits_now(waiting, books[name]):
                    if waiting is ask:
                        return at, last.holder
                    books[name] = booking.book(books[name], waiting, waiting.holder.uid, at)
                    line.remove(waiting)
                    if waiting.request.ttl:
                        heapq.heappush(ends, (at + waiting.request.ttl, name, waiting.holder.uid))
        return None

    def _contenders(self, holder: Holder) -> list[Ask]:
        """Those that can never run stand in nobody's way, and a reservation's pods have a queue of their own."""
        hopeful = [queued.ask for queued in self.queue if queued.ask and queued.reason not in HOPELESS]
        inside = next((rival.request.lease for rival in hopeful if rival.holder == holder), None)
        return [rival for rival in hopeful if rival.request.lease == inside]


def _ground(rival: Ask, own: Ask) -> str:
    pairs = zip(_GROUNDS, queue_key(rival), queue_key(own), strict=True)
    return next((ground for ground, theirs, ours in pairs if theirs < ours), _GROUNDS[-1])
