import errno
import os
import subprocess
import sys

import pytest

from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.capping.cap_files import Flag
from tests.cap.rig import HERE, MIB, NO_MEMORY, OK, UUIDS

CARD_KIB = 83516416
HEAP_FREE, HEAP_INFO, VIRTUAL, IN_HOST_MEMORY = 3, 5, 0x80000, 1 << 25

WAYS = {
    "the usual call": ("alloc",),
    "its shorter layout": ("alloc-shortly",),
    "the oldest call": ("alloc-oldest",),
    "the heap, by size": ("heap", 2),
    "the heap, by pitch": ("heap", 6),
    "the heap, in a range": ("heap", 14),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_an_allocation_past_the_grant_fails_and_the_program_goes_on(pod, way):
    def alloc(handle, mib):
        return program(way[0], 0, handle, mib * MIB, *way[1:])[0]

    pod.grant(100)
    program = pod.start()
    assert [alloc(100, 60), alloc(101, 42), alloc(101, 40), alloc(102, 2)] == [OK, NO_MEMORY, OK, NO_MEMORY]
    assert pod.counted == [100]
    program(*(("heap", 0, 100, 0, HEAP_FREE) if way[0] == "heap" else ("free", 100)))
    assert (pod.counted, alloc(102, 60), program("truth")[0]) == ([40], OK, 100 * 1024)
    assert program.end() == (
        "gpulease: out of GPU memory: 42 MiB more would pass the pod's grant of 100 MiB. "
        "To raise it: kubectl gpulease resize pod/demo -n team --memory SIZE\n"
    )


@pytest.mark.parametrize("trace", sorted((HERE / "traces").glob("*.txt")), ids=lambda path: path.stem)
def test_what_real_programs_asked_of_an_h100_is_counted_and_refused_as_it_was_there(pod, trace):
    pod.grant(4096)
    program, steps = pod.start(), [line.split() for line in trace.read_text().splitlines() if not line.startswith("#")]
    for kind, *numbers in steps:
        if kind == "granted":
            handle, asked, got, total_mib = map(int, numbers)
            assert program("alloc", 0, handle, asked) == [OK, got]
            assert pod.counted[0] - total_mib in (0, 1)  # one rounds up, and the other down
        elif kind == "refused":
            assert program("alloc", 0, 99, *numbers)[0] == NO_MEMORY
        else:
            assert program("free", *numbers) == [OK]
    assert len(steps) > 10


def test_refusals_are_counted_after_the_process_has_died_of_them(pod):
    pod.grant(10)
    with cap_files.open_pipe(pod.folder / cap_files.REFUSALS) as pipe:
        program = pod.start()
        assert [program.alloc(100, 20), program.alloc(101, 8), program.alloc(102, 8)] == [NO_MEMORY, OK, NO_MEMORY]
        program.kill()
        assert [cap_files.drain(pipe), cap_files.drain(pipe)] == [2, 0]


def test_each_card_has_its_own_limit_in_whatever_order_the_program_finds_them(pod):
    pod.grant(10, 20)
    program = pod.start(UUIDS[::-1])
    assert [program.alloc(100, 2, card=0), program.alloc(101, 20, card=1), program.alloc(102, 12, card=2)] == [
        NO_MEMORY,
        OK,
        NO_MEMORY,
    ]
    assert pod.counted == [0, 20]
    assert [program("figures", card)[0] for card in range(3)] == [CARD_KIB, 20 * 1024, 10 * 1024]
    assert "not in GPULEASE_DEVICES" in program.end()


def test_the_grant_is_shown_as_the_card(pod):
    pod.grant(100)
    program, other = pod.start(), pod.start()
    assert [program.alloc(100, 10), other.alloc(100, 30)] == [OK, OK]
    assert program("figures", 0) == [100 * 1024, 60 * 1024]
    shown = {index: program("first-figures", 0, index)[0] // 1024 for index in (7, 8, 9, 10, 18, 22, 32, 27)}
    assert shown == {7: 100, 8: 100, 9: 100, 10: 100, 18: 60, 22: 60, 32: 100, 27: 50 * 1024}
    assert program("heap", 0, 0, 0, HEAP_INFO) == [OK, 100 * MIB, 60 * MIB]


def test_a_running_program_follows_its_limit_up_and_down(pod):
    pod.grant(10)
    program = pod.start()
    assert program.alloc(100, 20) == NO_MEMORY
    pod.grant(30)
    assert program.alloc(100, 20) == OK
    pod.grant(10)
    assert (program.alloc(101, 2), program("figures", 0), pod.counted) == (NO_MEMORY, [10 * 1024, 0], [20])


def test_without_limits_nothing_is_allocated_until_they_come(pod):
    program = pod.start()
    assert program.alloc(100, 2) == NO_MEMORY
    pod.grant(10)
    assert (program.alloc(100, 10), program.alloc(101, 2)) == (OK, NO_MEMORY)
    assert "cannot read the grant" in program.end()


def test_what_takes_no_gpu_memory_is_not_counted(pod):
    pod.grant(10)
    program = pod.start()
    assert program("host", 0, 100, 99 * MIB)[0] == OK
    assert (
        program("heap", 0, 101, 99 * MIB, 2, VIRTUAL)[0]
        == program("heap", 0, 102, 99 * MIB, 6, 0, IN_HOST_MEMORY)[0]
        == OK
    )
    assert program.alloc(100, 4) not in (OK, NO_MEMORY), "the driver refuses a handle that is taken"
    assert (pod.counted, program("unknown-layout")) == ([0], [-1, errno.EINVAL])
    assert program.end() == ""


def test_memory_goes_with_its_device_its_client_or_its_last_handle(pod):
    pod.grant(100, 100)
    program = pod.start()
    assert [program.alloc(100, 10), program.alloc(101, 20), program.alloc(102, 30, card=1)] == [OK] * 3
    assert program("dup", 1, 103, 100) == [OK]
    program("free", 1)
    assert pod.counted == [10, 30]
    program("reset")
    assert pod.counted == [0, 0]


def test_a_child_counts_for_itself_and_exec_and_kill_give_everything_back(pod):
    pod.grant(100)
    program, other = pod.start(), pod.start()
    assert program.alloc(100, 60) == OK
    program("fork")
    assert [program.alloc(100, 42), program.alloc(100, 40), other.alloc(100, 2)] == [NO_MEMORY, OK, NO_MEMORY]
    program("exit")
    assert pod.counted == [60]
    program("exec")
    assert (program.alloc(100, 100), pod.counted) == (OK, [100])
    program.kill()
    assert other.alloc(100, 100) == OK


@pytest.mark.parametrize("carelessness", ["close-files", "touch-count"])
def test_a_program_that_closes_our_file_stays_in_the_sum(pod, carelessness):
    pod.grant(100, 100)
    careless, newcomer = pod.start(), pod.start()
    assert [careless.alloc(100, 60), careless.alloc(101, 30, card=1)] == [OK, OK]
    careless(carelessness)
    assert [newcomer.alloc(100, 42), newcomer.alloc(100, 30), pod.counted] == [NO_MEMORY, OK, [90, 30]]
    assert [careless.alloc(102, 12), careless("free", 100), pod.counted] == [NO_MEMORY, [OK], [30, 30]]
    careless.kill()
    assert pod.counted == [30, 0]


def test_a_child_that_outlives_its_parent_does_not_keep_its_charge(pod):
    pod.grant(100)
    program = pod.start()
    assert program.alloc(100, 60) == OK
    program("fork")
    assert program.alloc(100, 10) == OK
    program.process.kill()
    program.process.wait()
    assert pod.counted == [10]
    program.process.communicate()


def test_memory_that_is_not_libcudas_is_flagged_for_as_long_as_it_is_held(pod):
    pod.grant(100)
    program = pod.start()
    assert (program.alloc(100, 2), cap_files.is_up(pod.folder, Flag.CALLS_ARE_UNSEEN)) == (OK, True)
    assert (program("free", 100), cap_files.is_up(pod.folder, Flag.CALLS_ARE_UNSEEN)) == ([OK], False)


def test_a_second_handle_on_another_card_is_flagged_as_shared(pod):
    pod.grant(100, 100)
    program = pod.start()
    assert [program.alloc(100, 2), *program("dup", 0, 101, 100)] == [OK, OK]
    assert not cap_files.is_up(pod.folder, Flag.SHARES_MEMORY)
    assert program("dup", 1, 102, 100) == [OK] and cap_files.is_up(pod.folder, Flag.SHARES_MEMORY)


def test_of_processes_that_race_exactly_as_many_win_as_fit(pod):
    pod.grant(50)
    programs = [pod.start() for _ in range(12)]
    for _ in range(40):
        for program in programs:
            program.send("alloc", 0, 100, 10 * MIB)
        assert sorted(program.receive()[0] for program in programs) == [OK] * 5 + [NO_MEMORY] * 7
        assert pod.counted == [50]
        for program in programs:
            program("free", 100)


def test_no_table_overflows(pod):
    pod.grant(1000)
    program = pod.start()
    assert (program("alloc-many", 0, 100, 4096, 204_800), pod.counted) == ([204_800], [800])
    program("reset")
    assert pod.counted == [0]


def test_a_pod_that_locks_the_whole_file_gets_nothing_and_cannot_hang_the_plugin(pod):
    pod.grant(100)
    script = "import fcntl, sys; file = open(sys.argv[1]); fcntl.lockf(file, fcntl.LOCK_SH); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, pod.folder / "count"], **pipes) as locker:
        locker.stdout.readline()
        assert (pod.start().alloc(100, 2), cap_files.counted_mib(pod.folder)) == (NO_MEMORY, None)
        locker.kill()


def test_a_program_without_a_gpu_notices_nothing(pod):
    pod.grant(100)
    script = "import os; os.isatty(0); print(os.listdir('/proc/self/fd'), open('/proc/self/maps').read())"
    env = os.environ | {"LD_PRELOAD": pod.library}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("['0', '1', '2', '3'] ")
    assert "libgpulease.so" in result.stdout and "pod/limits" not in result.stdout


def test_the_first_ioctl_waits_for_no_loader_and_leaves_its_error(pod, tmp_path):
    """A library's constructor runs with the loader's lock held, and this one waits for a thread that calls ioctl."""
    (tmp_path / "plugin.c").write_text("""
        #include <pthread.h>
        #include <sys/ioctl.h>
        static void *ask(void *count) { ioctl(0, FIONREAD, count); return 0; }
        __attribute__((constructor)) static void start(void) {
            pthread_t thread; int count; pthread_create(&thread, 0, ask, &count); pthread_join(thread, 0);
        }""")
    (tmp_path / "host.c").write_text("""
        #include <dlfcn.h>
        #include <sys/ioctl.h>
        int main(int count, char **arguments) {
            void *loaded = dlopen(arguments[1], RTLD_NOW);
            ioctl(0, FIONREAD, &count);
            return loaded ? 10 : dlerror() ? 11 : 12;
        }""")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "plugin.c", "-o", "plugin.so"], cwd=tmp_path, check=True)
    subprocess.run(["cc", "host.c", "-o", "host", "-ldl"], cwd=tmp_path, check=True)
    env = os.environ | {"LD_PRELOAD": pod.library}
    runs = (
        subprocess.run(["./host", name], cwd=tmp_path, env=env, timeout=60) for name in ("./plugin.so", "./none.so")
    )
    assert [run.returncode for run in runs] == [10, 11]
