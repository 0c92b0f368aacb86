"""What a check found. `-o json` prints a list of these."""

from enum import StrEnum

from msgspec import Struct


class Status(StrEnum):
    """How bad a finding is. Only a fault makes `doctor` fail."""

    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAULT = "fault"


class Finding(Struct, frozen=True):
    """One line of `doctor`'s report, with the fix if there is one."""

    check: str
    status: Status
    message: str
    fix: str | None = None
