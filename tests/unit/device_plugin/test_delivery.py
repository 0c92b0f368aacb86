"""The files of each container, from Allocate to the sweep. That a real runtime takes them is shown in e2e/."""

import json
import os
import shutil
import stat
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from msgspec.structs import replace

from gpulease.model.grant import Library
from gpulease.model.request import Part
from gpulease.settings import Settings
from gpulease_device_plugin.capping import cap_files
from gpulease_device_plugin.capping.limits import NO_LIMIT_MIB, Capping
from gpulease_device_plugin.delivery.courier import Courier
from gpulease_device_plugin.delivery.host import CannotDeliver, Host
from gpulease_device_plugin.delivery.store import Store
from gpulease_device_plugin.machine import Mode
from tests.unit.builders import grant, ledger, pod

NODES_OF = {each: [f"nvidia{minor}"] for minor, each in enumerate("abcd")}.__getitem__
SLOT, OTHER_SLOT = "capped-slot-0", "capped-slot-1"


def nodes(*names):
    return [{"path": f"/dev/{name}"} for name in names]


COMMON = {
    "deviceNodes": nodes("nvidiactl"),
    "mounts": [{"hostPath": "/usr/lib/libnvidia-ml.so.580.1", "containerPath": "/usr/lib/libnvidia-ml.so.580.1"}],
    "hooks": [{"hookName": "createContainer", "path": "/usr/bin/nvidia-cdi-hook"}],
}
BY_CARD = [{"name": str(n), "containerEdits": {"deviceNodes": nodes(f"nvidia{n}", f"dri/card{n}")}} for n in range(3)]
ALL = {
    "name": "all",
    "containerEdits": {"deviceNodes": nodes("nvidia0", "nvidia1", "nvidia2", "nvidia-uvm", "nvidia-caps/x")},
}


class Node:
    def __init__(self, root):
        self.root, self.state, self.library = root, root / "state", root / "library"
        self.library.write_text("first")
        for folder in ("run", "etc/cdi", "dev"):
            (root / folder).mkdir(parents=True)
        self.nvidia_spec("nvidia.com/gpu", [ALL, *BY_CARD])

    def nvidia_spec(self, kind, devices):
        spec = {"cdiVersion": "0.3.0", "kind": kind, "devices": devices, "containerEdits": COMMON}
        (self.root / "etc/cdi/nvidia.yaml").write_text(yaml.safe_dump(spec))

    def plugin(self, delivery="env"):
        return Store(self.state, self.library, Host(self.root), Settings(delivery=delivery, driver_dir="/driver"))

    @property
    def specs(self):
        return [json.loads(path.read_text()) for path in self.root.glob("run/cdi/*")]

    @property
    def leftovers(self):
        return [*self.state.glob("*/*"), *self.root.glob("run/cdi/*")]


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def mounts(reply):
    assert all(each["read_only"] for each in reply["mounts"])
    return {each["container_path"]: Path(each["host_path"]) for each in reply["mounts"]}


def limit_kib(folder):
    return int.from_bytes((folder / "limits").read_bytes()[496:504], "little")


def test_an_uncapped_container_under_env_gets_nothing_whatever_its_slot_had(node):
    node.plugin("cdi").allocate("slot-0", capped=False)
    store = node.plugin()
    assert store.allocate("slot-0", capped=False) == {}
    store.furnish("slot-0", grant("p", 1), NODES_OF, capped=False)
    store.sweep({"p"}, ())
    assert node.leftovers == []


def test_the_library_is_there_before_the_gate_and_the_limit_only_after_it(node):
    store = node.plugin()
    first = mounts(store.allocate(SLOT, capped=True))
    assert first["/etc/ld.so.preload"].read_text() == "/run/gpulease/libgpulease.so\n"
    store.furnish(SLOT, grant("p", 1), NODES_OF, capped=True)
    assert limit_kib(first["/run/gpulease"]) == 1 << 20

    second = mounts(store.allocate(SLOT, capped=True))["/run/gpulease"]
    assert {each.name for each in second.iterdir()} == {"libgpulease.so", "ld.so.preload"}
    modes = {each.name: each.stat().st_mode & 0o777 for each in first["/run/gpulease"].iterdir()}
    assert [modes.pop(pipe) for pipe in ("refusals", "work", "wakes", "holds", "highs")] == [0o666] * 5
    assert set(modes.values()) == {0o644}


