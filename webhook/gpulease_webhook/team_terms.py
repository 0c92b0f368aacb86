"""A team's defaults and its longest ttl, applied to the requests of its namespaces."""

from gpulease.model.names import GRANT_GANG, GRANT_SANDBOXED, REQUEST_PREFIX, Json
from gpulease.model.parsing import request_from_annotations, request_from_spec
from gpulease.model.quantities import format_duration
from gpulease.model.request import InvalidRequest, Request
from gpulease.model.team import Team
from gpulease.settings import Settings
from gpulease_webhook.cap import set_by_default, takes_only_instances
from gpulease_webhook.kueue import POD_SET_LABEL
from gpulease_webhook.moves import MOVABLE, takes_default
from gpulease_webhook.parking import PARK, check_parking

_TTL = REQUEST_PREFIX + "ttl"


def add_pod_defaults(pod: Json, request: Request, team: Team, settings: Settings) -> None:
    """A pod inside a reservation gets none, since its reservation has them."""
    if request.lease:
        return
    annotations = pod["metadata"]["annotations"]
    if ttl := _default_ttl(team):
        annotations.setdefault(_TTL, format_duration(ttl))
    check_ttl(request_from_annotations(annotations).ttl, team, _TTL)
    if GRANT_GANG in annotations:  # a gang neither yields, parks nor moves
        return
    if team.terms.movable and takes_default(pod):
        annotations.setdefault(MOVABLE, "true")
    if team.terms.park and settings.parking_enabled and _could_park(pod, request):
        set_by_default(annotations, "park")
    # A team that has its idle pods parked has not agreed to have those evicted that cannot be.
    if team.terms.yield_when_idle and (PARK in annotations or not team.terms.park):
        annotations.setdefault(REQUEST_PREFIX + "yield-when-idle", format_duration(team.terms.yield_when_idle))


def add_reservation_defaults(spec: Json, team: Team) -> None:
    for key, seconds in (("ttl", _default_ttl(team)), ("yieldWhenIdle", team.terms.yield_when_idle)):
        if seconds:
            spec.setdefault(key, format_duration(seconds))
    check_ttl(request_from_spec(spec).ttl, team, "spec.ttl")


def check_ttl(ttl: int | None, team: Team, where: str) -> None:
    if (most := team.terms.max_ttl) and (ttl is None or ttl > most):
        raise InvalidRequest(
            f"{where}: the GPUTeam {team.name} allows a ttl of {format_duration(most)} at most; ask for that, and renew"
        )


def _default_ttl(team: Team) -> int | None:
    return min(filter(None, (team.terms.ttl, team.terms.max_ttl)), default=None)


def _could_park(pod: Json, request: Request) -> bool:
    if POD_SET_LABEL in pod["metadata"].get("labels", {}):  # Kueue has counted its RAM already
        return False
    if GRANT_SANDBOXED in pod["metadata"]["annotations"] or takes_only_instances(request):
        return False
    try:
        check_parking(pod["spec"], request)
    except InvalidRequest:
        return False
    return True
