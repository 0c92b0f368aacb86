"""What a call to the API server can raise. The types hide the HTTP library and say whether a write may have landed."""

from gpulease.model.names import Json


class ApiError(Exception):
    """The server refused the call, so it changed nothing. Only `Unavailable` leaves that open."""

    def __init__(self, status: int, message: str, causes: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.causes = causes


class NotFound(ApiError):
    """The object, or its whole resource, does not exist."""


class Conflict(ApiError):
    """The object has changed since it was read, or exists already."""


class Forbidden(ApiError):
    """A role or an admission step refused."""


class Expired(ApiError):
    """A watch or a paged list asked for a version that the server no longer has."""


class Throttled(ApiError):
    """The API server is busy, and has not acted on the call."""


class DisruptionBlocked(ApiError):
    """A PodDisruptionBudget stands in the way of an eviction."""


class Unavailable(ApiError):
    """No answer, or a server error: a write may have landed, or may still land."""


class SetAside(ApiError):
    """The server sent an object that this build cannot read, so nothing is known of it."""

    def __init__(self, message: str) -> None:
        super().__init__(422, message)


class NoCredentials(Exception):
    """There is no usable kubeconfig or service account."""


_BY_STATUS: dict[int, type[ApiError]] = {403: Forbidden, 404: NotFound, 409: Conflict, 410: Expired, 429: Throttled}


def error_for(status: int, body: Json) -> ApiError:
    """The error that a Status reply stands for."""
    message = body.get("message") or f"the API server answered {status}"
    causes = (body.get("details") or {}).get("causes") or []
    reasons = tuple(cause.get("reason", "") for cause in causes)
    if "DisruptionBudget" in reasons:
        return DisruptionBlocked(status, causes[reasons.index("DisruptionBudget")].get("message") or message, reasons)
    if "more than one PodDisruptionBudget" in message:
        return DisruptionBlocked(status, message)
    if "ResourceVersionTooLarge" in reasons:
        return Expired(status, message, reasons)
    if status >= 500 or status == 408:
        return Unavailable(status, message, reasons)
    return _BY_STATUS.get(status, ApiError)(status, message, reasons)
