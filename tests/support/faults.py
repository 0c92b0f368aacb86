"""What the proxy does to the calls that a test picks."""

import asyncio
import math
from enum import Enum, auto

from tests.support.waiting import eventually


class Effect(Enum):
    PRECEDE = auto()
    REFUSE = auto()
    LOSE_REPLY = auto()
    STALL = auto()
    STALL_REPLY = auto()
    FREEZE = auto()


def is_among(part, by):
    """`by` is a part, a kind of part (extender stands for extender-0 and extender-1), or several of these."""
    return any(each in (part, part.partition("-")[0]) for each in ([by] if isinstance(by, str) else by))


class Fault:
    """In force until it is lifted, or its `with` block or its test ends."""

    def __init__(self, loop, effect, picks, by, *, status=0, action=None, times=math.inf, skip=0):
        self.effect, self.status, self.action = effect, status, action
        self.calls = []  # those that it has struck
        self.dropped = False
        self.lifted = asyncio.Event()
        self._loop, self._picks, self._by, self._left, self._skip = loop, picks, by, times, skip

    def covers(self, call):
        return not self.lifted.is_set() and is_among(call.part, self._by) and self._picks(call)

    def strikes(self, call):
        if self._left <= 0 or not self.covers(call):
            return False
        self._skip -= 1
        if self._skip >= 0:
            return False
        self._left -= 1
        self.calls.append(call)
        return True

    def wait(self, count=1):
        """Return the call once it is struck. One whose reply is lost or stalled has landed by then."""
        __tracebackhide__ = True
        eventually(lambda: len(self.calls) >= count, what=f"the fault struck fewer than {count} calls")
        call = self.calls[count - 1]
        if self.effect in (Effect.LOSE_REPLY, Effect.STALL_REPLY):
            eventually(lambda: call.status, what=f"{call} has no answer")
        return call

    def lift(self):
        """Stalled calls go on, even if their sender has died since. Return what the API server answered to each."""

        async def wake():
            self.lifted.set()

        asyncio.run_coroutine_threadsafe(wake(), self._loop).result()
        if self.effect is Effect.STALL and not self.dropped:
            eventually(lambda: all(call.status is not None for call in self.calls), what="a stalled call has no answer")
        return [call.status for call in self.calls]

    def drop(self):
        """Lift it, but let no stalled call reach the API server."""
        self.dropped = True
        self.lift()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lift()
