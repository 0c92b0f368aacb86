"""A deleted object must not stay in a cache, in whatever order lists, events and live reads arrive."""

import asyncio
from types import SimpleNamespace

import pytest

from gpulease.kube.api import LEDGERS, Listing
from gpulease.kube.cache import Cache
from gpulease.kube.errors import Unavailable
from gpulease.model.ledger import Ledger


def body(name, version):
    return {"metadata": {"name": name, "resourceVersion": str(version)}}


async def test_a_list_removes_what_was_read_and_deleted_while_it_was_on_its_way():
    async def slow_list(*_, **__):
        cache.observe(body("deleted", 5))
        cache.observe(body("made after the list", 11))
        return Listing([body("listed", 3)], "10")

    cache = Cache(SimpleNamespace(list=slow_list), LEDGERS, Ledger.from_json)
    await cache.relist()
    assert set(cache.items) == {"listed", "made after the list"}


async def test_a_watch_that_a_list_has_overtaken_brings_nothing_back():
    listings, delivered = iter([Listing([], "1"), Listing([], "10")]), asyncio.Event()

    async def next_list(*_, **__):
        return next(listings)

    async def lagging_watch(*_, **__):
        await cache.relist()
        yield "ADDED", body("deleted", 5)
        yield "ADDED", body("made after the list", 11)
        delivered.set()
        await asyncio.Event().wait()

    cache = Cache(SimpleNamespace(list=next_list, watch=lagging_watch), LEDGERS, Ledger.from_json)
    running = asyncio.create_task(cache.run())
    await delivered.wait()
    running.cancel()
    assert set(cache.items) == {"made after the list"}


@pytest.mark.parametrize("listed_at", [7, 30], ids=["versions are still behind", "they have caught up"])
async def test_a_cache_goes_back_with_etcd(listed_at):
    listings = iter(
        [
            Listing([body("changed", 15), body("new", 16)], "20"),
            Listing([body("changed", 5), body("back", 6)], str(listed_at)),
        ]
    )
    watched_from, states = asyncio.Queue(), []

    async def next_list(*_, **__):
        states.append(cache.current)
        return next(listings)

    async def watch(_, version, **__):
        watched_from.put_nowait(version)
        if version == "20":
            cache.take_event("DELETED", body("back", 21))
            raise Unavailable(0, "connection refused")
        yield await asyncio.Future()

    cache = Cache(SimpleNamespace(list=next_list, watch=watch), LEDGERS, Ledger.from_json)
    running = asyncio.create_task(cache.run())
    assert [await watched_from.get(), await watched_from.get()] == ["20", str(listed_at)]
    running.cancel()
    assert {name: ledger.version for name, ledger in cache.items.items()} == {"changed": 5, "back": 6}
    assert (*states, cache.current) == (False, False, True)


@pytest.mark.parametrize(
    ("name", "version"),
    [("changed", 5), ("changed", 18), ("made since", 6)],
    ids=["an older version", "one that the watch would have brought", "an object that it would have brought"],
)
async def test_a_live_read_goes_back_with_etcd_before_the_watch_has_failed(name, version):
    async def old_list(*_, **__):
        return Listing([body("changed", 15)], "20")

    async def get(*_):
        return body(name, version)

    cache = Cache(SimpleNamespace(list=old_list, get=get), LEDGERS, Ledger.from_json)
    await cache.relist()
    await cache.read(name)
    assert cache.items[name].version == version


@pytest.mark.parametrize(("kind", "left"), [("MODIFIED", {"changed": 25}), ("DELETED", {})])
async def test_a_live_read_that_an_event_has_overtaken_changes_nothing(kind, left):
    async def first_list(*_, **__):
        return Listing([body("changed", 15)], "20")

    async def slow_get(*_):
        cache.take_event(kind, body("changed", 25))
        return body("changed", 22)

    cache = Cache(SimpleNamespace(list=first_list, get=slow_get), LEDGERS, Ledger.from_json)
    await cache.relist()
    await cache.read("changed")
    assert {name: ledger.version for name, ledger in cache.items.items()} == left
