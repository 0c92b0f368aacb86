"""When waiting edits go out, on virtual time. Conflicts and failures are tested on a real API server."""

import asyncio

import pytest

from gpulease.kube.api import QUOTAS
from gpulease.kube.cache import Cache
from gpulease.kube.cas import StatusWriter
from gpulease.model.quota import Quota
from tests.simulation.loop import VirtualLoop


class SlowApi:
    def __init__(self, write_time):
        self.write_time = write_time
        self.writes = []  # when each began, and how many charges it held

    async def replace(self, resource, body, sub):
        self.writes.append((asyncio.get_running_loop().time(), len(body["status"]["charges"])))
        await asyncio.sleep(self.write_time)
        return body | {"metadata": body["metadata"] | {"resourceVersion": str(len(self.writes) + 1)}}


def writes_for(arrivals, write_time):
    api = SlowApi(write_time)

    async def main():
        cache = Cache(api, QUOTAS, Quota.from_json)
        cache.observe(Quota("q", namespace="team", version=1).to_json())
        writer = StatusWriter(cache, Quota.to_json)

        async def charge(number, at):
            await asyncio.sleep(at)
            await writer.change("q", "team", lambda quota: quota.with_status(charges={**quota.charges, str(number): 1}))

        await asyncio.gather(*(charge(*each) for each in enumerate(arrivals)))

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(main())
    return [(round(at, 2), charges) for at, charges in api.writes]


# When edits arrive and how long a write takes; then when each write begins, and the edits that are in by then.
CASES = {
    "a lone edit goes at once": ([0], 0.1, [(0, 1)]),
    "so do edits that never meet a write": ([0, 0.11, 0.22], 0.1, [(0, 1), (0.11, 2), (0.22, 3)]),
    "edits of one moment go together": ([0, 0, 0], 0.1, [(0, 3)]),
    "one that meets a write waits as long again for company": ([0, 0.05], 0.1, [(0, 1), (0.2, 2)]),
    "a trickle is gathered until it stops": ([0, 0.05, 0.15, 0.25], 0.1, [(0, 1), (0.4, 4)]),
    "a stream is cut after five times a write's length": (
        [0, 0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65],
        0.1,
        [(0, 1), (0.6, 7), (0.8, 8)],
    ),
    "and after a second, however slow the server": (
        [0, 8.9, 9.1, 9.3, 9.5, 9.7, 9.9],
        9,
        [(0, 1), (10, 7)],
    ),
}


@pytest.mark.parametrize(("arrivals", "write_time", "writes"), CASES.values(), ids=CASES)
def test_writes_are_paced(arrivals, write_time, writes):
    assert writes_for(arrivals, write_time) == writes
