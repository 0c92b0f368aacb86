"""Callers share a read only if it began after they asked."""

import asyncio
import itertools

import pytest

from gpulease.kube.shared_read import SharedRead


async def test_those_who_ask_during_a_read_share_the_next_one():
    numbers, begun, answer = itertools.count(1), asyncio.Event(), asyncio.Event()

    async def read():
        number = next(numbers)
        begun.set()
        await answer.wait()
        return number

    shared = SharedRead(read, gap=0)
    early = [asyncio.create_task(shared()) for _ in range(3)]
    await begun.wait()
    late = [asyncio.create_task(shared()) for _ in range(3)]
    early.pop().cancel()
    await asyncio.sleep(0)
    answer.set()
    assert await asyncio.gather(*early, *late) == [1, 1, 2, 2, 2]


async def test_a_failure_reaches_its_callers_and_no_later_one():
    outcomes = iter([None, "ledger"])

    async def read():
        return next(outcomes).upper()

    shared = SharedRead(read, gap=0)
    with pytest.raises(AttributeError):
        await shared()
    assert await shared() == "LEDGER"
