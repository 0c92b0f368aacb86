"""Everything an admin can tune. The chart renders these as JSON, with the same names in camelCase."""

import json
import math
import re
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import fields

from gpulease.model.names import KEEP_ANNOTATIONS, Json
from gpulease.model.parsing import NO_LIMIT
from gpulease.model.quantities import parse_duration
from gpulease.model.shape import Shape

# NVIDIA's Xid catalog says to ignore these, or to restart only the program. Its own plugin ignores 109 as well.
_HARMLESS_XIDS = (
    8, 11, 13, 25, 31, 32, 37, 38, 39, 40, 41, 43, 44, 45, 60, 63, 66, 67, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83,
    84, 85, 86, 88, 89, 92, 93, 94, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105, 106, 107, 109, 121, 126, 127, 128,
    129, 130, 131, 132, 133, 134, 135, 137, 139, 141, 152, 153, 154, 157, 160, 161,
)  # fmt: skip
# It says to reset the card, or to restart the machine, for these.
_FATAL_XIDS = (46, 48, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158)


class InvalidSettings(ValueError):
    """The text names the setting and the fix."""


class Settings(Struct, frozen=True):
    """Every float is a number of seconds, and may be written as a duration such as `90s`."""

    api_qps: int = 500
    api_burst: int = 1000
    own_namespace: str = "gpulease-system"

    # Admission.
    scheduler_name: str = "gpulease-scheduler"
    runtime_class_name: str = ""
    device_name_prefix: str = ""
    tolerations: list[Json] = []
    cap_default: bool = True
    cap_translated: bool = True
    context_mib: int = 768
    hami_memory_unit_mib: int = 1
    volcano_memory_unit_mib: int = 1
    kai_memory_unit_mib: int = 1
    gpushare_memory_unit_mib: int = 1024

    # Scheduling.
    preemption: bool = True
    starvation_after: float = 300.0
    starvation_hold: float = 3600.0
    max_waiters: int = 10_000
    gang_start_deadline: float = 120.0
    gang_topology_label: str = "topology.kubernetes.io/zone"
    gang_other_markers: bool = True

    move_interval: float = 3600.0
    defrag: bool = False

    # Node autoscalers.
    autoscaler: str = ""
    node_shapes: list[Json] = []
    node_startup_timeout: float = 900.0
    stand_in_resource: str = "microsoft.com/directx"

    # The life of a lease. The fence makes any `settle_after` safe; a short one only wastes slow attempts.
    settle_after: float = 30.0
    sweep_interval: float = 30.0
    expiry_warning: float = 300.0
    eviction_grace: float = 300.0
    max_termination_grace: float = 3600.0
    restore_grace: float = 300.0
    node_lost_after: float = 300.0
    lease_retention: float = 3600.0
    ledger_retention: float = 3600.0
    overuse_policy: str = "protect"
    overuse_grace: float = 120.0
    overuse_exempt_namespaces: tuple[str, ...] = ("kube-system", "gpu-operator", "nvidia-gpu-operator")

    parking_enabled: bool = True
    parking_timeout: float = 300.0
    wake_deadline: float = math.inf
    parking_turn: float = 120.0
    return_for: float = 86400.0

    # What a card costs for an hour, by model. Only reports use it.
    prices: Json = {}
    currency: str = "USD"

    # On the node.
    delivery: str = "env"
    driver_dir: str = ""
    mig_enabled: bool = False
    slots: int = 256
    margin_mib: int = 256
    unified_memory_mib: int = 0
    probe_interval: float = 5.0
    probe_timeout: float = 10.0
    idle_after: float = 300.0
    serial_start: bool = False
    serial_start_timeout: float = 600.0

    ignored_xids: tuple[int, ...] = _HARMLESS_XIDS
    fatal_xids: tuple[int, ...] = _FATAL_XIDS

    @classmethod
    def load(cls, path: Path | None) -> "Settings":
        if path is None:
            return cls()
        known, written = {_camel_case(setting.name): setting.name for setting in fields(cls)}, _read(path)
        if unknown := sorted(written.keys() - known.keys()):
            raise InvalidSettings(f"{path}: unknown setting {unknown[0]!r}; use a chart and an image of one version")
        defaults = cls()
        return cls(
            **{known[key]: _checked(key, value, getattr(defaults, known[key])) for key, value in written.items()}
        )

    def __post_init__(self) -> None:
        if self.overuse_policy not in ("protect", "warn", "evict"):
            raise InvalidSettings(f"overusePolicy is {self.overuse_policy!r}; write protect, warn or evict")

        if self.delivery not in ("env", "cdi", "devices"):
            raise InvalidSettings(f"delivery is {self.delivery!r}; write env, cdi or devices")
        if self.delivery == "devices" and not self.driver_dir:
            raise InvalidSettings("delivery is devices, so set driverDir to the host's folder with the driver's lib64")
        if self.autoscaler not in ("", *KEEP_ANNOTATIONS):
            raise InvalidSettings(f"autoscaler is {self.autoscaler!r}; write {' or '.join(KEEP_ANNOTATIONS)}")
        for shape in self.node_shapes:
            try:
                Shape.from_json(shape)
            except ValueError as error:
                raise InvalidSettings(f"the node shape {shape['name']}: {error}") from error
        if self.max_termination_grace < 1:
            raise InvalidSettings("maxTerminationGrace is under a second, which would delete pods by force; raise it")


def _read(path: Path) -> Json:
    try:
        written = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise InvalidSettings(f"cannot read the settings in {path}: {error}") from error
    if not isinstance(written, dict):
        raise InvalidSettings(f"{path} must hold one JSON object")
    return written


def _camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name.replace("_mib", "MiB"))


def _checked(key: str, value: Any, default: Any) -> Any:
    if default == math.inf and value == NO_LIMIT:
        return default
    if isinstance(default, float):
        try:
            return float(parse_duration(value) if isinstance(value, str) else value)
        except (TypeError, ValueError) as error:
            raise InvalidSettings(f"{key}: {error}") from error
    if isinstance(default, tuple) and isinstance(value, list):
        return tuple(value)
    if type(value) is not type(default):
        raise InvalidSettings(f"{key} is {value!r}; write a value like {json.dumps(default)}")
    return value
