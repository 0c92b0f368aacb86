"""Making a reservation, and waiting for its grant."""

import re
import time
from collections.abc import Mapping, Sequence

from gpulease.kube.api import LEASES
from gpulease.kube.errors import Conflict
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase, Toleration
from gpulease.model.names import API_VERSION, REQUEST_PREFIX, Json
from gpulease.model.parsing import KEYS, NO_LIMIT, check_new_size, request_from_spec, spec_of
from gpulease.model.quantities import quoted
from gpulease.model.reasons import HOPELESS
from gpulease.model.request import InvalidRequest
from gpulease.model.shares import LEASE
from gpulease.model.stored import encode
from gpulease_cli.describe import granted, wish
from gpulease_cli.lookup import checked_name
from gpulease_cli.reading import check_readable, load, named, until
from gpulease_cli.session import Failure, Session
from gpulease_cli.terminal import Terminal
from gpulease_cli.words import span


def spec_from_options(
    request: Mapping[str, str | None], selectors: Sequence[str], taints: Sequence[str], priority_class: str | None
) -> Json:
    keys = [key for key in KEYS if key.spec_field and request.get(key.attribute) is not None]
    written: Json = {str(key.spec_field): request[key.attribute] for key in keys}
    if not written.keys() & {"memory", "gpus"}:
        raise Failure("say how much to reserve: --memory 8Gi for part of a card, or --gpus 1 for whole cards")
    try:
        spec = spec_of(request_from_spec(written))
        warnings = check_new_size("spec.memory", written.get("memory"))
    except InvalidRequest as error:
        field, _, complaint = str(error).partition(": ")
        flags = {f"spec.{key.spec_field}": f"--{key.name}" for key in keys}
        raise Failure(f"{flags[field]}: {complaint}" if field in flags else str(error)) from error
    for warning in warnings:
        Terminal(None).warn(warning.replace("spec.", "--", 1))
    spec = {field: NO_LIMIT for field in ("ttl", "yieldWhenIdle") if field in written} | spec
    placing = {
        "nodeSelector": dict(_label(pair) for selector in selectors for pair in selector.split(",")),
        "tolerations": [_toleration(taint) for taint in taints],
        "priorityClassName": priority_class,
    }
    return spec | {field: value for field, value in placing.items() if value}


def _label(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"([\w./-]+)=([\w.-]*)", text.strip(), re.ASCII)
    if match is None:
        raise Failure(f"--node-selector: {quoted(text)} is not KEY=VALUE, such as kubernetes.io/hostname=gpu-1")
    return match[1], match[2]


def _toleration(text: str) -> Json:
    match = re.fullmatch(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", text, re.ASCII)
    if match is None:
        raise Failure(f"--tolerate: {quoted(text)} is not KEY[=VALUE][:EFFECT], such as team=ml:NoSchedule")
    key, value, effect = match.groups()
    return encode(Toleration(key, "Exists" if value is None else "Equal", value or "", effect or ""))


async def reserve(session: Session, name: str, spec: Json, *, wait: bool, timeout: int, dry_run: bool) -> None:
    metadata = {"namespace": session.namespace, "name": checked_name(name)}
    body = {"apiVersion": API_VERSION, "kind": LEASE, "metadata": metadata, "spec": spec}
    try:
        body = await session.api.create(LEASES, body, dry_run=dry_run)
    except Conflict as error:
        release = session.hint(f"release {name}", session.namespace)
        raise Failure(f"the lease {name} exists already; choose another name, or run `{release}`") from error
    outcome = "would be created" if dry_run else "created"
    session.terminal.say(f"Reservation {name} {outcome}, for {wish(request_from_spec(spec))}.")
    if (wait or timeout) and not dry_run:
        await _await_grant(session, Lease.from_json(body), timeout)
        body = await session.api.get(LEASES, name, session.namespace)
    if not dry_run:
        session.terminal.say("Pods run inside it with the annotation ", (f"{REQUEST_PREFIX}lease: {name}", "bold"))
    session.terminal.result(body)


async def _await_grant(session: Session, created: Lease, timeout: int) -> None:
    name, namespace = created.name, created.namespace
    leases = await load(session.api, LEASES, Lease.from_json, namespace, fields=named(name))
    why = session.hint(f"why lease/{name}", namespace)
    told = ""

    def is_granted() -> bool:
        nonlocal told
        check_readable(leases)
        lease = leases.get(name, namespace)
        if lease is None or lease.uid != created.uid:
            raise Failure(f"the reservation {name} was deleted")
        message = lease.status.message
        if lease.phase is Phase.ACTIVE:
            ends = f" It expires in {span(lease.deadline - time.time())}." if lease.deadline else ""
            session.terminal.say(("Granted", "bold green"), f" {granted(lease)}.{ends}")
            return True
        if lease.phase is not Phase.PENDING:
            raise Failure(f"the reservation {name} is already over ({lease.reason}); see `{why}`")
        if lease.reason in HOPELESS:
            raise Failure(f"{lease.reason}: {message} The reservation stays in the queue; see `{why}`")
        if message != told:
            told = message
            session.terminal.say((lease.reason, "yellow"), f": {message}")
        return False

    if not await until(is_granted, leases, timeout=timeout):
        raise Failure(f"{name} was not granted within {span(timeout)}, and stays in the queue; see `{why}`")
