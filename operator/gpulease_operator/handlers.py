"""kopf's part: it watches what users write, leases and quotas, and hands each event to the caches.

There are only event handlers, and they return nothing. Any other kind would have kopf write annotations, finalizers or
a status that is not checked against the resourceVersion.
"""

import itertools
from typing import Any

import aiohttp
import kopf

from gpulease.kube.cache import Cache
from gpulease.kube.client import HttpApi, new_session


def registry_for(api: HttpApi, caches: tuple[Cache[Any], ...]) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    async def authenticate(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        request.headers.update(await api.credentials())
        return await send(request)

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.AiohttpSession:
        """kopf's own login copies the token once, and a service account's token is rotated."""
        session = new_session(api.configuration, middlewares=[authenticate], proxy=api.configuration.proxy)
        return kopf.AiohttpSession(server=api.configuration.host, aiohttp_session=session)

    for cache in caches:
        _forward_events(registry, cache)
    return registry


def _forward_events(registry: kopf.OperatorRegistry, cache: Cache[Any]) -> None:
    resource = cache.resource

    @kopf.on.event(resource.group, resource.version, resource.plural, id=resource.plural, registry=registry)
    async def take(event: kopf.RawEvent, **_: Any) -> None:
        cache.take_event(event["type"], dict(event["object"]))


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = itertools.repeat(1)  # by default it gives up, and stops the operator
    settings.watching.server_timeout = 60
    settings.queueing.idle_timeout = 1
    return settings
