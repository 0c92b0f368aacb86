"""Like a real kubelet, the stand-in keeps trying until the API server has answered."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from gpulease.kube.errors import ApiError, Conflict, Forbidden, NotFound, Throttled, Unavailable

log = logging.getLogger(__name__)


async def until_answered(attempt: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await attempt()
        except Conflict:
            await asyncio.sleep(0.1)  # for the watch to bring what the attempt has missed
        except (Unavailable, Throttled, Forbidden):  # an API server that is starting forbids everything
            await asyncio.sleep(1)
        except NotFound:
            return
        except ApiError as error:
            log.warning("refused: %s", error)
            return
