"""The webhook's HTTP routes."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from msgspec.structs import replace

from gpulease.kube.api import Api
from gpulease.kube.errors import ApiError
from gpulease.model.names import Json
from gpulease.model.times import Clock
from gpulease.settings import Settings
from gpulease.web import BodyBudget, json_response, read_json
from gpulease_webhook import metrics
from gpulease_webhook.accounts import admit_account
from gpulease_webhook.advice import advise
from gpulease_webhook.containers import admit_debug_containers
from gpulease_webhook.evictions import review_eviction
from gpulease_webhook.jobs import admit_job
from gpulease_webhook.leases import admit_reservation, admit_update
from gpulease_webhook.pods import admit_foreign_pod, admit_pod
from gpulease_webhook.queued import admit_queued, queued_pod
from gpulease_webhook.reapply import admit_again
from gpulease_webhook.references import read_references
from gpulease_webhook.review import Admission, Handler, MalformedReview, answer, namespace_in, runtime_class_in
from gpulease_webhook.surroundings import Surroundings
from gpulease_webhook.templates import pod_of

# The API server takes objects of up to 3 MiB, and a review of an update holds two.
MAX_BODY_BYTES = 7 << 20


# Nearly every review is smaller than the first of these, and so is never refused for what other callers send.
_FREE_BYTES, _SHARED_BYTES = 64 << 10, 32 << 20


# By namespace, runtime class, and whether a person waits for advice.
Finder = Callable[[str, str, bool], Awaitable[Surroundings]]
Reviewer = Callable[[Any], Awaitable[Json]]
_ADVICE = "/advice"


def make_app(settings: Settings, around: Finder, api: Api, clock: Clock = time.time) -> FastAPI:
    def admit_lease(admission: Admission) -> list[str]:
        if admission.old is None:
            return admit_reservation(admission.new, settings, admission.around.team)
        return admit_update(admission.new, admission.old, clock(), admission.around.team)

    def admit_a_pod(admission: Admission, *, translates: bool) -> list[str]:
        if admission.old is not None:
            return admit_again(admission.new, admission.old, settings, admission.around, translates=translates)
        admit = admit_foreign_pod if translates else admit_pod
        return admit(admission.new, settings, admission.around, admission.authored)

    handlers: dict[str, Handler] = {
        "/pods": partial(admit_a_pod, translates=False),
        "/translate": partial(admit_a_pod, translates=True),
        "/leases": admit_lease,
        "/jobs": lambda admission: admit_job(admission.new, admission.old, settings, admission.around),
        "/queued": lambda admission: admit_queued(admission.new, settings, admission.around),
        "/debug": lambda admission: admit_debug_containers(admission.new, admission.old or admission.new),
        "/accounts": lambda admission: admit_account(admission.new, admission.old),
        _ADVICE: lambda admission: advise(admission.new, settings, admission.around),
    }

    async def review_object(path: str, review: Any) -> Json:
        surroundings = await around(namespace_in(review), runtime_class_in(review), path == _ADVICE)
        if pod := _new_pod_in(path, review):
            try:
                references = await read_references(api, namespace_in(review), pod, translates=surroundings.translates)
                surroundings = replace(surroundings, references=references)
            except ApiError as error:
                # The API server then follows the entry's failure policy, so a pod is refused and a workload let in.
                raise HTTPException(503, f"an object that the pod names could not be read: {error}") from error
        return answer(review, handlers[path], surroundings)

    reviewers: dict[str, Reviewer] = {path: partial(review_object, path) for path in handlers}
    reviewers["/evictions"] = partial(review_eviction, api)
    app, budget = FastAPI(openapi_url=None), BodyBudget(_FREE_BYTES, _SHARED_BYTES)
    for path, reviewer in reviewers.items():
        # A plain route skips FastAPI's dependency resolution, which costs more than admitting a pod.
        app.add_route(path, _endpoint(path, reviewer, budget), methods=["POST"])
    return app


def _new_pod_in(path: str, review: Any) -> Json | None:
    """The pod whose references a review needs. A malformed review has none, which `answer` then says."""
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        body = review["request"]["object"]
        if path == "/queued":
            return queued_pod(body)
        if path in ("/jobs", _ADVICE) and body["kind"] != "Pod":
            return pod_of(body)
        is_pod = all(isinstance(body[part], dict) for part in ("metadata", "spec"))
        return (
            dict(body)
            if is_pod and path in ("/pods", "/translate") and not review["request"].get("oldObject")
            else None
        )
    return None


def _endpoint(path: str, reviewer: Reviewer, budget: BodyBudget) -> Callable[[Request], Awaitable[Response]]:
    duration = metrics.ADMISSION_SECONDS.labels(path)
    verdicts = {allowed: metrics.ADMISSIONS.labels(path, str(allowed).lower()) for allowed in (True, False)}

    async def endpoint(request: Request) -> Response:
        review = await read_json(request, MAX_BODY_BYTES, budget)
        started = time.perf_counter()
        try:
            reply = await reviewer(review)
        except MalformedReview as error:
            raise HTTPException(400, str(error)) from error
        duration.observe(time.perf_counter() - started)
        verdicts[reply["response"]["allowed"]].inc()
        return json_response(reply)

    return endpoint
