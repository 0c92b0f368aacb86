"""Finds what to explain, and which kind of explanation it needs."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from gpulease.kube.api import PODS
from gpulease.model import names
from gpulease.model.history import ROUTINE
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.parsing import has_request
from gpulease.model.pod import MANAGED_PODS, Pod
from gpulease.model.quantities import quoted
from gpulease.model.shares import Holder
from gpulease_cli.lookup import Subject, look_up, pod_of
from gpulease_cli.reading import if_allowed, load, warn_of_set_aside
from gpulease_cli.session import Failure, Session
from gpulease_cli.terminal import line
from gpulease_cli.view import View
from gpulease_cli.why import workloads
from gpulease_cli.why.endings import is_of, past_leases
from gpulease_cli.why.explanation import Explanation
from gpulease_cli.why.gang import explain_gang, gang_of
from gpulease_cli.why.granted import explain_granted, explain_unrecorded
from gpulease_cli.why.line import Line
from gpulease_cli.why.moves import add_moves
from gpulease_cli.why.neighbours import VOLCANO_NAMES, add_claims, stalled_volcano_jobs
from gpulease_cli.why.wait import Wait
from gpulease_cli.why.waiting import explain_wait
from gpulease_cli.words import listed

_MOST_GROUPS = 10


class _Entry(NamedTuple):
    """One to explain. Those of a namespace with the same `likeness` have the same explanation."""

    holder: Holder
    likeness: tuple[object, ...]


async def show(session: Session, name: str | None, *, everywhere: bool) -> None:
    if name is None:
        await _show_queue(session, await _load(session, None if everywhere else session.namespace))
        return
    if name.rpartition("/")[0].lower() in VOLCANO_NAMES:
        await _show_volcano_job(session, name.rpartition("/")[2])
        return
    if kind := workloads.kind_named(name.rpartition("/")[0]):
        await _show_workload(session, kind, name.rpartition("/")[2])
        return
    subject = await _look_up_or_recall(session, name, everywhere=everywhere)
    namespace = subject.lease.namespace if subject.lease else (subject.pod or {})["metadata"]["namespace"]
    view = await _load(session, namespace)
    explanation = await explain_fully(session, subject, view, await line_of(session, view))
    session.terminal.result(explanation, explanation.lines())


async def _look_up_or_recall(session: Session, name: str, *, everywhere: bool) -> Subject:
    try:
        subject = await look_up(session, name, pods_first=True, everywhere=everywhere)
    except Failure:
        past = (
            lease for lease in await past_leases(session, session.namespace) if lease.name == name.rpartition("/")[2]
        )
        if (lease := next(past, None)) is None:
            raise
        return Subject(None, lease)
    if subject.lease is None and subject.pod and (pod := Pod.from_json(subject.pod)).leaving:
        past = (lease for lease in await past_leases(session, pod.namespace) if lease.holder == pod.holder)
        return Subject(subject.pod, next(past, None))
    return subject


async def _load(session: Session, namespace: str | None) -> View:
    view = await View.load(session.api, namespace)
    warn_of_set_aside(session, *view.caches)
    return view


async def line_of(session: Session, view: View) -> Line:
    """Reads the queue, from every namespace if the user may see them all."""
    if not view.queue():
        return Line((), None, {})
    whole = (await if_allowed(View.load(session.api, None)) if view.namespace else None) or view
    pods = await if_allowed(load(session.api, PODS, Pod.from_json, whole.namespace, labels=MANAGED_PODS))
    deadlines = {pod.uid: pod.ends_by for pod in pods.values() if pod.ends_by} if pods else {}
    return Line(whole.queue(), whole.namespace, deadlines)


async def _show_queue(session: Session, view: View) -> None:
    waiting = [
        _Entry(
            queued.holder,
            (queued.request, queued.priority, queued.reason, (queued.gang or queued.stall) and queued.holder),
        )
        for queued in view.queue()
    ]
    nothing = f"Nothing waits for a GPU{f' in the namespace {view.namespace}' if view.namespace else ''}."
    podless = await workloads.refusals(session, view.namespace) + await stalled_volcano_jobs(session, view.namespace)
    await _show_many(session, view, podless, waiting, nothing)


async def _show_volcano_job(session: Session, name: str) -> None:
    stalled = [job for job in await stalled_volcano_jobs(session, session.namespace) if job.holder.name == name]
    if not stalled:
        raise Failure(f"no Volcano Job {quoted(name)} waits for its pods here; ask about one of its pods")
    session.terminal.result(stalled, stalled[0].lines())


async def _show_workload(session: Session, kind: workloads.Kind, name: str) -> None:
    view = await _load(session, session.namespace)
    leases = {lease.holder: lease for lease in (*await past_leases(session, session.namespace), *view.leases.values())}
    ended = [lease for lease in leases.values() if lease.phase is Phase.ENDED and is_of(lease, kind.name, name)]
    if (found := await workloads.pods_of(session, kind, name)) is None and not ended:
        raise Failure(f"there is no {kind.name} {name} in the namespace {session.namespace}; is it in another (-n)?")
    bodies, owners = found or ([], set())
    reasons, entries = {holder: lease.reason for holder, lease in leases.items()}, dict[Holder, _Entry]()
    for pod in sorted(
        map(Pod.from_json, bodies), key=lambda pod: (not pod.waiting, pod.leaving, pod.created_at, pod.name)
    ):
        holder = gang_of(pod, None) or pod.holder
        state = pod.request, pod.waiting, pod.phase, reasons.get(pod.holder), pod.controller
        entries.setdefault(holder, _Entry(pod.holder, state if holder is pod.holder else (holder,)))
    for lease in sorted(ended, key=lambda lease: (lease.reason in ROUTINE, -(lease.status.ended_at or 0))):
        if not (bodies and lease.reason in ROUTINE):
            entries.setdefault(lease.holder, _Entry(lease.holder, (lease.reason,)))
    refused = await workloads.refusals(session, session.namespace, owners)
    await _show_many(session, view, refused, list(entries.values()), f"The {kind.name} {name} has no pods.", ended)


async def _show_many(
    session: Session,
    view: View,
    first: list[Explanation],
    entries: list[_Entry],
    nothing: str,
    ended: Sequence[Lease] = (),
) -> None:
    """Prints several explanations. As text, one of each group stands for the rest. As data, each has its own."""
    groups: dict[object, list[Holder]] = {}
    for holder, likeness in entries:
        groups.setdefault(holder if session.terminal.output else (holder.namespace, likeness), []).append(holder)
    shown = list(groups.values())[: None if session.terminal.output else _MOST_GROUPS]
    leases, known, explanations = (
        {lease.holder: lease for lease in (*ended, *view.leases.values())},
        await line_of(session, view),
        first,
    )
    for holder, *others in shown:
        if any(subject := Subject(await pod_of(session, holder), leases.get(holder))):
            explanations.append(
                answer := await explain_fully(session, subject, view, known, with_moves=len(shown) == 1)
            )
            if others:
                answer.details.append(
                    f"The same goes for {len(others)} more: {listed([other.name for other in others])}."
                )
    lines = [part for explanation in explanations for part in (line(), *explanation.lines())][1:]
    if hidden := len(entries) - sum(map(len, shown)):
        lines += [line(), line(f"{hidden} more wait; `{session.hint('top')}` lists them.")]
    session.terminal.result(explanations, lines or [line(nothing)])


async def explain_fully(
    session: Session, subject: Subject, view: View, known: Line, *, with_moves: bool = True
) -> Explanation:
    """To plan moves takes a list of the whole cluster, which is too much for each of many answers."""
    answer = explain(session, subject, view, known, time.time())
    await workloads.add_rollout(session, answer, subject.pod)
    await add_claims(session, answer, subject.pod)
    if with_moves:
        await add_moves(
            session, answer, next((queued.ask for queued in view.queue() if queued.holder == answer.holder), None)
        )
    return answer


def explain(session: Session, subject: Subject, view: View, known: Line, now: float) -> Explanation:
    body, lease = subject
    if gang := gang_of(Pod.from_json(body) if body else None, lease):
        return explain_gang(session, gang, view, known, now)
    if body is not None:
        pod = Pod.from_json(body)
        if not pod.managed or (pod.member and not pod.request):
            return _explain_unmanaged(pod, body)
        if pod.waiting:
            return explain_wait(session, Wait.of_pod(body, lease), view, known, now)
        if lease is None or lease.phase is Phase.PENDING:
            return explain_unrecorded(session, body)
    assert lease is not None
    if lease.phase is Phase.PENDING:
        return explain_wait(session, Wait.of_lease(lease, view.ask_of(lease)), view, known, now)
    return explain_granted(session, lease, body, view, now)


def _explain_unmanaged(pod: Pod, body: names.Json) -> Explanation:
    if pod.member:
        return Explanation(pod.holder, pod.phase, "NotManaged", "needs no GPU, and is not in a gang any more")
    if has_request(body["metadata"].get("annotations") or {}):
        fix = "Create it again: the webhook did not see it, so it gets no grant."
    elif pod.rival_resources:
        fix = f"Label the namespace {names.TRANSLATE_LABEL}=true, and create the pod again."
    else:
        fix = f"Annotate the pod with {names.REQUEST_PREFIX}memory; in a Deployment or Job, annotate its pod template."
    details = [f"kube-scheduler says: {pod.scheduler_message}"] if pod.scheduler_message else []
    return Explanation(pod.holder, pod.phase, "NotManaged", "is not managed by gpulease", details, [fix])
