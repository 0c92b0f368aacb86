"""What a sandbox is to contain, checked before anything starts."""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from gpulease.model.quantities import MAX_MEMORY_MIB, quoted
from gpulease_sandbox.errors import SandboxError
from gpulease_sandbox.programs import DEFAULT_KUBERNETES

DEFAULT_NODES = "a100:2:2:A100-80GB:81920"
SERVICES = ("extender", "webhook", "operator", "nodes")

_MAX_NODES = 5000
_MAX_GPUS = 64
_NODE_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


class NodeGroup(Struct, frozen=True):
    """Simulated nodes of one kind, from one `--nodes` option."""

    name: str
    count: int
    gpus: int
    model: str
    memory_mib: int

    @classmethod
    def parse(cls, text: str) -> "NodeGroup":
        fields = text.split(":")
        if len(fields) != 5 or not fields[3].strip():
            raise SandboxError(
                f"--nodes {quoted(text)} is not NAME:COUNT:GPUS:MODEL:MIB; write it like {DEFAULT_NODES}"
            )
        name, count, gpus, model, memory = fields
        group = cls(
            name,
            _number("COUNT", count, 1, _MAX_NODES),
            _number("GPUS", gpus, 0, _MAX_GPUS),
            model.strip(),
            _number("MIB", memory, 1, MAX_MEMORY_MIB),
        )
        longest = group.node_names[-1]
        if len(longest) > 253:
            raise SandboxError(f"--nodes: with its number, NAME makes {len(longest)} characters; the limit is 253")
        if not _NODE_NAME.fullmatch(longest):
            raise SandboxError(f"--nodes: {quoted(name)} is no node name; use lower-case letters, digits, - and .")
        return group

    @property
    def node_names(self) -> list[str]:
        return [f"{self.name}-{number}" for number in range(self.count)]


class Plan(Struct, frozen=True):
    """The options of `sandbox up`."""

    nodes: Sequence[NodeGroup] = ()
    extenders: int = 1
    schedulers: int = 1  # scheduler N calls extender N; all are active at once
    operators: int = 1
    kubernetes: str = DEFAULT_KUBERNETES
    values: Sequence[str] = ()  # as for `helm --set`
    feature_gates: Sequence[str] = ()  # NAME=true, for the API server, the controller manager and the schedulers
    without: Sequence[str] = ()  # of SERVICES: prepared, but left for the user to run

    def __post_init__(self) -> None:
        if self.schedulers > self.extenders:
            raise SandboxError(f"each scheduler needs an extender of its own; add --extenders {self.schedulers}")
        names = Counter(name for group in self.nodes for name in group.node_names)
        if twice := [name for name, count in names.items() if count > 1]:
            raise SandboxError(f"--nodes makes {quoted(twice[0])} twice; give each group its own NAME")
        if odd := [value for value in self.values if "=" not in value]:
            raise SandboxError(f"--set {quoted(odd[0])} has no value; write it like preemption.enabled=false")


def _number(field: str, text: str, least: int, most: int) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and least <= int(text) <= most):
        raise SandboxError(f"--nodes: {field} is {quoted(text)}; write a whole number from {least} to {most}")
    return int(text)
