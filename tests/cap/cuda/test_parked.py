"""What a parked program meets, and what keeps a program from being parked."""

import shutil
import sys
import time

import pytest

from gpulease_device_plugin.machine import Mode
from gpulease_device_plugin.parking.mover import MoveFailed
from tests.cap.cuda.node import LIMIT_MIB, OUT_OF_MEMORY, TENANT
from tests.support.waiting import consistently

pytestmark = pytest.mark.slow

RELEASE = "cuda.cuMemRelease(handle)"
UNMAP = "cuda.cuMemUnmap(memory, c_size_t(2 << 20))"


def test_memory_leaves_the_card_and_comes_back_whole(node):
    tenant = node.start("start()", "work()", "allocate_from_pool(4)", "create(2)", "map_created(2)", "allocate(64)")
    before = node.used_mib
    for text in ("first", "second"):
        assert tenant(f"write({text!r}, 64)") == 0 and not node.obstacle()
        node.park()
        assert (node.used_mib, tenant("ctypes.CDLL(None).fake_used_kib(0)")) == (0, 0)
        assert not node.hears_sign(within=0.3), "libcuda's own threads wait too, and are no sign"
        assert node.ask_parked(tenant, f"holds({text!r}, 64)") == (True, True)
        assert (node.used_mib, tenant("launch() or synchronize()")) == (before, 0)


def test_the_plugin_hears_of_a_waiting_call_without_looking_for_it(node):
    tenant = node.start("start()", "work()")
    node.park()
    tenant.send("__import__('time').sleep(0.5) or launch()")
    assert node.hears_sign(within=20), "it looks by itself only once a minute"
    assert not tenant.has_answered() and node.restore() and tenant.receive() == 0
    assert not node.hears_sign(within=0.1)


def test_a_program_on_two_cards_is_parked_and_asks_about_each(node):
    tenant = node.start("start(0)", "start(1)", "allocate(8)", "write('a')")
    awake = tenant("free_and_total()")
    node.park()
    assert node.pod.counted == [0, 0]
    assert node.ask_parked(tenant, "free_and_total()") == (awake, True) and tenant("holds('a')") is True


def test_a_full_pod_is_parked_and_the_slack_is_only_the_drivers(node):
    node.pod.grant(192, 192)
    tenant = node.start("start()")
    assert tenant("fill()") == OUT_OF_MEMORY
    node.checkpointer.set_mode("id", Mode.PARKING)
    assert tenant("allocate(2)") == OUT_OF_MEMORY
    node.park()
    assert node.ask_parked(tenant, "allocate(2)") == (OUT_OF_MEMORY, True)


def test_a_pool_that_gives_back_what_it_got_before_a_refusal_is_parked(node):
    tenant = node.start("start()", "work()")
    assert tenant(f"allocate_from_pool({LIMIT_MIB})") == OUT_OF_MEMORY
    node.park()
    assert node.ask_parked(tenant, "allocate_from_pool(256)") == (0, True)


@pytest.mark.parametrize("remedy", ["allocate_from_pool(64)", "cuda.cuMemPoolTrimTo(pool, c_size_t(0))"])
def test_a_pool_that_keeps_it_is_not_parked_until_that_is_used_or_released(node, remedy):
    """The driver would answer the checkpoint with error 801."""
    tenant = node.start("start()", "work()", "keep_pool_memory()")
    node.pod.grant(node.used_mib + 80, LIMIT_MIB)
    assert tenant("allocate_from_pool(256)") == OUT_OF_MEMORY
    assert "a part of an allocation that failed" in node.obstacle()
    assert tenant(remedy) == 0 and not node.obstacle()
    node.park()
    assert node.ask_parked(tenant, "launch()") == (0, True)


def test_a_new_process_waits_and_gets_nothing_until_the_parked_ones_have_theirs(node):
    node.pod.grant(300, 300)
    old = node.start("start()", "allocate(128)", "write('a')")
    node.park()
    new = node.start()
    new.send("start() or allocate(128)")
    assert node.hears_sign()
    node.checkpointer.set_mode("id", Mode.RESTORING)
    consistently(lambda: not new.has_answered(), 0.3)
    assert node.restore() and (new.receive(), old("holds('a')")) == (OUT_OF_MEMORY, True)


