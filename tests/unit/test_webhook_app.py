import asyncio

import httpx
import pytest

from gpulease.settings import Settings
from gpulease_webhook.app import MAX_BODY_BYTES, make_app


async def post(path, content):
    transport = httpx.ASGITransport(make_app(Settings(), lambda *_: asyncio.sleep(0), api=None))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        return await client.post(path, content=content)


@pytest.mark.parametrize("path", ["/pods", "/translate", "/leases"])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"{}",
        b'{"request": 1}',
        b'{"request": {"uid": "1", "object": null}}',
        b'{"request": {"uid": "1", "object": {"metadata": 1, "spec": 1}}}',
        b'{"request": {"uid": "1", "object": ' + b"[" * 900 + b"]" * 900 + b"}}",
    ],
    ids=lambda body: repr(body[:50]),
)
async def test_a_malformed_body_is_refused(path, body):
    response = await post(path, body)
    assert response.status_code == 400
    assert response.json()["detail"].startswith("the body")


async def test_an_oversized_body_is_refused():
    assert (await post("/pods", b" " * (MAX_BODY_BYTES + 1))).status_code == 413
