"""The `Api` over HTTP. The `kubernetes` asyncio client supplies credentials, TLS and the connection pool."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
import orjson
import yaml
from kubernetes.aio import client, config
from kubernetes.aio.client.rest import RESTClientObject

from gpulease.kube.api import Listing, PatchType, Resource
from gpulease.kube.decoding import decode
from gpulease.kube.errors import NoCredentials, Throttled, Unavailable, error_for
from gpulease.model.names import Json
from gpulease.settings import Settings

# Well under kube-scheduler's 30 s for a whole bind.
_CALL_TIMEOUT = aiohttp.ClientTimeout(total=10)
# The server is asked to end each watch sooner, so a silence of this length is a dead connection.
_WATCH_SECONDS = 60
_WATCH_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=90)
_JSON = "application/json"
_THROTTLE_RETRIES = 3
# Watches included. More would not speed a burst up, and each new one costs both ends a TLS handshake.
_CONNECTIONS = 32
_NO_ANSWER = (aiohttp.ClientError, TimeoutError, OSError, orjson.JSONDecodeError)


class _RateLimit:
    """A token bucket. A caller takes its token before it waits for it, which keeps callers in order."""

    def __init__(self, per_second: int, burst: int) -> None:
        self._per_second, self._burst = per_second, burst
        self._tokens, self._counted_at = float(burst), time.monotonic()

    async def wait(self) -> None:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._counted_at) * self._per_second) - 1
        self._counted_at = now
        if self._tokens < 0:
            await asyncio.sleep(-self._tokens / self._per_second)


Headers = Sequence[tuple[str, str]]


class HttpApi:
    """Makes the calls, within the rate limit, and turns every failure into an `ApiError`."""

    def __init__(
        self,
        configuration: Any,
        session: aiohttp.ClientSession,
        settings: Settings,
        log_in: Callable[[], Awaitable[None]],
    ) -> None:
        """`log_in` loads the credentials into `configuration` afresh."""
        self._log_in, self._logging_in = log_in, asyncio.Lock()
        self.configuration = configuration
        self._session = session
        self._rate = _RateLimit(settings.api_qps, settings.api_burst)

    async def get(self, resource: Resource, name: str, namespace: str | None = None) -> Json:
        return await self.call("GET", resource.path(namespace, name))

    async def list(
        self,
        resource: Resource,
        namespace: str | None = None,
        *,
        labels: str = "",
        fields: str = "",
        limit: int = 0,
        page: str = "",
    ) -> Listing:
        query = {"labelSelector": labels, "fieldSelector": fields, "limit": limit, "continue": page}
        reply = await self.call("GET", resource.path(namespace), query=query)
        metadata = reply["metadata"]
        return Listing(reply.get("items") or [], metadata.get("resourceVersion", ""), metadata.get("continue", ""))

    async def create(self, resource: Resource, body: Json, *, sub: str | None = None, dry_run: bool = False) -> Json:
        metadata = body.get("metadata", {})
        path = resource.path(metadata.get("namespace"), metadata["name"] if sub else None, sub)
        return await self.call("POST", path, body, {"dryRun": "All" if dry_run else ""})

    async def replace(self, resource: Resource, body: Json, *, sub: str | None = None) -> Json:
        metadata = body["metadata"]
        return await self.call("PUT", resource.path(metadata.get("namespace"), metadata["name"], sub), body)

    async def patch(
        self,
        resource: Resource,
        name: str,
        namespace: str | None,
        body: Json | Sequence[Json],
        *,
        sub: str | None = None,
        form: PatchType = PatchType.MERGE,
    ) -> Json:
        return await self.call("PATCH", resource.path(namespace, name, sub), body, media_type=form)

    async def delete(
        self,
        resource: Resource,
        name: str,
        namespace: str | None = None,
        *,
        uid: str | None = None,
        version: int | None = None,
        grace: int | None = None,
    ) -> None:
        preconditions = {"uid": uid, "resourceVersion": None if version is None else str(version)}
        options = {"preconditions": preconditions, "gracePeriodSeconds": grace}
        await self.call("DELETE", resource.path(namespace, name), options)

    async def watch(
        self, resource: Resource, version: str, namespace: str | None = None, *, labels: str = "", fields: str = ""
    ) -> AsyncIterator[tuple[str, Json]]:
        query = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version}
        query |= {"labelSelector": labels, "fieldSelector": fields, "timeoutSeconds": str(_WATCH_SECONDS)}
        try:
            async with await self._send("GET", resource.path(namespace), None, query, _WATCH_TIMEOUT) as response:
                async for lines in lines_of(response.content):
                    for event in map(decode, lines):
                        if event["type"] == "ERROR":
                            raise error_for(event["object"].get("code", 500), event["object"])
                        yield event["type"], event["object"]
        except _NO_ANSWER as error:
            raise self._unavailable(error) from error

    async def call(
        self, method: str, path: str, body: object = None, query: Json | None = None, media_type: str = _JSON
    ) -> Json:
        """One call. Only a 429 is repeated, since the server has not acted on it."""
        for pause in (0.2 * 2**attempt for attempt in range(_THROTTLE_RETRIES)):
            try:
                return await self._call_once(method, path, body, query or {}, media_type)
            except Throttled:
                await asyncio.sleep(pause)
        return await self._call_once(method, path, body, query or {}, media_type)

    async def credentials(self) -> dict[str, str]:
        """Returns the credentials as HTTP headers. Ask before each call, since tokens are rotated."""
        return {header["key"]: header["value"] for header in (await self.configuration.auth_settings()).values()}

    async def _call_once(self, method: str, path: str, body: object, query: Json, media_type: str) -> Json:
        await self._rate.wait()
        try:
            async with await self._send(method, path, body, query, _CALL_TIMEOUT, media_type) as response:
                reply: Json = decode(await response.read())
                return reply
        except _NO_ANSWER as error:
            raise self._unavailable(error) from error

    async def _send(
        self, method: str, path: str, body: object, query: Json, timeout: aiohttp.ClientTimeout, media_type: str = _JSON
    ) -> aiohttp.ClientResponse:
        kind = {"Content-Type": media_type}
        request = partial(
            self._session.request,
            method,
            self.configuration.host.rstrip("/") + path,
            params={key: str(value) for key, value in query.items() if value},
            data=None if body is None else orjson.dumps(body),
            timeout=timeout,
            proxy=self.configuration.proxy,
            server_hostname=self.configuration.tls_server_name,
        )
        response = await request(headers=kind | (credentials := await self.credentials()))
        if response.status == HTTPStatus.UNAUTHORIZED and await self._renewed(credentials):
            response.release()
            response = await request(headers=kind | await self.credentials())
        if response.status < 300:
            return response
        async with response:
            raise error_for(response.status, _status_body(await response.read()))

    async def _renewed(self, refused: dict[str, str]) -> bool:
        """The client library runs a kubeconfig's exec plugin only once, and its tokens last for minutes."""
        async with self._logging_in:
            if await self.credentials() == refused:
                with suppress(NoCredentials):
                    await self._log_in()
            return await self.credentials() != refused

    def _unavailable(self, error: Exception) -> Unavailable:
        return Unavailable(0, f"no answer from {self.configuration.host}: {str(error) or type(error).__name__}")


