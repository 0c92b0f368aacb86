"""Seeded runs in which the count must equal the driver's own books, under the address and thread sanitizers."""

import random

import pytest

from tests.cap.rig import MIB, NO_MEMORY, OK, Pod, build_library, build_program

LIMITS = 300, 200, 100


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def sanitized(request, tmp_path_factory):
    """The library is preloaded as in a pod, and so comes before the sanitizer's own."""
    folder, flags = tmp_path_factory.mktemp("sanitized"), (f"-fsanitize={request.param}", "-fno-sanitize-recover=all")
    return build_library(folder, *flags), build_program(folder, *flags)


@pytest.fixture
def pod(sanitized, tmp_path, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    library, program = sanitized
    # Older sanitizers crash under the address randomisation of newer kernels.
    pod = Pod(tmp_path, library, ["setarch", "--addr-no-randomize", program])
    pod.grant(*LIMITS)
    yield pod
    pod.close()


def held_kib(programs):
    return [sum(each) for each in zip(*(program("truth") for program in programs), strict=True)]


def in_mib(kib):
    return [-(-each // 1024) for each in kib]


@pytest.mark.parametrize("seed", range(3))
def test_the_count_is_what_the_driver_holds_and_only_what_does_not_fit_is_refused(pod, seed):
    rng, programs, verdicts = random.Random(seed), [pod.start() for _ in range(3)], set()
    for _ in range(400):
        program, card, handle = rng.choice(programs), rng.randrange(3), rng.randrange(100, 112)
        size, before = rng.choice((rng.randint(1, 2 * MIB), rng.randint(1, 90 * MIB))), held_kib(programs)
        step = rng.choices(("alloc", "heap", "dup", "free", "reset", "kill"), (30, 10, 10, 20, 1, 0.5))[0]
        if step in ("alloc", "heap"):
            status = program(step, card, handle, size, rng.choice((2, 6, 14)))[0]
            fits = before[card] * 1024 + -(-size // (2 * MIB)) * 2 * MIB <= LIMITS[card] * MIB
            assert (status != NO_MEMORY) == fits
            verdicts.add(status)
        elif step == "dup":
            program(step, card, handle, rng.randrange(100, 112))
        elif step == "kill":
            program.kill()
            programs[programs.index(program)] = pod.start()
        else:
            program(step, handle)
        assert pod.counted == in_mib(held_kib(programs))
    assert {OK, NO_MEMORY} <= verdicts
    assert all("Sanitizer" not in program.end() for program in programs)


@pytest.mark.parametrize("seed", range(2))
def test_threads_of_several_processes_never_pass_the_limit_or_lose_count(pod, seed):
    programs = [pod.start() for _ in range(2)]
    for number, program in enumerate(programs):
        program.send("churn", 2 * seed + number)
    for program in programs:
        program.receive()
    held = in_mib(held_kib(programs))
    assert pod.counted == held and all(0 < mib <= limit for mib, limit in zip(held, LIMITS, strict=True))
    assert all("out of GPU memory" in program.end() for program in programs)
