"""The web page on a large cluster that keeps changing, in a real browser."""

import os
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median

import click
import psutil
from playwright.sync_api import Page, expect

from bench.harness import timing
from bench.harness.contenders import GpuLease
from bench.harness.population import populate
from bench.harness.rig import Rig, rig_for
from gpulease.kube.api import LEDGERS
from gpulease.model.ledger import Ledger
from gpulease_sandbox.plan import Plan
from tests.support.browser import chromium, links
from tests.support.cli import SCRIPTS, Running

_CHANGES_A_SECOND = 5
_WAITERS = 100


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(50, 5000), default=1000, help="Each has 10 holders.")
@click.option("--rounds", type=click.IntRange(1), default=10)
def main(nodes: int, rounds: int) -> None:
    """Time each step from the click or the key until the browser shows the result."""
    names, rng = [f"gpu-node-{number:04}" for number in range(nodes)], random.Random(1)
    with rig_for(Plan(without=("operator", "nodes"))) as rig:
        populate(rig, names, 10, rng, with_pods=True)
        timing.create_all(rig, [GpuLease(rig, 100).pod(timing.fresh_name()) for _ in range(_WAITERS)])
        with timing.leases_with(rig, phase="Active") as active:
            rig.sandbox.start("operator")
            active.number(10 * nodes)
        rig.wait_quiet()
        threading.Thread(target=_stir, args=(rig, names, rng, done := threading.Event())).start()
        environment, start = os.environ | {"KUBECONFIG": str(rig.sandbox.kubeconfig)}, time.perf_counter()
        command = Running([SCRIPTS / "gpulease", "ui", "--port=0", "--no-browser", "--min-age=0s"], environment, False)
        try:
            link, process = links(command)[0], psutil.Process(command.process.pid)
            ready = time.perf_counter() - start
            with chromium() as browser:
                steps = _browse(browser.new_page(), link, names, rounds)
                process.cpu_percent()
                time.sleep(20)
                cpu, memory = process.cpu_percent(), process.memory_info().rss >> 20
        finally:
            done.set()
            command.process.kill()
        click.echo(f"\n{rig.describe()}\n{nodes} nodes, {10 * nodes} holders and {_WAITERS} waiters.")
        click.echo(
            f"The command is ready in {ready:.1f} s. With a page open it takes {cpu:.0f}% of a core, {memory} MiB."
        )
        for step, seconds in steps.items():
            click.echo(f"{step:16} median {median(seconds):.2f} s, at worst {max(seconds):.2f} s")


def _browse(page: Page, link: str, names: list[str], rounds: int) -> dict[str, list[float]]:
    steps = defaultdict(list)

    def timed(step: str, act: Callable[[], object], selector: str, text: str) -> None:
        start = time.perf_counter()
        act()
        shown = "([selector, text]) => document.querySelector(selector)?.textContent.includes(text)"
        while not page.evaluate(shown, [selector, text]):
            time.sleep(0.01)
        steps[step].append(time.perf_counter() - start)
        time.sleep(0.4)

    def go(target: str) -> Callable[[], object]:
        return lambda: page.evaluate("target => location.hash = target", target)

    timed("first view", lambda: page.goto(link), ".node h2", names[0])
    for number in range(1, rounds + 1):
        timed("next page", go("#/cards?page=2"), ".node h2", names[24])
        timed("search", lambda at=-number: page.get_by_label("Search").fill(names[at]), ".node h2", names[-number])
        timed("waste", go("#/waste"), ".spare", "Gi")
        timed("queue and why", go("#/queue"), ".why", "NeverFits")
        timed("cards", go("#/cards"), ".node h2", names[0])
    expect(page.get_by_text("● Live")).to_be_visible()
    return steps


def _stir(rig: Rig, names: list[str], rng: random.Random, done: threading.Event) -> None:
    """Nodes report new use, and the operator carries it into the leases."""
    while not done.wait(1 / _CHANGES_A_SECOND):
        body = Ledger.to_json(Ledger.from_json(rig.api.get(LEDGERS, rng.choice(names))))
        share = rng.choice(body["status"]["grants"])["devices"][0]
        share["usedMiB"] = rng.randint(1, share["memoryMiB"] // 2)
        rig.api.replace(LEDGERS, body, "status")


if __name__ == "__main__":
    main()
