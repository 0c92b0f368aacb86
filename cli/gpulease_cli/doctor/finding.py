"""What a check found. `-o json` prints a list of these."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    """How bad a finding is. Only a fault makes `doctor` fail."""

    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAULT = "fault"


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`'s report, with the fix if there is one."""

    check: str
    status: Status
    message: str
    fix: str | None = None
