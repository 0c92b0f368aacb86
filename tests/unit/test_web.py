"""What a caller of the HTTP server receives, byte for byte."""

import asyncio
import socket

import pytest
from fastapi import FastAPI

from gpulease.web import json_response, read_json, serve
from gpulease_sandbox.part import LOOPBACK, free_port
from tests.unit.device_plugin.stand_ins import until

POST = b"POST /echo HTTP/1.1\r\nHost: x\r\nContent-Length: 7\r\n"
BODY = b'{"a":1}'


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@pytest.fixture
async def connection():
    async def echo(request):
        return json_response(await read_json(request, 100) if request.method == "POST" else {})

    app, port, stop = FastAPI(), free_port(), asyncio.Event()
    app.add_route("/echo", echo, methods=["POST", "HEAD"])
    server = asyncio.create_task(serve(app, LOOPBACK, port, stop))
    await until(lambda: is_listening(port))
    reader, writer = await asyncio.open_connection(LOOPBACK, port)
    yield reader, writer
    writer.close()
    stop.set()
    await server


async def head_of(reader):
    return await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 30)


async def test_replies_with_and_without_a_body_keep_their_order(connection):
    reader, writer = connection
    writer.write(b"HEAD /echo HTTP/1.1\r\nHost: x\r\n\r\n")
    assert b"content-length: 2\r\n" in await head_of(reader)
    writer.write(
        b"HEAD /echo HTTP/1.1\r\nHost: x\r\n\r\n" + b"HEAD /none HTTP/1.1\r\nHost: x\r\n\r\n" + POST + b"\r\n" + BODY
    )
    assert [(await head_of(reader))[9:12] for _ in range(3)] == [b"200", b"404", b"200"]
    assert await reader.readexactly(len(BODY)) == BODY


@pytest.mark.parametrize(("start", "body"), [(POST, BODY), (b"HEAD /echo HTTP/1.1\r\nHost: x\r\n", b"")])
async def test_the_last_reply_is_whole_before_the_connection_closes(connection, start, body):
    reader, writer = connection
    writer.write(start + b"Connection: close\r\n\r\n" + body)
    assert (await head_of(reader)).startswith(b"HTTP/1.1 200 ")
    assert await reader.read() == body


async def test_a_caller_that_expects_to_continue_is_told_to(connection):
    reader, writer = connection
    writer.write(POST + b"Expect: 100-continue\r\n\r\n")
    assert await head_of(reader) == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(BODY)
    assert (await head_of(reader)).startswith(b"HTTP/1.1 200 ")
