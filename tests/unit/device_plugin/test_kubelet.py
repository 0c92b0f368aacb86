"""The gRPC side against a stand-in kubelet. That the real one understands us is shown in e2e/."""

import asyncio
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from gpulease_device_plugin.grants.gate import GateClosed
from gpulease_device_plugin.kubelet import wire
from gpulease_device_plugin.kubelet.registration import Registration
from gpulease_device_plugin.kubelet.slot_owners import SlotOwners
from tests.unit.device_plugin.stand_ins import pod_resources, until

SLOTS = [(f"slot-{number}", "Healthy") for number in range(3)]


class Gate:
    def __init__(self, owners):
        self.asked, self._owners = [], owners

    def allocate(self, slots):
        return {}

    async def admit(self, slots):
        namespace, name = await self._owners.find(slots)
        self.asked.append((namespace, name))
        if name == "slow":
            await asyncio.Event().wait()
        if name == "stowaway":
            raise GateClosed("the pod has no grant: 100% «sure»")


@pytest.fixture
def gate(owners):
    return Gate(owners)


@pytest.fixture
def told():
    return []


@pytest.fixture
async def plugin(kubelet, gate, told):
    registration = Registration(
        kubelet.root, "gpulease.io/slot", len(SLOTS), gate, lambda: told.append(registration.ready)
    )
    task = asyncio.create_task(registration.run())
    await until(lambda: kubelet.devices and registration.ready)
    yield registration
    task.cancel()
    await asyncio.wait([task])


@pytest.fixture
def owners(kubelet):
    return SlotOwners(kubelet.root / "pod-resources/kubelet.sock")


async def refusal(kubelet, slot):
    with pytest.raises(grpc.aio.AioRpcError) as refused:
        await kubelet.call("PreStartContainer", devices_ids=[slot])
    return refused.value.details()


def test_the_descriptors_are_those_of_the_proto_files(tmp_path):
    folder = Path(wire.__file__).parent
    sources = sorted(each.name for each in folder.glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={tmp_path}/out", *sources]
    subprocess.run(command, cwd=folder, check=True)
    assert FileDescriptorSet.FromString((tmp_path / "out").read_bytes()) == wire.DESCRIPTORS


async def test_registers_healthy_slots_and_asks_for_the_start_call(plugin, kubelet):
    (request,) = kubelet.registrations
    assert (request.version, request.resource_name) == ("v1beta1", "gpulease.io/slot")
    assert kubelet.options.pre_start_required
    assert kubelet.devices == SLOTS


async def test_registers_the_same_slots_after_a_kubelet_restart(plugin, kubelet, told):
    for _ in range(3):
        assert told[-1] is True
        await kubelet.stop()
        await until(lambda: not plugin.ready)
        assert told[-1] is False
        await kubelet.start()
        await until(lambda: kubelet.devices == SLOTS and plugin.ready)


async def test_registers_again_when_the_stream_ends(plugin, kubelet):
    await kubelet.hang_up()
    await until(lambda: len(kubelet.registrations) == 2 and kubelet.devices == SLOTS)


async def test_registers_again_when_its_socket_is_deleted(plugin, kubelet):
    (kubelet.plugins / kubelet.registrations[0].endpoint).unlink()
    await until(lambda: len(kubelet.registrations) == 2 and kubelet.devices == SLOTS)


async def test_allocate_answers_while_a_start_waits_at_the_gate(plugin, kubelet, gate):
    kubelet.pods["team", "slow"] = ["slot-0"]
    waiting = asyncio.create_task(kubelet.call("PreStartContainer", devices_ids=["slot-0"]))
    await until(lambda: gate.asked)
    reply = await kubelet.call("Allocate", container_requests=[{"devices_ids": ["slot-1"]}, {"devices_ids": ["?"]}])
    assert len(reply.container_responses) == 2
    assert not waiting.done()
    waiting.cancel()


async def test_the_gate_is_asked_about_the_slots_own_pod(plugin, kubelet, gate):
    kubelet.pods = {("a", "first"): ["slot-0"], ("b", "second"): ["slot-1", "slot-2"]}
    kubelet.other_pods = [pod_resources("c", "namesake", "example.com/slot", ["slot-2"])]
    await kubelet.call("PreStartContainer", devices_ids=["slot-2"])
    assert gate.asked == [("b", "second")]


async def test_a_refusal_reaches_the_kubelet_as_it_was_written(plugin, kubelet):
    kubelet.pods["team", "stowaway"] = ["slot-0"]
    assert await refusal(kubelet, "slot-0") == "gpulease: the pod has no grant: 100% «sure»"


async def test_a_slot_of_no_pod_or_of_two_is_refused(plugin, kubelet, gate):
    kubelet.pods = {("a", "first"): ["slot-0"], ("a", "second"): ["slot-0"]}
    assert "several pods" in await refusal(kubelet, "slot-0")
    assert "no pod" in await refusal(kubelet, "slot-1")
    assert not gate.asked


async def test_a_start_is_refused_while_the_kubelet_will_not_list(plugin, kubelet):
    kubelet.pods["team", "honest"] = ["slot-0"]
    kubelet.throttled = 1000
    assert "rate limit" in await refusal(kubelet, "slot-0")
    kubelet.throttled = 3
    await kubelet.call("PreStartContainer", devices_ids=["slot-0"])


async def test_simultaneous_lookups_share_one_listing(kubelet, owners):
    kubelet.pods = {("team", f"pod-{n}"): [f"slot-{n}"] for n in range(30)}
    assert await asyncio.gather(*(owners.find([f"slot-{n}"]) for n in range(30))) == list(kubelet.pods)
    assert kubelet.listings == 1


async def test_a_lookup_never_uses_a_listing_that_began_before_it(kubelet, owners):
    kubelet.pods = {("team", "former"): ["slot-0"]}
    kubelet.may_list.clear()
    early = asyncio.create_task(owners.find(["slot-0"]))
    await until(lambda: kubelet.listings)
    kubelet.pods = {("team", "present"): ["slot-0"]}
    late = asyncio.create_task(owners.find(["slot-0"]))
    await asyncio.sleep(0)
    kubelet.may_list.set()
    assert (await early, await late) == (("team", "former"), ("team", "present"))
