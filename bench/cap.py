"""What the cap's library adds to calls of NVIDIA's real libcuda, on the fake kernel driver. Needs a C compiler."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from statistics import median, quantiles

import click

from tests.cap.cuda.node import environment
from tests.cap.rig import SOURCE, Pod, Program, build_library
from tests.support.libcuda import build_fake_driver, fetch_libcuda

_CALLS = ("an allocation", "a free", "a launch")
_WITHOUT = "no library"
# Two processes of one program differ by some tens of nanoseconds in a launch, so each contender has several.
_TIMED_PROCESSES = 8


@click.command(context_settings={"show_default": True})
@click.option("--held", type=click.IntRange(0, 4000), default=100, help="Allocations that each process holds.")
@click.option("--rounds", type=click.IntRange(1), default=20)
@click.option(
    "--beside",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Another checkout's device_plugin/cap, to time in the same run.",
)
def main(held: int, rounds: int, beside: Path | None) -> None:
    """Time the same program with and without the library, in turns, in a pod of 8 processes."""
    sources = {_WITHOUT: SOURCE, "this library": SOURCE} | ({str(beside): beside} if beside else {})
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        program, fake_driver = folder / "cuda_calls", build_fake_driver(folder)
        subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_name("cuda_calls.c"), "-ldl"], check=True)
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        processes = {}
        for number, (contender, source) in enumerate(sources.items()):
            (home := folder / str(number)).mkdir()
            pod = Pod(home, build_library(home, '-DFOLDER="pod"', source=source), None)
            stack.callback(pod.close)
            pod.grant(80_000)
            env = environment(fetch_libcuda(), fake_driver, pod.uuids[:1])
            if contender != _WITHOUT:
                env["LD_PRELOAD"] = f"{pod.library} {fake_driver}"
            processes[contender] = [pod.run(Program, [program, str(held)], **env) for _ in range(_TIMED_PROCESSES)]
        for process in (process for of_pod in processes.values() for process in of_pod):
            _timed(process)  # it has started once it answers
        times: dict[str, list[list[int]]] = {contender: [] for contender in sources}
        for _ in range(rounds):
            for turn in zip(*processes.values(), strict=True):
                for contender, process in zip(processes, turn, strict=True):
                    times[contender].append(_timed(process))
    without = times.pop(_WITHOUT)
    for index, call in enumerate(_CALLS):
        click.echo(f"{call}: {median(plain[index] for plain in without):.0f} ns with no library")
        for contender, measured in times.items():
            low, middle, high = quantiles(
                own[index] - plain[index] for own, plain in zip(measured, without, strict=True)
            )
            click.echo(f"  {contender} adds {middle:.0f} ns (quartiles {low:.0f} and {high:.0f})")


def _timed(program: Program) -> list[int]:
    """It is stopped between its turns, since its fake GPU polls. That thread shares a core with the timed one."""
    program.process.send_signal(signal.SIGCONT)
    nanoseconds = program("measure")
    program.process.send_signal(signal.SIGSTOP)
    return nanoseconds


if __name__ == "__main__":
    main()
