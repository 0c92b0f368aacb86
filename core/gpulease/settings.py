"""Everything an admin can tune. The chart renders these as one JSON file, with the same names in camelCase."""

import json
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from gpulease.model.names import Json
from gpulease.model.quantities import parse_duration


class InvalidSettings(ValueError):
    """The text names the setting and the fix."""


@dataclass(frozen=True)
class Settings:
    """Every float is a number of seconds, and may be written as a duration such as `90s`."""

    api_qps: int = 500
    api_burst: int = 1000

    # Admission.
    scheduler_name: str = "gpulease-scheduler"
    runtime_class_name: str = ""
    device_name_prefix: str = ""
    tolerations: list[Json] = field(default_factory=list)
    hami_memory_unit_mib: int = 1
    volcano_memory_unit_mib: int = 1
    kai_memory_unit_mib: int = 1
    gpushare_memory_unit_mib: int = 1024

    # Scheduling.
    preemption: bool = True
    starvation_after: float = 300.0
    starvation_hold: float = 3600.0
    max_waiters: int = 10_000

    # The life of a lease. The fence makes any `settle_after` safe; a short one only wastes slow attempts.
    settle_after: float = 30.0
    sweep_interval: float = 30.0
    expiry_warning: float = 300.0
    eviction_grace: float = 300.0
    node_lost_after: float = 120.0
    lease_retention: float = 3600.0
    ledger_retention: float = 3600.0
    overuse_policy: str = "warn"
    overuse_grace: float = 120.0

    # On the node.
    slots: int = 256
    margin_mib: int = 256
    unified_memory_mib: int = 0
    probe_interval: float = 5.0
    probe_timeout: float = 10.0
    serial_start: bool = False
    serial_start_timeout: float = 600.0

    @classmethod
    def load(cls, path: Path | None) -> "Settings":
        if path is None:
            return cls()
        try:
            written = json.loads(path.read_text())
        except (OSError, ValueError) as error:
            raise InvalidSettings(f"cannot read the settings in {path}: {error}") from error
        if not isinstance(written, dict):
            raise InvalidSettings(f"{path} must hold one JSON object")
        known = {_camel_case(each.name): each.name for each in fields(cls)}
        if unknown := sorted(written.keys() - known.keys()):
            raise InvalidSettings(f"{path}: unknown setting {unknown[0]!r}; use a chart and an image of one version")
        defaults = cls()
        return cls(
            **{known[key]: _checked(key, value, getattr(defaults, known[key])) for key, value in written.items()}
        )

    def __post_init__(self) -> None:
        if self.overuse_policy not in ("warn", "evict"):
            raise InvalidSettings(f"overusePolicy is {self.overuse_policy!r}; write warn or evict")


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name.replace("_mib", "MiB"))


def _checked(key: str, value: Any, default: Any) -> Any:
    if isinstance(default, float):
        try:
            return float(parse_duration(value) if isinstance(value, str) else value)
        except (TypeError, ValueError) as error:
            raise InvalidSettings(f"{key}: {error}") from error
    if type(value) is not type(default):
        raise InvalidSettings(f"{key} is {value!r}; write a value like {json.dumps(default)}")
    return value
