"""As `kubectl drain` does, a command stops pods that nobody would make again only if it is given --force."""

from collections.abc import Collection, Iterable

from gpulease.kube.api import PODS
from gpulease.model.grant import Grant
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease_cli.describe import holder_name
from gpulease_cli.reading import check_readable, if_allowed, load
from gpulease_cli.session import Failure, Session
from gpulease_cli.words import counted, listed


def refuse_bare_pods(pods: Iterable[Pod]) -> None:
    if names := sorted(holder_name(pod.holder) for pod in pods if pod.is_bare and not pod.leaving):
        lost = f"{counted(len(names), 'pod')} that no controller would make again"
        raise Failure(f"that would delete {lost}: {listed(names, 20)}; add --force to do it. Nothing was changed")


async def pods_under(session: Session, grants: Collection[Grant]) -> list[Pod]:
    """Returns the pods that would stop if these grants ended. A gang goes whole, with its members on other nodes."""
    holders = {grant.holder.uid for grant in grants}
    gangs = {(grant.holder.namespace, grant.holder.name) for grant in grants if grant.gang}
    found: list[Pod] = []
    for namespace in sorted({grant.holder.namespace for grant in grants}):
        pods = await if_allowed(load(session.api, PODS, Pod.from_json, namespace, labels=MANAGED_PODS))
        if pods is None:
            unknown = f"you may not list the pods of {namespace}, so it is unknown whether they would be made again"
            raise Failure(f"{unknown}; add --force to go on")
        check_readable(pods)
        bound = (pod for pod in pods.values() if pod.node)
        found += (
            pod for pod in bound if pod.uid in holders or (pod.in_gang and (namespace, pod.in_gang.gang) in gangs)
        )
    return found
