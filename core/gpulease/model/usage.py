"""The metrics by which the operator tells `report` what was used."""

from enum import StrEnum

CARD_SECONDS = "gpulease_card_seconds_total"
WORKLOAD_CARD_SECONDS = "gpulease_workload_card_seconds_total"
METERED_UNTIL = "gpulease_metered_until_seconds"
CARD_PRICE = "gpulease_card_price_per_hour"


class CardState(StrEnum):
    """Used, idle and borrowed overlap, and are each of what is granted. What is parked is not granted meanwhile."""

    GRANTED = "granted"
    USED = "used"
    IDLE = "idle"
    PARKED = "parked"
    BORROWED = "borrowed"
