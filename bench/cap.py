"""What the cap's library adds to each call, against the stand-in driver. Needs a C compiler."""

import tempfile
from pathlib import Path
from statistics import median

import click

from tests.cap.rig import OK, Pod, build_library, build_program

_CALLS = ("an allocation", "a free", "another call to the driver", "an ioctl of another file", "mmap and munmap")
_CALLS_PER_ROUND = 5000


@click.command(context_settings={"show_default": True})
@click.option("--processes", type=click.IntRange(1, 200), default=8, help="That hold memory in the pod.")
@click.option("--held", type=click.IntRange(1, 200_000), default=1000, help="Allocations that the timed one holds.")
@click.option("--rounds", type=click.IntRange(1), default=21)
def main(processes: int, held: int, rounds: int) -> None:
    """Time the same program with and without the library, in turns."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pod = Pod(folder, [build_program(folder)], {"LD_PRELOAD": str(build_library(folder))})
        pod.grant(8192)
        try:
            capped, *others = (pod.start() for _ in range(processes))
            plain = pod.start(LD_PRELOAD="")
            assert all(other.alloc(100, 10) == OK for other in others)
            assert all(each("alloc-many", 0, 100, 4096, held) == [held] for each in (plain, capped))
            times = [[each("measure", _CALLS_PER_ROUND) for each in (plain, capped)] for _ in range(rounds)]
        finally:
            pod.close()
    for index, call in enumerate(_CALLS):
        without, added = median(each[0][index] for each in times), [each[1][index] - each[0][index] for each in times]
        spread = f"{min(added) / 1000:.2f} to {max(added) / 1000:.2f}"
        click.echo(f"{call}: {without / 1000:.2f} µs without, and {median(added) / 1000:.2f} µs more with ({spread})")


if __name__ == "__main__":
    main()
