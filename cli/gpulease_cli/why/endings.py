"""The leases that are gone, as their namespace's GPUHistory has them."""

import re

from gpulease.kube.api import HISTORIES
from gpulease.kube.errors import Forbidden, NotFound
from gpulease.model import history
from gpulease.model.history import History
from gpulease.model.lease import Lease
from gpulease.model.stored import decode
from gpulease_cli.session import Session


async def past_leases(session: Session, namespace: str) -> list[Lease]:
    """The newest first. There are none where the CRD is missing or may not be read."""
    try:
        body = await session.api.get(HISTORIES, history.NAME, namespace)
    except (NotFound, Forbidden):
        return []
    return [ending.as_lease() for ending in decode(History, body["spec"]).endings]


def is_of(lease: Lease, kind: str, name: str) -> bool:
    """A CronJob's Jobs have its name, and the minute at which they were due."""
    pattern = rf"Job/{re.escape(name)}-\d+" if kind == "CronJob" else re.escape(f"{kind}/{name}")
    return bool(re.fullmatch(pattern, lease.workload))
