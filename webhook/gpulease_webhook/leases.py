"""Admission of reservations and renewals. The webhook's clock, not the client's, says when a renewal happened."""

from gpulease.model.compatibility import Unreadable
from gpulease.model.lease import Lease, Phase
from gpulease.model.names import Json
from gpulease.model.parsing import request_from_spec, spec_warnings
from gpulease.model.quantities import format_duration
from gpulease.model.request import InvalidRequest
from gpulease.model.times import format_time, parse_time
from gpulease.settings import Settings
from gpulease_webhook.tolerations import add_tolerations


def admit_reservation(lease: Json, settings: Settings) -> list[str]:
    spec = lease.setdefault("spec", {})
    request_from_spec(spec)
    spec.pop("renewTime", None)
    add_tolerations(spec, settings.tolerations)
    return spec_warnings(spec)


def admit_update(lease: Json, old: Json, now: float) -> list[str]:
    """The CRD refuses a change to anything but `renewTime`."""
    spec, old_spec = lease.setdefault("spec", {}), old["spec"]
    _keep_added_tolerations(spec, old_spec)
    last = old_spec.get("renewTime")
    if spec.get("renewTime") not in (None, last):
        _check_renewable(old, now)
        # Replicas' clocks differ a little, and a renewal must never bring the deadline forward.
        spec["renewTime"] = last if last and parse_time(last) > now else format_time(now)
    elif last:
        spec["renewTime"] = last
    return []


def _keep_added_tolerations(spec: Json, old_spec: Json) -> None:
    """Applying the same manifest again sends only its own tolerations, which is no attempt to change them."""
    sent, stored = spec.get("tolerations") or [], old_spec.get("tolerations")
    if stored and stored[: len(sent)] == sent:
        spec["tolerations"] = stored


def _check_renewable(old: Json, now: float) -> None:
    try:
        lease = Lease.from_json(old)
    except Unreadable as error:
        raise InvalidRequest(f"the lease {error}; renew it again once gpulease has been upgraded") from None
    again = "delete it and reserve again" if lease.is_reservation else "create the pod again"
    if "ttl" not in old["spec"]:
        raise InvalidRequest("the lease has no ttl, so it does not expire and needs no renewal")
    if lease.phase is Phase.PENDING:
        raise InvalidRequest("the lease is still Pending; its ttl starts with its grant, so renew it once it is Active")
    if lease.phase is not Phase.ACTIVE:
        raise InvalidRequest(f"the lease is {lease.phase} and can no longer be renewed; {again}")
    if lease.deadline is not None and now >= lease.deadline:
        ago = format_duration(now - lease.deadline)
        raise InvalidRequest(f"the lease expired {ago} ago and can no longer be renewed; {again}")
