"""A kubelet on unix sockets, and a /proc in a folder."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

import grpc

from gpulease_device_plugin.kubelet import wire

POD_A = "0a0a0a0a-1111-4222-8333-44444444444a"
POD_B = "0b0b0b0b-1111-4222-8333-44444444444b"


async def until(condition, timeout=60):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.02)


class Proc:
    def __init__(self, path: Path):
        self.path = path
        self.write(1, "0::/../../../../init.scope")
        self.write("self", "0::/")

    def write(self, pid, cgroups):
        (self.path / str(pid)).mkdir(parents=True, exist_ok=True)
        (self.path / str(pid) / "cgroup").write_text(cgroups + "\n")

    def start(self, pid, pod):
        self.write(pid, f"0::/kubepods/burstable/pod{pod}/{'c' * 64}")

    def end(self, pid):
        shutil.rmtree(self.path / str(pid))


class Kubelet:
    """Registers plugins as the real one does: it dials back within Register, and never again."""

    def __init__(self, root: Path):
        self.root = root
        self.plugins = root / "device-plugins"
        self.plugins.mkdir()
        (root / "pod-resources").mkdir()
        self.registrations = []
        self.devices = []  # as (id, health), while a plugin is connected
        self.options = None
        self.pods = {}  # (namespace, name): slot ids
        self.other_pods = []
        self.listings = 0
        self.throttled = 0  # how many more listings to refuse
        self.may_list = asyncio.Event()
        self.may_list.set()
        self._servers = []
        self._stream = None

    async def start(self):
        for socket in self.plugins.iterdir():
            socket.unlink()
        self._servers = [
            await wire.listen(self.root / "pod-resources/kubelet.sock", "v1.PodResourcesLister", {"List": self._list}),
            await wire.listen(self.plugins / "kubelet.sock", "v1beta1.Registration", {"Register": self._register}),
        ]

    async def stop(self):
        for server in self._servers:
            await server.stop(None)
        await self.hang_up()

    async def hang_up(self):
        if self._stream:
            self._stream.cancel()
            await asyncio.wait([self._stream])

    async def call(self, method, **request):
        socket = self.plugins / self.registrations[-1].endpoint
        return await wire.call(socket, "v1beta1.DevicePlugin", method, 60, **request)

    async def _register(self, request, context):
        self.registrations.append(request)
        self.options = await self.call("GetDevicePluginOptions")
        self._stream = asyncio.create_task(self._watch(self.plugins / request.endpoint))
        return {}

    async def _watch(self, socket):
        try:
            async with grpc.aio.insecure_channel(f"unix:{socket}") as channel:
                with suppress(grpc.aio.AioRpcError):
                    async for reply in channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""):
                        self.devices = [tuple(map(bytes.decode, _fields(each).values())) for each in _repeated(reply)]
        finally:
            self.devices = []

    async def _list(self, request, context):
        self.listings += 1
        if self.throttled:
            self.throttled -= 1
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        pods = [pod_resources(*pod, "gpulease.io/slot", slots) for pod, slots in self.pods.items()]
        await self.may_list.wait()
        return {"pod_resources": pods + self.other_pods}


def pod_resources(namespace, name, resource, ids):
    devices = [{"resource_name": resource, "device_ids": [each]} for each in ids]
    return {"namespace": namespace, "name": name, "containers": [{"name": "main", "devices": devices}]}


def _pairs(message):
    """Short length-delimited fields, decoded without our .proto files."""
    while message:
        end = 2 + message[1]
        yield message[0] >> 3, message[2:end]
        message = message[end:]


def _fields(message):
    return dict(sorted(_pairs(message)))


def _repeated(message):
    return [value for number, value in _pairs(message) if number == 1]