def test_containers_share_their_grants_files_and_a_restart_keeps_them(node):
    store = node.plugin()
    one, other = (mounts(store.allocate(slot, capped=True))["/run/gpulease"] for slot in (SLOT, OTHER_SLOT))
    for slot in (SLOT, OTHER_SLOT):
        store.furnish(slot, grant("p", 2), NODES_OF, capped=True)
    store.caps.set_limits("p", {"a": 1024}, {})
    count = (one / "count").stat().st_ino

    node.library.write_text("second")
    store = node.plugin()
    store.furnish(SLOT, grant("p", 2), NODES_OF, capped=True)
    assert (limit_kib(one), limit_kib(other), store.caps.counted("p"), store.caps.counted("q")) == (
        1 << 20,
        1 << 20,
        {"a": 0},
        None,
    )
    assert (one / "count").stat().st_ino == (other / "count").stat().st_ino == count
    assert (one / "libgpulease.so").read_text() == "first"
    assert (
        mounts(store.allocate("capped-slot-2", capped=True))["/run/gpulease"] / "libgpulease.so"
    ).read_text() == "second"


def test_a_container_with_a_part_has_its_own_cap_and_cards(node):
    store, whole = node.plugin("cdi"), grant("p", 4, "ab")
    replies = [store.allocate(slot, capped=True) for slot in (SLOT, OTHER_SLOT)]
    store.furnish(SLOT, whole, NODES_OF, capped=True, part=Part("one", 0, 1, Fraction(1, 4)))
    cap_files.set_mode(store.caps.of("p")[0], Mode.PARKED)
    store.furnish(OTHER_SLOT, whole, NODES_OF, capped=True, part=Part("other", 0, 2, Fraction(3, 4)))
    one, other = (mounts(reply)["/run/gpulease"] for reply in replies)
    assert (limit_kib(one), limit_kib(other), cap_files.mode_of(other)) == (1 << 20, 3 << 20, Mode.PARKED)
    assert (one / "count").stat().st_ino != (other / "count").stat().st_ino
    specs = [each.read_text() for each in node.root.rglob("*gpulease*") if each.is_file() and "cdi" in each.parent.name]
    assert sorted("/dev/nvidia1" in text for text in specs) == [False, True]

    store = node.plugin("cdi")
    store.caps.set_limits("p", {"a": 8192, "b": 8192}, {})
    assert (limit_kib(one), limit_kib(other), store.caps.counted("p")) == (2 << 20, 6 << 20, {"a": 0, "b": 0})


def test_after_a_reboot_the_gate_makes_again_what_was_lost(node):
    store = node.plugin("cdi")
    folder = mounts(store.allocate(SLOT, capped=True))["/run/gpulease"]
    store.furnish(SLOT, grant("p", 1), NODES_OF, capped=True)
    specs = node.specs
    shutil.rmtree(node.root / "run/cdi")
    os.truncate(folder / cap_files.LIMITS, 0)
    node.plugin("env").furnish(SLOT, grant("p", 1), NODES_OF, capped=True)
    assert (node.specs, limit_kib(folder)) == (specs, 1 << 20)


@pytest.mark.parametrize(("slot", "complaint"), [(SLOT, "for another pod"), (OTHER_SLOT, "has lost the cap's files")])
def test_a_slot_that_is_not_the_pods_starts_nothing(node, slot, complaint):
    store = node.plugin()
    store.allocate(SLOT, capped=True)
    store.furnish(SLOT, grant("p", 1), NODES_OF, capped=True)
    with pytest.raises(CannotDeliver, match=complaint):
        store.furnish(slot, grant("q", 1), NODES_OF, capped=True)


