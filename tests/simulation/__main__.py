"""Runs seeds of the simulation: `python -m tests.simulation 0..999`, or `python -m tests.simulation 17 --trace`."""

import json
import os
import sys
from collections import Counter

import click

from tests.simulation import sabotage
from tests.simulation.run import simulate


def _seeds(context, parameter, text):
    first, _, last = text.partition("..")
    if not first.isdecimal() or not (last or first).isdecimal() or int(last or first) < int(first):
        raise click.BadParameter("write one seed, such as 17, or a range, such as 0..999")
    return range(int(first), int(last or first) + 1)


@click.command(help=__doc__)
@click.argument("seeds", callback=_seeds)
@click.option("--trace", is_flag=True, help="Print every write and fault.")
@click.option("--without", type=click.Choice(list(sabotage.SAFEGUARDS)), help="Take a safeguard out of the product.")
@click.option("--first", is_flag=True, help="Stop at the first seed that fails.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each seed.")
def command(seeds, trace, without, first, as_json):
    if without:
        sabotage.remove(without)
    seen, failures = Counter(), Counter()
    for seed in seeds:
        outcome = simulate(seed, click.echo if trace else None)
        seen.update({"seeds": 1, **outcome.seen})
        if as_json:
            click.echo(json.dumps(outcome._asdict()))
        elif outcome.failure:
            click.echo(f"seed {seed}: {': '.join(outcome.failure)}")
        if outcome.failure:
            failures[f"FAILED: {outcome.failure[0]}"] += 1
            if first:
                break
    if not as_json:
        for what, count in (*sorted(seen.items()), *failures.most_common(), ("seeds failed", failures.total())):
            click.echo(f"{count:>12,} {what}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    # The order of a set of strings decides which write goes first, so it is part of what a seed must fix.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    command()
