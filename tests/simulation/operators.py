"""A real operator, fed leases and quotas as kopf feeds them: event by event, with no word of deletions in a gap."""

import asyncio
import contextlib

from gpulease.kube.errors import ApiError
from gpulease_operator.controller import Operator
from tests.simulation.world import Service


def start_operator(world, name):
    def build(api, clock):
        operator = Operator(api, world.settings, clock)
        fed = operator.view.leases, operator.view.quotas
        return operator, [operator.run(fed), *(_feed(api, cache, operator.view) for cache in fed)]

    Service(world, name, build)


async def _feed(api, cache, view):
    await view.synced()
    while True:
        with contextlib.suppress(ApiError):
            listing = await api.list(cache.resource)
            for body in listing.items:
                cache.observe(body)
            async for kind, body in api.watch(cache.resource, listing.version):
                (cache.forget if kind == "DELETED" else cache.observe)(body)
        await asyncio.sleep(1)
