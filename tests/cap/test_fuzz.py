"""Seeded nonsense for the library's view of ioctls and of the `limits` file, under the sanitizers."""

import os
import random
import subprocess

import pytest

from gpulease_device_plugin.capping import cap_files
from tests.cap.rig import HERE, SOURCE, Pod, Process

SEEDS = range(int(os.environ.get("GPULEASE_FUZZ_SEEDS", "12")))
FLAGS = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
MODE = slice(8, 12)


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    """The library finds the pod's files beside itself, so the fuzzer is built into it."""
    folder = tmp_path_factory.mktemp("fuzzer")
    sources = [HERE / "fuzz.c", *(path for path in SOURCE.glob("*.c") if path.name != "main.c")]
    options = "-std=c11", "-g", "-O1", "-fPIC", "-fno-strict-aliasing", "-pthread", *FLAGS
    subprocess.run(["cc", *options, "-shared", "-o", folder / cap_files.LIBRARY, *sources, "-ldl"], check=True)
    subprocess.run(["cc", *FLAGS, "-o", folder / "fuzz", f"-L{folder}", "-lgpulease"], check=True)
    return folder


@pytest.fixture
def pod(fuzzer, tmp_path):
    pod = Pod(tmp_path, fuzzer / cap_files.LIBRARY, [])
    pod.grant(100, 200)
    (pod.folder / cap_files.ANSWERS).unlink()  # or an allocation could wait for the grant to grow
    yield pod
    pod.close()


def run(pod, fuzzer, seed):
    # Older sanitizers crash under the address randomisation of newer kernels.
    argv = ["setarch", "-R", fuzzer / "fuzz", str(seed), "20000"]
    program = pod.run(Process, argv, LD_PRELOAD="", LD_LIBRARY_PATH=str(pod.folder))
    assert program.receive_line() == "freed\n"
    return program


@pytest.mark.parametrize("seed", SEEDS)
def test_any_requests_leave_nothing_counted_once_all_is_freed(pod, fuzzer, seed):
    program = run(pod, fuzzer, seed)
    assert pod.counted == [0, 0] and cap_files.mib_by_pid(pod.folder), "it never charged anything"
    program.end()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_limits_file_harms_neither_the_program_nor_the_plugin(pod, fuzzer, seed):
    rng, path = random.Random(seed), pod.folder / cap_files.LIMITS
    content = bytearray(path.read_bytes())
    for _ in range(rng.randint(1, 8)):
        start, length = rng.randrange(rng.choice([16, 600])), rng.choice([1, 8, 500])
        content[start : start + length] = rng.choice([b"\xff" * length, rng.randbytes(length)])
    content[MODE] = bytes(4)  # in any other mode, a call is meant to wait
    path.write_bytes(content[: rng.choice([None, None, None, rng.randrange(len(content))])])

    program = run(pod, fuzzer, seed)
    assert not any((cap_files.counted_mib(pod.folder) or {}).values())
    assert cap_files.needs_kib(pod.folder) == {}
    program.process.stdin.close()
    assert program.process.wait() == 0
