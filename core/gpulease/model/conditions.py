"""The conditions in a status, in Kubernetes' usual form."""

from collections.abc import Iterable
from typing import Annotated

from gpulease.model.stored import Stored, Time


class Condition(Stored, frozen=True):
    type: Annotated[str, "Which condition."]
    status: Annotated[str, "True or False."]
    reason: Annotated[str, "Why, in one word."] = ""
    message: Annotated[str, "Why, in a sentence."] = ""
    last_transition_time: Annotated[Time | None, "When the status last changed."] = None
    observed_generation: Annotated[int, "The generation that it was judged on."] = 0

    @property
    def is_true(self) -> bool:
        return self.status == "True"


def find_condition(conditions: Iterable[Condition], kind: str) -> Condition | None:
    return next((condition for condition in conditions if condition.type == kind), None)
