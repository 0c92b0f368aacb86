"""The operator's front door. kopf's handlers start the reconciles of reservations, gangs, quotas and teams.

A handler hands the object to its cache, whose listeners put all that the change concerns on the work queues. Pods'
records come by the thousand, and kopf starts a task for each object, so the API server leaves those out by their label.

There are only event handlers, and they return nothing. Any other kind would have kopf write annotations, finalizers or
a status that is not checked against the resourceVersion.
"""

import itertools
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any, cast

import aiohttp
import kopf

from gpulease.kube.cache import Cache
from gpulease.kube.client import HttpApi, lines_of, new_session
from gpulease.kube.decoding import pruned


class _PrunedBody:
    """A reply's body for kopf, whose parser gives up on a deeply nested object and takes the operator with it."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)

    async def read(self) -> bytes:
        return pruned(await self._content.read())

    async def iter_chunked(self, _size: int) -> AsyncIterator[bytes]:
        async for lines in lines_of(self._content):
            yield b"".join(pruned(line) + b"\n" for line in lines)


class _Calls:
    """Gives kopf's calls the rules of `Cache.run`: try again after any failure, and then list before watching."""

    def __init__(self, api: HttpApi, caches: tuple[Cache[Any], ...]) -> None:
        self._api = api
        self._caches = {cache.resource.plural: cache for cache in caches}
        self._failed: set[str] = set()

    async def __call__(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        request.headers.update(await self._api.credentials())
        if (plural := request.url.name) not in self._caches:
            return await send(request)
        if "watch" not in request.url.query:
            self._failed.discard(plural)
        elif plural in self._failed:
            # The API server answers that this version is too old, which is the one thing that makes kopf list again.
            request.url = request.url.update_query(resourceVersion=1)
        try:
            response = await send(request)
            if not response.ok and response.status != HTTPStatus.TOO_MANY_REQUESTS:
                response.close()
                # kopf would stop watching for good at a 404, as when the CRDs are being made again.
                raise aiohttp.ClientConnectionError(f"the API server answered {response.status}")
        except (aiohttp.ClientError, TimeoutError):
            self._failed.add(plural)
            self._caches[plural].current = False
            raise
        response.content = cast(aiohttp.StreamReader, _PrunedBody(response.content))
        return response


def registry_for(api: HttpApi, caches: tuple[Cache[Any], ...]) -> kopf.OperatorRegistry:
    registry, calls = kopf.OperatorRegistry(), _Calls(api, caches)

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.AiohttpSession:
        """kopf's own login copies the token once, and a service account's token is rotated."""
        session = new_session(api.configuration, middlewares=[calls], proxy=api.configuration.proxy)
        return kopf.AiohttpSession(server=api.configuration.host, aiohttp_session=session)

    for cache in caches:
        _forward_events(registry, cache)
    return registry


def _forward_events(registry: kopf.OperatorRegistry, cache: Cache[Any]) -> None:
    resource = cache.resource

    @kopf.on.event(resource.group, resource.version, resource.plural, id=resource.plural, registry=registry)
    async def take(event: kopf.RawEvent, **_: Any) -> None:
        cache.take_event(event["type"], dict(event["object"]))


def kopf_settings(caches: tuple[Cache[Any], ...]) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = itertools.repeat(1)  # by default it gives up, and stops the operator
    settings.watching.server_timeout = 60
    settings.queueing.idle_timeout = 1
    for cache in caches:
        if cache.labels:
            settings.watching.label_selectors[cache.resource.group, cache.resource.plural] = cache.labels
    return settings
