"""From the name that a user typed to a pod and its lease."""

import difflib
import re
from typing import NamedTuple

from gpulease.kube.api import LEASES, PODS
from gpulease.model.labels import safe_label
from gpulease.model.lease import Lease
from gpulease.model.names import POD_LABEL, Json
from gpulease.model.quantities import quoted
from gpulease.model.shares import POD, Holder
from gpulease_cli.reading import check_readable, find, if_allowed, load
from gpulease_cli.session import Failure, Session
from gpulease_cli.words import listed

_POD_KINDS = ("pod", "pods", "po")
_LEASE_KINDS = ("lease", "leases", "gl", "gpulease", "gpuleases", "gpulease.gpulease.io")


class Subject(NamedTuple):
    """At least one is set. A reservation has no pod, and a lease outlives its pod."""

    pod: Json | None
    lease: Lease | None


def checked_name(name: str) -> str:
    label = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
    if len(name) > 253 or not re.fullmatch(rf"{label}(\.{label})*", name):
        raise Failure(f"{quoted(name)} is not a name; use lower-case letters, digits, dashes and dots")
    return name


def did_you_mean(name: str, known: list[str]) -> str:
    close = sorted(candidate for candidate in known if candidate.startswith(name)) or difflib.get_close_matches(
        name, known, n=1
    )
    return f"did you mean {listed(close, last='or')}?" if close else ""


async def look_up(session: Session, typed: str, *, pods_first: bool, everywhere: bool = False) -> Subject:
    kind, _, name = typed.rpartition("/")
    if kind and kind not in _POD_KINDS + _LEASE_KINDS:
        raise Failure(f"{quoted(typed)} is neither pod/NAME nor lease/NAME; a namespace goes after -n")
    checked_name(name)
    namespace = await _namespace_of(session, name) if everywhere else session.namespace
    ways = [_by_pod, _by_lease] if pods_first else [_by_lease, _by_pod]
    if kind:
        ways = [_by_pod if kind in _POD_KINDS else _by_lease]
    for way in ways:
        if subject := await way(session, name, namespace):
            return subject
    leases = await load(session.api, LEASES, Lease.from_json, namespace)
    advice = did_you_mean(name, list({lease.holder.name for lease in leases.values()})) or "is it in another (-n)?"
    raise Failure(f"there is no {kind or 'pod or lease'} {name} in the namespace {namespace}; {advice}")


async def _namespace_of(session: Session, name: str) -> str:
    leases = await load(session.api, LEASES, Lease.from_json)
    homes = sorted({lease.namespace for lease in leases.values() if name in (lease.name, lease.holder.name)})
    if len(homes) != 1:
        where = f"is in {listed(homes)}; choose one with -n" if homes else "has no lease in any namespace"
        raise Failure(f"{name} {where}")
    return homes[0]


async def _by_pod(session: Session, name: str, namespace: str) -> Subject | None:
    pod = await if_allowed(find(session.api, PODS, name, namespace))
    leases = await load(session.api, LEASES, Lease.from_json, namespace, labels=f"{POD_LABEL}={safe_label(name)}")
    check_readable(leases)
    its = [lease for lease in leases.values() if pod is None or lease.holder.uid == pod["metadata"]["uid"]]
    subject = Subject(pod, max(its, key=lambda lease: (lease.created_at, lease.version), default=None))
    return subject if any(subject) else None


async def _by_lease(session: Session, name: str, namespace: str) -> Subject | None:
    if body := await find(session.api, LEASES, name, namespace):
        lease = Lease.from_json(body)
        return Subject(await pod_of(session, lease.holder), lease)
    return None


async def pod_of(session: Session, holder: Holder) -> Json | None:
    pod = await if_allowed(find(session.api, PODS, holder.name, holder.namespace)) if holder.kind == POD else None
    return pod if pod and pod["metadata"]["uid"] == holder.uid else None
