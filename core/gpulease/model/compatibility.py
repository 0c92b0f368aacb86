"""How stored objects stay safe while builds of different ages run side by side.

- A field that this build does not know is carried through every rewrite, at any depth.
- An object with a value that it does not know, or whose `status.requires` names a feature that it lacks, is
  `Unreadable`. Guessing could free memory that is in use, so such an object is left to a build that knows.
"""

from collections.abc import Collection

from gpulease.model.names import GANG_FEATURE, MIG_FEATURE, PARK_FEATURE, Json
from gpulease.model.quantities import quoted

# What `status.requires` may name. Add a feature here in the change that first writes it there.
FEATURES: frozenset[str] = frozenset({PARK_FEATURE, GANG_FEATURE, MIG_FEATURE})


class Unreadable(ValueError):
    """The text says why, as the rest of a sentence that begins with the object's name."""


def check_requires(status: Json) -> None:
    if lacking := [feature for feature in status.get("requires") or () if feature not in FEATURES]:
        raise Unreadable(f"requires the feature {quoted(lacking[0])}, which this version of gpulease lacks")


def known_value(value: str, known: Collection[str], what: str) -> str:
    if value not in known:
        raise Unreadable(f"has the {what} {quoted(value)}, which this version of gpulease does not know")
    return value


def unknown_fields(stored: Json, known: frozenset[str]) -> Json | None:
    """None if there are none, which is nearly always, so that a large cache pays nothing for them."""
    return None if known.issuperset(stored) else {key: value for key, value in stored.items() if key not in known}


def to_stored(unknown: Json | None = None, /, **fields: object) -> Json:
    """The fields that are not None, and the unknown ones that were read with them."""
    return {key: value for key, value in fields.items() if value is not None} | (unknown or {})
