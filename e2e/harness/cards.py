"""The node's four simulated cards."""

from tests.support import nvml
from tests.support.libcuda import FAKE_DRIVER

GRANTABLE_MIB = 16384
TOTAL_MIB = GRANTABLE_MIB + 512 + 256  # the driver's reserve, and the chart's margin


def healthy_cards():
    return nvml.cards(4, model="Tesla T4", total_mib=TOTAL_MIB, reserved_mib=512)


UUIDS = [card.uuid for card in healthy_cards()]
# The plugin's self-test and its helper reach these cards through the fake kernel driver.
FAKE_DRIVER_ENV = [
    {"name": "LD_PRELOAD", "value": f"/nvml/{FAKE_DRIVER}"},
    {"name": "FAKE_CARDS", "value": ",".join(UUIDS)},
]