async def lines_of(content: aiohttp.StreamReader) -> AsyncIterator[list[bytes]]:
    """The whole lines that have arrived. aiohttp's own iteration refuses one as long as a large object is."""
    unfinished = b""
    async for chunk in content.iter_any():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield list(filter(None, lines))


def _status_body(content: bytes) -> Json:
    try:
        body = orjson.loads(content)
    except orjson.JSONDecodeError:
        body = None
    return body if isinstance(body, dict) else {"message": content[:200].decode(errors="replace").strip()}


async def _load_configuration(configuration: Any, kubeconfig: Path | None, context: str | None) -> None:
    file = str(kubeconfig) if kubeconfig else os.environ.get("KUBECONFIG") or None
    in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not Path("~/.kube/config").expanduser().exists()
    try:
        if in_a_pod and not file and not context:
            config.load_incluster_config(client_configuration=configuration)
        else:
            await config.load_kube_config(file, context, configuration, persist_config=False)
    except (config.ConfigException, OSError, yaml.YAMLError) as error:
        raise NoCredentials(f"cannot load a kubeconfig ({error}); set KUBECONFIG or pass --kubeconfig") from error


def new_session(configuration: Any, more_headers: Headers = (), **options: Any) -> aiohttp.ClientSession:
    tls = RESTClientObject(configuration).ssl_context
    connector = aiohttp.TCPConnector(ssl=tls, limit=_CONNECTIONS, keepalive_timeout=60)
    # aiohttp looks proxies and .netrc up in a thread on every call, so it only does where there is a proxy.
    use_proxy = any(name.lower() == "https_proxy" for name in os.environ)
    headers = {"User-Agent": "gpulease", "Accept": "application/json", "Accept-Encoding": "identity"}
    return aiohttp.ClientSession(
        connector=connector, headers=[*headers.items(), *more_headers], trust_env=use_proxy, **options
    )


@asynccontextmanager
async def connect(
    kubeconfig: Path | None = None, settings: Settings | None = None, context: str | None = None, headers: Headers = ()
) -> AsyncIterator[HttpApi]:
    configuration = client.Configuration()
    # Python 3.13 refuses the CAs of long-lived clusters, which lack key identifiers. Chain and name are still checked.
    configuration.disable_strict_ssl_verification = True
    log_in = partial(_load_configuration, configuration, kubeconfig, context)
    await log_in()
    async with new_session(configuration, headers) as session:
        yield HttpApi(configuration, session, settings or Settings(), log_in)
