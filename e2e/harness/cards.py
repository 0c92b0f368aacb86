"""The node's four simulated cards."""

from tests.support import nvml

GRANTABLE_MIB = 16384
TOTAL_MIB = GRANTABLE_MIB + 512 + 256  # the driver's reserve, and the chart's margin


def healthy_cards():
    return nvml.cards(4, model="Tesla T4", total_mib=TOTAL_MIB, reserved_mib=512)


UUIDS = [card.uuid for card in healthy_cards()]
