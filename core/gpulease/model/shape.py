"""A kind of node that an autoscaler can add, as the admin describes it."""

import math
from collections.abc import Mapping

from msgspec import Struct

from gpulease.model import names
from gpulease.model.card import Card
from gpulease.model.links import Link, links_from
from gpulease.model.names import Json
from gpulease.model.node import Node
from gpulease.model.quantities import parse_memory


class Shape(Struct, frozen=True):
    """A node that has all of its `labels` is of this shape."""

    name: str
    labels: Mapping[str, str]
    taints: tuple[Json, ...]
    cards: tuple[Card, ...]
    allocatable: Mapping[str, str]  # what it does not name is taken to be plenty
    max_nodes: float = math.inf
    features: tuple[str, ...] = (names.CAP_FEATURE, names.PARK_FEATURE)  # those that a new node is expected to offer

    @classmethod
    def from_json(cls, written: Json) -> "Shape":
        """Raises ValueError."""
        if not (mib := parse_memory(str(written["memory"])).checked().mib):
            raise ValueError("memory is what one card can grant, such as 79Gi")
        indexes, link = range(written["gpus"]), Link[written.get("link", "none").upper()]
        cards = (
            Card(f"new-{index}", index, written["model"], mib).with_links(
                links_from({peer: link for peer in indexes if peer != index})
            )
            for index in indexes
        )
        return cls(
            name=written["name"],
            labels=written["labels"],
            taints=tuple(written.get("taints", ())),
            cards=tuple(cards),
            allocatable={name: str(amount) for name, amount in written.get("allocatable", {}).items()},
            max_nodes=written.get("maxNodes", math.inf),
        )

    def has(self, node: Node) -> bool:
        return self.labels.items() <= node.labels.items()

    def new_node(self, name: str, labels: Mapping[str, str] | None = None) -> Node:
        """As it will be once it has started."""
        own = {"kubernetes.io/os": "linux", names.ENABLED_LABEL: "true", names.HOSTNAME_LABEL: name}
        return Node(
            name, 0, {**own, **(labels or self.labels)}, self.taints, None, 0, True, "", frozenset(), self.allocatable
        )
