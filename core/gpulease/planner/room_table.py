"""The rooms of a whole cluster as columns, so that filter can look at thousands of nodes in a millisecond or two.

This fast path takes the rooms whose cards are all open and alike, and ranks them by `placement.rank`. The others are
left to the slow path, which judges them one by one.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import repeat

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gpulease.model import cpu
from gpulease.model.account import Headroom
from gpulease.model.request import Policy, Request
from gpulease.rules import placement
from gpulease.rules.room import Room

Column = NDArray[np.int64]

# Kind 0, in row 0, stands for every node that has no row. The kinds of the fast path's rooms follow this one.
_SLOW_PATH = 1
_NEVER = 1 << 40  # MiB


class Scan(Struct, frozen=True):
    """What the fast path makes of one request, on the nodes that were offered."""

    nodes: Sequence[str]
    slow_path: list[str]  # the nodes that it has not judged
    kinds: Column  # by node; those of one kind refuse a request for one reason
    fitting_at: Column  # the positions in `nodes` of those that fit
    keys: tuple[Column, ...]  # their scores, a column for each part

    @property
    def best(self) -> str:
        """Returns the best node, or nothing if none fits."""
        if not len(self.fitting_at):
            return ""
        tied = np.arange(len(self.fitting_at))
        for key in self.keys:
            values = key[tied]
            tied = tied[values == values.min()]
        return self.nodes[int(self.fitting_at[tied[0]])]

    @property
    def shortlist(self) -> list[str]:
        """The nodes among which the best of all is."""
        return [best, *self.slow_path] if (best := self.best) else self.slow_path

    @property
    def fitting(self) -> list[str]:
        return list(map(self.nodes.__getitem__, self.fitting_at.tolist()))

    def ranks(self, others: Mapping[str, placement.Score]) -> dict[str, int]:
        """Ranks the nodes that fit, with the slow path's `others` among them.

        The best have 0, and equals have the same.
        """
        parts = [np.array(part) for part in (self.keys, list(zip(*others.values(), strict=True))) if part]
        if not parts:
            return {}
        keys = np.concatenate(parts, axis=1)
        order = np.lexsort(keys[::-1])
        ranks = np.zeros(len(order), np.int64)
        ranks[order[1:]] = np.diff(keys[:, order]).any(axis=0).cumsum()
        return dict(zip([*self.fitting, *others], ranks.tolist(), strict=True))

    @property
    def samples(self) -> dict[int, str]:
        """One node of each kind."""
        kinds, firsts = np.unique(self.kinds, return_index=True)
        return {kind: self.nodes[first] for kind, first in zip(kinds.tolist(), firsts.tolist(), strict=True)}


class RoomTable:
    """Every node's room as a row. `scan` judges all the offered ones at once."""

    def __init__(self) -> None:
        self._rows: dict[str, int] = {}
        self._spare_rows: list[int] = []
        self._kinds: dict[str, tuple[int, Room]] = {}  # its number, and a room of that kind
        self._figures: Column = np.zeros((5, 1), np.int64)
        self._frees: Column = np.full((1, 1), -_NEVER, np.int64)  # a column for each room, rising, padded at the start

    def put(self, room: Room, *, fast_path: bool = True) -> None:
        if room.node not in self._rows:
            self._rows[room.node] = self._spare_rows.pop() if self._spare_rows else len(self._rows) + 1
        row, kind = self._rows[room.node], _SLOW_PATH
        self._make_space(row + 1, len(room.frees))
        if fast_path and room.kind and not room.closed_cards:
            kind, _ = self._kinds.setdefault(room.kind, (len(self._kinds) + 2, room))
            self._frees[:, row] = [*repeat(-_NEVER, len(self._frees) - len(room.frees)), *room.frees]
        self._figures[:, row] = kind, room.least_compute, room.cpu_per_gib, room.free_mib, room.fullness

    def remove(self, node: str) -> None:
        if row := self._rows.pop(node, 0):
            self._spare_rows.append(row)

    def scan(
        self, request: Request, nodes: Sequence[str], left: Headroom, cpu_milli: int, apart: Collection[str] = ()
    ) -> Scan:
        """The nodes in `apart` are left to the slow path for this request alone."""
        rows = np.fromiter(map(self._rows.get, nodes, repeat(0)), np.int64, len(nodes))
        kinds, least_compute, cpu_per_gib, free_mib, fullness = self._figures.take(rows, axis=1)
        if request.lease or placement.named_uuids(request):
            kinds[rows > 0] = _SLOW_PATH
        else:
            kinds[(rows > 0) & (least_compute < request.compute)] = _SLOW_PATH
        if apart:
            kinds[np.isin(rows, [self._rows[node] for node in apart if node in self._rows])] = _SLOW_PATH
        count = request.gpus or 1
        by_kind = self._by_kind(request, left)
        needs = by_kind[0].tolist()
        need = by_kind[0][kinds]
        fits = self._frees[-min(count, len(self._frees))][rows] >= need
        if count > 1 and (uneven := [kind for kind, room in self._kinds.values() if not room.even]):
            kinds[fits & np.isin(kinds, uneven)] = _SLOW_PATH  # there it matters which cards are free
            fits &= kinds != _SLOW_PATH
        (fitting_at,) = fits.nonzero()
        slow_path = [nodes[index] for index in (kinds == _SLOW_PATH).nonzero()[0].tolist()]
        if not len(fitting_at):
            return Scan(nodes, slow_path, kinds, fitting_at, ())
        need, frees = need[fitting_at], self._frees.take(rows[fitting_at], axis=1)
        if request.policy is Policy.SPREAD:
            chosen = frees[-count:]
        else:
            chosen = frees[(frees < need).sum(axis=0) + np.arange(count)[:, None], np.arange(len(fitting_at))]
        left_mib = chosen.sum(axis=0) - need * count
        cpu_wanted = np.array([cpu.per_gib(cpu_milli, need * count) for need in needs])[kinds[fitting_at]]
        merits = list(by_kind[1:, kinds[fitting_at]])
        keys = placement.rank(
            request, merits, left_mib, free_mib[fitting_at], fullness[fitting_at], cpu_per_gib[fitting_at], cpu_wanted
        )
        return Scan(nodes, slow_path, kinds, fitting_at, keys)

    def _by_kind(self, request: Request, left: Headroom) -> Column:
        """A column for each kind: what the request takes of each card, and the cards' merit."""
        never = _NEVER, 0, 0, 0
        found = (placement.on_alike(request, room, left) or never for _, room in self._kinds.values())
        return np.array([never, never, *found]).T

    def _make_space(self, rows: int, cards: int) -> None:
        height, width = self._frees.shape
        if rows > width or cards > height:
            more = width if rows > width else 0
            self._figures = np.pad(self._figures, ((0, 0), (0, more)))
            self._frees = np.pad(self._frees, ((max(cards - height, 0), 0), (0, more)), constant_values=-_NEVER)
