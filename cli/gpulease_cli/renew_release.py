"""Renewing and releasing a lease."""

import time

from gpulease.kube.api import LEASES, LEDGERS, PODS
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease.model.quantities import format_duration
from gpulease.model.shares import LEASE, Holder
from gpulease.model.times import format_time
from gpulease_cli.bare_pods import refuse_bare_pods
from gpulease_cli.lookup import look_up
from gpulease_cli.reading import check_readable, if_allowed, load, named, until
from gpulease_cli.session import Failure, Session
from gpulease_cli.words import listed, span


async def lease_of(session: Session, name: str) -> Lease:
    lease = (await look_up(session, name, pods_first=False)).lease
    if lease is None:
        raise Failure(f"{name} has no lease; see `{session.hint(f'why {name}', session.namespace)}`")
    return lease


async def renew(session: Session, name: str) -> None:
    lease = await lease_of(session, name)
    # The webhook replaces this time with its own, and refuses if the lease has expired.
    patch = {"metadata": {"uid": lease.uid}, "spec": {"renewTime": format_time(time.time())}}
    body = await session.api.patch(LEASES, lease.name, lease.namespace, patch)
    renewed = Lease.from_json(body)
    if renewed.deadline and renewed.request and renewed.request.ttl:
        length, end = format_duration(renewed.request.ttl), format_time(int(renewed.deadline))
        session.terminal.say(f"Renewed {lease.holder.name} for {length}, until {end}.")
    session.terminal.result(body)


async def release(session: Session, name: str, *, delete_pod: bool, force: bool, wait: bool, timeout: int) -> None:
    api, say = session.api, session.terminal.say
    lease = await lease_of(session, name)
    pods = await load(api, PODS, Pod.from_json, lease.namespace, labels=MANAGED_PODS)

    def running() -> list[str]:
        return sorted(pod.name for pod in pods.values() if _works_under(pod, lease.holder) and not pod.finished)

    stopping = running()
    if lease.is_reservation:
        if not force:
            refuse_bare_pods(pod for pod in pods.values() if _works_under(pod, lease.holder))
        await api.delete(LEASES, lease.name, lease.namespace, uid=lease.uid)
        released = f"Took down the gang {lease.name}; its pods queue again." if lease.gang else ""
        released = released or f"Released the reservation {lease.name}."
        say(released + (f" Evicting {listed(stopping, 8)}." if stopping else ""))
    elif not stopping:
        say(f"The pod {lease.holder.name} has already stopped.")
    elif delete_pod:
        await api.delete(PODS, lease.holder.name, lease.namespace, uid=lease.holder.uid)
        say(f"Deleted the pod {lease.holder.name}.")
    else:
        raise Failure(f"the pod {lease.holder.name} keeps its lease until it stops; add --delete-pod to stop it")
    if wait or timeout:
        where = named(lease.node) if lease.node else ""
        ledgers = await if_allowed(load(api, LEDGERS, Ledger.from_json, fields=where)) if lease.nodes else None

        def is_free() -> bool:
            check_readable(ledgers)
            booked = ledgers and any(lease.holder.uid in ledger.holder_uids for ledger in ledgers.values())
            return not running() and not booked

        if not await until(is_free, pods, ledgers, timeout=timeout):
            raise Failure(f"after {span(timeout)}, {listed(running()) or lease.holder.name} still holds the memory")
        say(("The memory is free.", "green") if ledgers else "Nothing runs under it any more.")
    session.terminal.result({"namespace": lease.namespace, "lease": lease.name, "stoppedPods": stopping})


def _works_under(pod: Pod, holder: Holder) -> bool:
    inside = holder.kind == LEASE and bool(pod.node) and pod.outer_lease == holder.name
    return inside or pod.uid == holder.uid