@pytest.mark.parametrize(
    ("kind", "devices", "expected"),
    [
        ("nvidia.com/gpu", [ALL, *BY_CARD], nodes("nvidiactl", "nvidia0", "dri/card0", "nvidia2", "dri/card2")),
        ("management.nvidia.com/gpu", [ALL], nodes("nvidiactl", "nvidia0", "nvidia-uvm", "nvidia2")),
    ],
)
def test_a_cdi_device_has_its_own_cards_and_what_nvidia_gives_to_all(node, kind, devices, expected):
    node.nvidia_spec(kind, devices)
    store = node.plugin("cdi")
    (named,) = store.allocate("slot-0", capped=False)["cdi_devices"]
    assert node.specs == []
    store.furnish("slot-0", grant("p", 1, "ac"), NODES_OF, capped=False)
    ((spec, device),) = ((spec, device) for spec in node.specs for device in spec["devices"])
    assert (f"{spec['kind']}={device['name']}", spec["cdiVersion"]) == (named["name"], "0.5.0")
    assert device["containerEdits"] == COMMON | {"deviceNodes": expected}


def test_a_mig_instance_gets_its_capabilities_and_no_cap(node):
    own, other = (nodes("nvidia1", f"nvidia-caps/nvidia-cap{n}", f"nvidia-caps/nvidia-cap{n + 1}") for n in (12, 21))
    instances = [{"name": f"1:{n}", "containerEdits": {"deviceNodes": each}} for n, each in enumerate((other, own))]
    node.nvidia_spec("nvidia.com/gpu", [*BY_CARD, *instances])
    (minors := node.root / "proc/driver/nvidia-caps/mig-minors").parent.mkdir(parents=True)
    minors.write_text("config 1\ngpu1/gi1/access 12\ngpu1/gi1/ci0/access 13\ngpu1/gi2/access 21\n")
    store, device_nodes = node.plugin("cdi"), ["nvidia1", *Host(node.root).mig_nodes(1, 1, 0)]
    reply, other_reply = store.allocate(SLOT, capped=True), store.allocate(OTHER_SLOT, capped=True)
    store.furnish(SLOT, grant("p", 1, ["MIG-a"]), lambda _: device_nodes, capped=True)
    assert node.specs[0]["devices"][0]["containerEdits"]["deviceNodes"] == nodes("nvidiactl") + own
    assert mounts(reply)["/etc/ld.so.preload"].read_text() == "" and store.caps.counted("p") is None
    assert "libgpulease" in mounts(other_reply)["/etc/ld.so.preload"].read_text()


def test_a_grant_without_the_library_loads_none_at_any_start(node):
    preload = mounts(node.plugin().allocate(SLOT, capped=True))["/etc/ld.so.preload"]
    for _ in range(2):
        store = node.plugin()
        store.furnish(SLOT, grant("p", 1, library=Library.ABSENT), NODES_OF, capped=True)
        assert (preload.read_text(), store.caps.counted("p")) == ("", None)


def test_a_library_that_only_watches_has_no_limit_even_after_a_shrink(node):
    store = node.plugin()
    folder, capping = mounts(store.allocate(SLOT, capped=True))["/run/gpulease"], Capping(store.caps)
    store.furnish(SLOT, grant("p", 4, library=Library.WATCHES), NODES_OF, capped=True)
    assert "libgpulease" in (folder / "ld.so.preload").read_text() and limit_kib(folder) == NO_LIMIT_MIB << 10
    capping.follow(ledger([8], grant("p", 1, library=Library.WATCHES)))
    assert limit_kib(folder) == NO_LIMIT_MIB << 10


@pytest.mark.parametrize("delivery", ["env", "cdi"])
def test_a_node_without_the_library_starts_all_but_a_pod_that_was_granted_the_cap(node, delivery):
    library, node.library = node.library, None
    assert not node.plugin(delivery).allocate(SLOT, capped=True).get("mounts")
    node.library = library  # it comes too late for this container
    store = node.plugin(delivery)
    for decided in (Library.ABSENT, Library.WATCHES):
        store.furnish(SLOT, grant("p", 1, library=decided), NODES_OF, capped=True)
    assert (store.caps.counted("p"), len(node.specs)) == (None, delivery == "cdi")
    with pytest.raises(CannotDeliver, match="has lost the cap's files"):
        store.furnish(SLOT, grant("p", 1, library=Library.CAPS), NODES_OF, capped=True)


