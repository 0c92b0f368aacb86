"""gRPC clients and servers for the two .proto files beside this one.

They are loaded from compiled descriptors, which unlike generated code work with any version of protobuf. After
changing one, run this in its folder; a test checks that it was done:

    python -m grpc_tools.protoc -I. --descriptor_set_out=descriptors.binpb device_plugin.proto pod_resources.proto
"""

from collections.abc import Callable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

DESCRIPTORS = FileDescriptorSet.FromString(files(__package__).joinpath("descriptors.binpb").read_bytes())

_pool = DescriptorPool()
for _file in DESCRIPTORS.file:
    _pool.Add(_file)


async def call(socket: Path, service: str, method: str, timeout: float, **request: Any) -> Any:
    """One call on a connection of its own, which so inherits no backoff from a kubelet that was down."""
    described = _pool.FindServiceByName(service).methods_by_name[method]
    options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(f"unix:{socket}", options) as channel:
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{service}/{method}")
        reply = await send(GetMessageClass(described.input_type)(**request).SerializeToString(), timeout=timeout)
    return GetMessageClass(described.output_type).FromString(reply)


async def listen(socket: Path, service: str, methods: Mapping[str, Callable[..., Any]]) -> grpc.aio.Server:
    """Each method takes a request and a context, and returns (or yields) the reply's fields as a dict."""
    described = _pool.FindServiceByName(service).methods_by_name
    handlers = {name: _handler(described[name], method) for name, method in methods.items()}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service, handlers)])
    socket.unlink(missing_ok=True)
    server.add_insecure_port(f"unix:{socket}")
    await server.start()
    return server


def _handler(described: Any, method: Callable[..., Any]) -> Any:
    request, reply = GetMessageClass(described.input_type), GetMessageClass(described.output_type)
    kind = grpc.unary_stream_rpc_method_handler if described.server_streaming else grpc.unary_unary_rpc_method_handler
    return kind(method, request.FromString, lambda fields: reply(**fields).SerializeToString())
