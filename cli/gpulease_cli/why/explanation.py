"""What `why` answers. `-o json` prints exactly this."""

from msgspec import Struct
from rich.text import Text

from gpulease.model.lease_fields import Phase
from gpulease.model.reasons import HOPELESS
from gpulease.model.shares import LEASE, Holder
from gpulease_cli.terminal import line


class Explanation(Struct):
    """The answer of `why` for one holder: a summary, the figures behind it, and the fixes."""

    holder: Holder
    phase: str
    reason: str
    summary: str  # goes on from the holder's name
    details: list[str] = []
    fixes: list[str] = []

    @property
    def noun(self) -> str:
        return "Reservation" if self.holder.kind == LEASE else self.holder.kind

    def lines(self) -> list[Text]:
        colour = "green" if self.phase == Phase.ACTIVE else "red" if self.reason in HOPELESS else "yellow"
        name = f"{self.noun} {self.holder.namespace}/{self.holder.name}"
        lines = [line((name, "bold"), f" {self.summary}: ", (self.reason, f"bold {colour}"))]
        lines += [line(f"  {detail}") for detail in self.details]
        if self.fixes:
            lines += [line(), line(("What would help", "bold")), *(line(f"  - {fix}") for fix in self.fixes)]
        return lines


class GangExplanation(Explanation):
    """Its holder is the gang's lease."""

    @property
    def noun(self) -> str:
        return "Gang"
