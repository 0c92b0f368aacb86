"""A simulated node is driven by its Node object: annotations say what cards it has and what is wrong with it."""

import hashlib
import json
import re
import time
import uuid
from collections.abc import Sequence
from functools import cache

from msgspec import Struct

from gpulease.model.labels import safe_label
from gpulease.model.links import KINDS, Link
from gpulease.model.names import ENABLED_LABEL, SLOT_RESOURCES, Json
from gpulease.model.quantities import parse_memory, quoted
from gpulease.model.times import format_time

PREFIX = "sandbox.gpulease.io/"
CARDS = PREFIX + "cards"

OFFLINE = "offline"
PROBE_FAILED = "probe-failed"
NO_PLUGIN = "no-plugin"

CAP_FAILS = "cap-fails"
PARK_FAILS = "park-fails"


class CardSpec(Struct, frozen=True):
    """One simulated card."""

    model: str
    memory_mib: int
    mig: tuple[str, ...] = ()  # the profiles of its instances, such as 1g.10gb
    # Cards with the same number share that link.
    nvlink: int | None = None
    switch: int | None = None
    numa: int | None = None

    @property
    def is_linked(self) -> bool:
        return (self.nvlink, self.switch, self.numa) != (None, None, None)

    def to_json(self) -> Json:
        groups = {str(kind): getattr(self, str(kind)) for kind in KINDS}
        fields = {"model": self.model, "memoryMiB": self.memory_mib, "mig": list(self.mig) or None, **groups}
        return {key: value for key, value in fields.items() if value is not None}

    def link_to(self, other: "CardSpec") -> Link:
        ours, theirs = self.to_json(), other.to_json()
        shared = (kind for kind in KINDS if str(kind) in ours and ours[str(kind)] == theirs.get(str(kind)))
        return Link.NONE if self.mig or other.mig else next(shared, Link.NONE)


class Description(Struct, frozen=True):
    """A simulated node's cards and faults, from its annotations."""

    cards: Sequence[CardSpec] = ()
    fault: str = ""
    self_test: str = ""  # how it fails
    failed_cards: frozenset[int] = frozenset()
    host_uses_mib: dict[int, int] = {}  # by card index
    kill_leftovers: bool = False

    @classmethod
    def parse(cls, annotations: dict[str, str]) -> "Description":
        """Raises ValueError."""
        fault = annotations.get(PREFIX + "fault", "")
        if fault not in ("", OFFLINE, PROBE_FAILED, NO_PLUGIN):
            raise ValueError(f"{PREFIX}fault is {quoted(fault)}; write {OFFLINE}, {PROBE_FAILED} or {NO_PLUGIN}")
        self_test = annotations.get(PREFIX + "selftest", "")
        if self_test not in ("", CAP_FAILS, PARK_FAILS):
            raise ValueError(f"{PREFIX}selftest is {quoted(self_test)}; write {CAP_FAILS} or {PARK_FAILS}")
        uses = (item.partition("=") for item in _items(annotations, "host-uses"))
        return cls(
            cards=_cards(annotations.get(CARDS, "[]")),
            fault=fault,
            self_test=self_test,
            failed_cards=frozenset(_index("failed-cards", index) for index in _items(annotations, "failed-cards")),
            host_uses_mib={_index("host-uses", index): _host_mib(amount) for index, _, amount in uses},
            kill_leftovers=annotations.get(PREFIX + "kill-leftovers") == "true",
        )


@cache
def card_uuid(node: str, index: int) -> str:
    """The same whenever the node is made again, as a real card's is."""
    return f"GPU-{uuid.UUID(bytes=hashlib.sha256(f'{node}/{index}'.encode()).digest()[:16])}"


def node_object(name: str, cards: Sequence[CardSpec], slots: int) -> Json:
    labels = {"kubernetes.io/hostname": safe_label(name), "kubernetes.io/os": "linux"}
    if cards:
        labels[ENABLED_LABEL] = "true"
    listed = json.dumps([card.to_json() for card in cards], separators=(",", ":"))
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "annotations": {CARDS: listed}},
        "status": node_resources(slots if cards else 0) | {"conditions": [ready_condition(online=True)]},
    }


def node_resources(slots: int) -> Json:
    resources = {"cpu": "128", "memory": "1Ti", "pods": "500", **dict.fromkeys(SLOT_RESOURCES, str(slots))}
    return {"capacity": dict(resources), "allocatable": dict(resources)}


def ready_condition(*, online: bool) -> Json:
    status, reason = ("True", "KubeletReady") if online else ("Unknown", "NodeStatusUnknown")
    return {"type": "Ready", "status": status, "reason": reason, "lastTransitionTime": format_time(time.time())}


def _items(annotations: dict[str, str], key: str) -> list[str]:
    return [item for item in annotations.get(PREFIX + key, "").split(",") if item.strip()]


def _index(key: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{PREFIX}{key}: {quoted(text)} is no card index; cards count from 0")
    return int(text)


def _host_mib(text: str) -> int:
    if not (text.strip() and (mib := parse_memory(text).checked().mib)):
        raise ValueError(f"{PREFIX}host-uses has {quoted(text)}; write a size, as in 0=6Gi")
    return mib


def profile_mib(profile: str) -> int:
    if not (match := re.fullmatch(r"[0-9]+g\.([0-9]+)gb", profile)):
        raise ValueError(f"{quoted(profile)} is no MIG profile")
    return int(match[1]) * 1024


def _card(written: Json) -> CardSpec:
    groups = {str(kind): written[str(kind)] for kind in KINDS if str(kind) in written}
    card = CardSpec(str(written["model"]), int(written["memoryMiB"]), tuple(written.get("mig", ())), **groups)
    if sum(map(profile_mib, card.mig)) > card.memory_mib:
        raise ValueError("the instances are larger than their card")
    return card


def _cards(text: str) -> list[CardSpec]:
    try:
        return list(map(_card, json.loads(text)))
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f'{CARDS} must be a list like [{{"model": "T4", "memoryMiB": 15360}}]; {error}') from error
