"""Admission of reservations, renewals and resizes. The webhook's clock, not the client's, says when those happened."""

from gpulease.model.demands import Demands, placement_objection
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.names import Json
from gpulease.model.parsing import check_new_size, request_from_spec
from gpulease.model.quantities import format_duration
from gpulease.model.request import InvalidRequest
from gpulease.model.stored import Unreadable
from gpulease.model.team import Team
from gpulease.model.times import format_time
from gpulease.settings import Settings
from gpulease_webhook.team_terms import add_reservation_defaults, check_ttl
from gpulease_webhook.tolerations import add_tolerations


def admit_reservation(lease: Json, settings: Settings, team: Team | None = None) -> list[str]:
    spec = lease.setdefault("spec", {})
    request_from_spec(spec)
    if team:
        add_reservation_defaults(spec, team)
    spec.pop("renewTime", None)
    spec.pop("resizeTime", None)
    _refuse_what_only_pods_can(spec)
    add_tolerations(spec, settings.tolerations)
    demands = Demands(selector=spec.get("nodeSelector") or {}, tolerations=spec.get("tolerations") or ())
    if objection := placement_objection(demands):
        raise InvalidRequest(objection)
    return check_new_size("spec.memory", spec.get("memory"))


def admit_update(lease: Json, old: Json, now: float, team: Team | None = None) -> list[str]:
    """The CRD refuses a change to anything but the sizes, `ttl`, the two times and `parking`."""
    spec, old_spec = lease.setdefault("spec", {}), old["spec"]
    if "gang" in old_spec:
        raise InvalidRequest("a gang's lease follows its pods; renew or change those instead")
    _keep_added_tolerations(spec, old_spec)
    _refuse_what_only_pods_can(spec)
    renewing = spec.get("renewTime") not in (None, old_spec.get("renewTime"))
    resized = [key for key in ("memory", "maxMemory") if spec.get(key) != old_spec.get(key)]
    resizing, retiming = bool(resized), spec.get("ttl") != old_spec.get("ttl")
    for key in ("renewTime", "resizeTime"):
        spec.pop(key, None)
        if key in old_spec:
            spec[key] = old_spec[key]
    if not (renewing or resizing or retiming):
        return []
    stored = _readable(old)
    request = request_from_spec(spec)
    warnings = [warning for key in resized for warning in check_new_size(f"spec.{key}", spec.get(key))]
    if retiming and team:
        check_ttl(request.ttl, team, "spec.ttl")
    if renewing and request.ttl is None and not retiming:
        raise InvalidRequest("the lease has no ttl, so it does not expire and needs no renewal")
    if stored.phase is Phase.PENDING and stored.is_reservation and (resizing or retiming):
        return warnings
    _check_active(stored, now, "changed" if resizing or retiming else "renewed")
    if renewing or retiming:
        # Replicas' clocks differ a little, and a renewal must never bring the deadline forward.
        spec["renewTime"] = format_time(max(now, stored.renewed_at or stored.status.granted_at or now))
    if resizing:
        spec["resizeTime"] = format_time(now)
    return warnings


def _refuse_what_only_pods_can(spec: Json) -> None:
    if "parking" in spec and "podRef" not in spec:
        raise InvalidRequest("only a pod can be parked; to give a reservation's room back, resize or release it")
    if "maxMemory" in spec and "podRef" not in spec:
        raise InvalidRequest(
            "only a pod can be elastic; give gpulease.io/max-memory to the pods inside the reservation"
        )


def _keep_added_tolerations(spec: Json, old_spec: Json) -> None:
    """Applying the same manifest again sends only its own tolerations, which is no attempt to change them."""
    sent, stored = spec.get("tolerations") or [], old_spec.get("tolerations")
    if stored and stored[: len(sent)] == sent:
        spec["tolerations"] = stored


def _readable(old: Json) -> Lease:
    try:
        return Lease.from_json(old)
    except Unreadable as error:
        raise InvalidRequest(f"the lease {error}; try again once gpulease has been upgraded") from None


def _check_active(lease: Lease, now: float, changed: str) -> None:
    again = "delete it and reserve again" if lease.is_reservation else "create the pod again"
    if lease.phase is Phase.PENDING and changed == "renewed":
        raise InvalidRequest("the lease is still Pending; its ttl starts with its grant, so renew it once it is Active")
    if lease.phase is Phase.PENDING:
        raise InvalidRequest(f"the lease is still Pending, and its pod waits for what its annotations say; {again}")
    if lease.phase not in (Phase.ACTIVE, Phase.PARKED):
        raise InvalidRequest(f"the lease is {lease.phase} and can no longer be {changed}; {again}")
    if lease.deadline is not None and now >= lease.deadline:
        ago = format_duration(now - lease.deadline)
        raise InvalidRequest(f"the lease expired {ago} ago and can no longer be {changed}; {again}")