def test_what_the_node_lacks_is_named(node):
    def complaint(delivery, card):
        store = node.plugin(delivery)
        store.allocate("slot-0", capped=False)
        with pytest.raises(CannotDeliver) as raised:
            store.furnish("slot-0", grant("p", 1, card), NODES_OF, capped=False)
        return str(raised.value)

    assert "has no /dev/nvidia3" in complaint("cdi", "d")
    assert "no /dev/nvidiactl" in complaint("devices", "a")
    (node.root / "etc/cdi/nvidia.yaml").write_text("{")
    assert "nvidia-ctk cdi generate" in complaint("cdi", "a")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make device nodes")
def test_device_nodes_follow_the_hosts(node):
    def plug(name, minor):
        (node.root / "dev" / name).unlink(missing_ok=True)
        os.mknod(node.root / "dev" / name, stat.S_IFCHR, os.makedev(1, minor))

    for name in ("nvidiactl", "nvidia-uvm", "nvidia0", "nvidia1"):
        plug(name, 3)
    store = node.plugin("devices")
    reply = store.allocate("slot-0", capped=False)
    folder = Path(reply["devices"][0]["host_path"])
    assert not folder.exists() and mounts(reply) == {"/usr/local/nvidia": Path("/driver")}
    for minor in (3, 5):
        plug("nvidia-uvm", minor)
        store.furnish("slot-0", grant("p", 1, "b"), NODES_OF, capped=False)
        assert {each.name: os.minor(each.stat().st_rdev) for each in folder.iterdir()} == {
            "nvidiactl": 3,
            "nvidia-uvm": minor,
            "nvidia1": 3,
        }


class Kubelet:
    """What the courier sees of the kubelet, the gate and the cluster."""

    def __init__(self, store):
        self.owners, self.pods, self.books = {}, [], ledger([8])
        watch = SimpleNamespace(ledgers=self, pods_on={"node": self.pods}, current=True)
        watch.pods = SimpleNamespace(set_aside=SimpleNamespace(by_key={}))
        watch.pods.get = lambda name, _: next((each for each in self.pods if each.name == name), None)
        self.containers = {}
        self.courier = Courier(store, self, self, watch, "node", NODES_OF)

    def run(self, name, slot, **changes):
        self.pods.append(replace(pod(name, labels={"gpulease.io/managed": "true"}), **changes))
        self.books = self.books.with_grant(grant(name, 1))
        self.owners[slot] = {("team", name)}
        return mounts(self.courier.allocate([slot]))["/run/gpulease"]

    def get(self, _):
        return self.books

    async def listing(self):
        return self.owners

    async def find(self, slots):
        return min(self.owners[slots[0]])

    async def admit(self, namespace, name, in_turn):
        return self.books.grant(name)

    async def tend(self):
        await self.courier.tend()
        await self.courier.tend()


async def test_files_stay_while_they_may_be_needed_and_then_nothing_is_left(node):
    kubelet = Kubelet(node.plugin("cdi"))
    started, pulling = kubelet.run("started", SLOT), kubelet.run("pulling", OTHER_SLOT)
    await kubelet.courier.admit([SLOT])

    kubelet.owners.clear()  # the kubelet has restarted, and lists nothing yet
    await kubelet.tend()
    assert started.exists() and pulling.exists()
    kubelet.pods.clear()  # deleted by force, and the processes of one live on
    kubelet.books = kubelet.books.without("pulling")
    await kubelet.tend()
    assert started.exists() and not pulling.exists()
    kubelet.books = ledger([])  # it is being rebuilt
    await kubelet.tend()
    assert started.exists()

    await Kubelet(node.plugin("cdi")).tend()  # another plugin, after a crash
    assert node.leftovers == []


async def test_a_container_that_was_started_past_the_gate_gets_its_limit(node):
    kubelet = Kubelet(node.plugin())
    running, pulling = kubelet.run("running", SLOT, started_at=1.0), kubelet.run("pulling", OTHER_SLOT)
    await kubelet.tend()
    assert limit_kib(running) == 1 << 20 and not (pulling / "limits").exists()
