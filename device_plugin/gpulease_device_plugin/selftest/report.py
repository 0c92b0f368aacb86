"""`--selftest`: the self-test with no cluster, printed so that it can go into a bug report as it is."""

import platform
from importlib.metadata import version

import click

from gpulease.model.card import Health
from gpulease_device_plugin.hardware.machine import NvmlMachine
from gpulease_device_plugin.machine import CardReading, ProbeFailed
from gpulease_device_plugin.selftest.schedule import BOOKING_MIB
from gpulease_device_plugin.selftest.trial import CudaSelfTester


async def print_self_test(machine: NvmlMachine, tester: CudaSelfTester) -> None:
    """Tests the emptiest card of each model. Raises ClickException unless all have passed."""
    click.echo(f"gpulease {version('gpulease')}, library {tester.build}, {platform.platform()}")
    try:
        cards = await machine.probe()
    except ProbeFailed as error:
        raise click.ClickException(str(error)) from error
    testable = [card for card in cards if card.health is Health.HEALTHY and not card.instance]
    if not testable:
        raise click.ClickException("there is no healthy GPU outside MIG mode to test; --probe shows the cards")
    passed = True
    for card in {card.model: card for card in sorted(testable, key=_free_mib)}.values():
        click.echo(f"\nGPU {card.index}: {card.model}, {card.total_mib} MiB, driver {card.driver}")
        if _free_mib(card) < (memory_mib := min(BOOKING_MIB, card.capacity_mib)):
            click.echo(f"It was not tested: that takes {memory_mib} MiB, and {_free_mib(card)} MiB are free.")
            passed = False
            continue
        outcome = await tester.run(card, memory_mib, parking=True, on_step=_print_step)
        click.echo(f"The cap {_verdict(outcome.cap_failure)}. Parking {_verdict(outcome.park_failure)}.")
        passed &= not outcome.park_failure
    if not passed:
        raise click.ClickException("the self-test has not passed")


def _free_mib(card: CardReading) -> int:
    return max(card.capacity_mib - (card.used_mib or 0), 0)


def _print_step(title: str, has_passed: bool, detail: str) -> None:
    click.echo(f"  {'ok' if has_passed else 'FAILED':8}{title}: {detail}")


def _verdict(failure: str) -> str:
    return "does not work here" if failure else "works"
