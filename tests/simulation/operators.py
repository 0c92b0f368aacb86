"""A real operator, fed as kopf feeds it: event by event, with no word of deletions in a gap."""

import asyncio
import contextlib

from gpulease.kube.errors import ApiError
from gpulease_operator.controller import Operator
from tests.simulation.world import Service


def start_operator(world, name):
    def build(api, clock):
        operator = Operator(api, world.settings, clock)
        return operator, [
            operator.run(),
            *(_forward_events(api, cache, operator.cluster) for cache in operator.watched_by_kopf),
        ]

    Service(world, name, build)


async def _forward_events(api, cache, cluster):
    await cluster.synced()
    while True:
        with contextlib.suppress(ApiError):
            listing = await api.list(cache.resource, labels=cache.labels)
            for body in listing.items:
                cache.take_event(None, body)
            async for kind, body in api.watch(cache.resource, listing.version, labels=cache.labels):
                cache.take_event(kind, body)
        cache.current = False
        await asyncio.sleep(1)
