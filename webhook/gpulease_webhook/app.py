"""The webhook's HTTP routes."""

import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, HTTPException, Request, Response

from gpulease.model.team import Team
from gpulease.model.times import Clock
from gpulease.settings import Settings
from gpulease.web import BodyBudget, json_response, read_json
from gpulease_webhook import metrics
from gpulease_webhook.leases import admit_reservation, admit_update
from gpulease_webhook.pods import admit_foreign_pod, admit_pod
from gpulease_webhook.review import Admission, Handler, MalformedReview, answer, namespace_in

# The API server takes objects of up to 3 MiB, and a review of an update holds two.
MAX_BODY_BYTES = 7 << 20


# Nearly every review is smaller than the first of these, and so is never refused for what other callers send.
_FREE_BYTES, _SHARED_BYTES = 64 << 10, 32 << 20


TeamFinder = Callable[[str], Awaitable[Team | None]]


def make_app(settings: Settings, team_of: TeamFinder, clock: Clock = time.time) -> FastAPI:
    def admit_lease(admission: Admission) -> list[str]:
        if admission.old is None:
            return admit_reservation(admission.new, settings, admission.team)
        return admit_update(admission.new, admission.old, clock(), admission.team)

    handlers: dict[str, Handler] = {
        "/pods": lambda admission: admit_pod(admission.new, settings, admission.team),
        "/translate": lambda admission: admit_foreign_pod(admission.new, settings, admission.team),
        "/leases": admit_lease,
    }
    app, budget = FastAPI(openapi_url=None), BodyBudget(_FREE_BYTES, _SHARED_BYTES)
    for path, handler in handlers.items():
        # A plain route skips FastAPI's dependency resolution, which costs more than admitting a pod.
        app.add_route(path, _endpoint(path, handler, team_of, budget), methods=["POST"])
    return app


def _endpoint(
    path: str, handler: Handler, team_of: TeamFinder, budget: BodyBudget
) -> Callable[[Request], Awaitable[Response]]:
    duration = metrics.ADMISSION_SECONDS.labels(path)
    verdicts = {allowed: metrics.ADMISSIONS.labels(path, str(allowed).lower()) for allowed in (True, False)}

    async def endpoint(request: Request) -> Response:
        review = await read_json(request, MAX_BODY_BYTES, budget)
        started = time.perf_counter()
        try:
            reply = answer(review, handler, await team_of(namespace_in(review)))
        except MalformedReview as error:
            raise HTTPException(400, str(error)) from error
        duration.observe(time.perf_counter() - started)
        verdicts[reply["response"]["allowed"]].inc()
        return json_response(reply)

    return endpoint