def test_threads_that_poll_get_the_same_answers_all_through_parks_and_restores(node):
    tenant = node.start("start()", "work()", "synchronize()")
    awake = tenant("synchronize_and_query()")
    assert awake[0] == (0,) and awake[1] > 0
    tenant("pollers.start(2)")
    for _ in range(4):
        node.park()
        time.sleep(0.1)
        assert node.restore()
    assert tenant("pollers.stop()") == {awake}


@pytest.mark.parametrize("name", ["cuda-app", "cudaface"])
def test_a_program_whose_name_begins_with_cuda_wakes(node, tmp_path, name):
    (tmp_path / name).symlink_to(shutil.which(sys.executable))
    tenant = node.start("start()", "work()", program=(tmp_path / name, "-I", "-S", TENANT))
    assert tenant("open('/proc/self/comm').read()") == f"{name}\n"
    for expression in ("launch()", "free()"):
        node.park()
        assert node.ask_parked(tenant, expression) == (0, True)


def test_cpu_code_keeps_its_pinned_memory(node):
    tenant = node.start("start()", "pin(4)")
    node.park()
    assert node.ask_parked(tenant, "ctypes.memset(pinned, 7, 4 << 20) and 0") == (0, False)
    assert node.restore() and tenant("set(ctypes.string_at(pinned, 4 << 20))") == {7}


def test_a_parked_program_can_start_another_and_can_end(node):
    tenant = node.start("start()", "work()")
    node.park()
    assert node.ask_parked(tenant, "__import__('os').system('true')")[0] == 0
    node.park()
    assert node.ask_parked(tenant, "(os := __import__('os')).waitpid(os.fork() or os._exit(0), 0)[1]")[0] == 0
    node.park()
    tenant.process.stdin.close()
    while tenant.process.poll() is None:
        assert not node.hears_sign(within=0.1) or node.restore()
    assert tenant.process.returncode == 0


def test_a_parked_program_that_has_lost_its_name_is_not_left_behind(node):
    tenant = node.start("start()", "work()", "write('a')")
    node.park()
    assert tenant("len(open('pod/count').read())") == 0
    assert not node.restore()
    assert node.ask_parked(tenant, "holds('a')") == (True, True)


@pytest.mark.parametrize(
    ("calls", "reason", "undoing"),
    [
        (["allocate_managed(2)"], "managed memory", ["free()"]),
        (["pin(1, WRITE_COMBINED)"], "write-combined", ["cuda.cuMemFreeHost(pinned)"]),
        (["create(2, ON_NUMA_NODE)"], "host memory from cuMemCreate", [RELEASE]),
        (["create(2, ON_HOST)", "map_created(2, ON_HOST)", RELEASE], "host memory from cuMemCreate", [UNMAP]),
        (["allocate(8)", "cuda.cuIpcGetMemHandle(create_string_buffer(64), memory)"], "shares GPU memory", None),
        (
            ["create(2, exportable=True)", "cuda.cuMemExportToShareableHandle(byref(c_uint64()), handle, 1, None)"],
            "shares GPU memory",
            None,
        ),
    ],
    ids=["managed", "write-combined", "on a NUMA node", "mapped from the host", "IPC", "exported"],
)
def test_what_cannot_be_parked_safely_is_known_beforehand(node, calls, reason, undoing):
    tenant = node.start("start()", *calls)
    assert reason in node.obstacle()
    with pytest.raises(MoveFailed, match=reason):
        node.park()
    assert node.checkpointer.mode("id") is Mode.AWAKE
    if undoing:
        assert [tenant(call) for call in undoing] == [0] * len(undoing)
    else:
        tenant.end()
    assert not node.obstacle()
    node.park()
    assert node.restore()


def test_what_is_allocated_just_before_the_lock_still_stops_the_checkpoint(node, monkeypatch):
    def allocate_and_set_mode(grant_id, mode):
        monkeypatch.undo()
        assert tenant("pin(1, WRITE_COMBINED)") == 0
        node.checkpointer.set_mode(grant_id, mode)

    tenant = node.start("start()")
    with monkeypatch.context() as monkeypatch:
        monkeypatch.setattr(node.checkpointer, "set_mode", allocate_and_set_mode)
        with pytest.raises(MoveFailed, match="write-combined"):
            node.park()
    assert tenant("ctypes.memset(pinned, 7, 8) and 0") == 0
    assert node.restore() and tenant("allocate(2)") == 0
