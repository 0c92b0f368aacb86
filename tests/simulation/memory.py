"""Looks through a process's memory for traces of pods, leases and grants that are long gone."""

import re
from collections import deque

_ID = re.compile(r"uid-\d+|id\d+")
# The gate drops departed pods whenever it admits one, and a quota stores the id of its last resize.
_BOUNDED = {"gate", "amendment_id"}


def leftovers(root, live_uids):
    """Yields the path to each id that the product's own objects still hold."""
    queue, seen = deque([(type(root).__name__, root)]), set()
    while queue:
        path, value = queue.popleft()
        if isinstance(value, str):
            if _ID.fullmatch(value) and value not in live_uids:
                yield f"{path} holds {value}"
        elif id(value) not in seen:
            seen.add(id(value))
            queue.extend((path + step, part) for step, part in _parts(value))


def _parts(value):
    if isinstance(value, dict):
        return [("[]", part) for part in (*value, *value.values())]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [("[]", part) for part in value]
    if type(value).__module__.startswith("gpulease"):
        names = [*getattr(value, "__struct_fields__", getattr(value, "__slots__", ())), *getattr(value, "__dict__", ())]
        return [(f".{name}", getattr(value, name)) for name in names if name not in _BOUNDED]
    return []
