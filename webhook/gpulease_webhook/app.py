"""The webhook's HTTP routes."""

import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, HTTPException, Request, Response

from gpulease.model.times import Clock
from gpulease.settings import Settings
from gpulease.web import BodyBudget, json_response, read_json
from gpulease_webhook import metrics
from gpulease_webhook.leases import admit_reservation, admit_update
from gpulease_webhook.pods import admit_foreign_pod, admit_pod
from gpulease_webhook.review import Admission, Handler, MalformedReview, answer

# The API server takes objects of up to 3 MiB, and a review of an update holds two.
MAX_BODY_BYTES = 7 << 20


# Nearly every review is smaller than the first of these, and so is never refused for what other callers send.
_FREE_BYTES, _SHARED_BYTES = 64 << 10, 32 << 20


def make_app(settings: Settings, clock: Clock = time.time) -> FastAPI:
    def admit_lease(admission: Admission) -> list[str]:
        if admission.old is None:
            return admit_reservation(admission.new, settings)
        return admit_update(admission.new, admission.old, clock())

    handlers: dict[str, Handler] = {
        "/pods": lambda admission: admit_pod(admission.new, settings),
        "/translate": lambda admission: admit_foreign_pod(admission.new, settings),
        "/leases": admit_lease,
    }
    app, budget = FastAPI(openapi_url=None), BodyBudget(_FREE_BYTES, _SHARED_BYTES)
    for path, handler in handlers.items():
        # A plain route skips FastAPI's dependency resolution, which costs more than admitting a pod.
        app.add_route(path, _endpoint(path, handler, budget), methods=["POST"])
    return app


def _endpoint(path: str, handler: Handler, budget: BodyBudget) -> Callable[[Request], Awaitable[Response]]:
    duration = metrics.ADMISSION_SECONDS.labels(path)
    verdicts = {allowed: metrics.ADMISSIONS.labels(path, str(allowed).lower()) for allowed in (True, False)}

    async def endpoint(request: Request) -> Response:
        review = await read_json(request, MAX_BODY_BYTES, budget)
        started = time.perf_counter()
        try:
            reply = answer(review, handler)
        except MalformedReview as error:
            raise HTTPException(400, str(error)) from error
        duration.observe(time.perf_counter() - started)
        verdicts[reply["response"]["allowed"]].inc()
        return json_response(reply)

    return endpoint
