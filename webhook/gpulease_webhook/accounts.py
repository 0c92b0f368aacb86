"""Admission of GPUQuotas and GPUTeams. Their sizes and durations are read as a pod's are, and stored as written."""

from gpulease.model.names import Json
from gpulease.model.quantities import parse_duration, parse_total
from gpulease.model.request import InvalidRequest


def admit_account(body: Json, old: Json | None = None) -> list[str]:
    spec, warnings = body.get("spec") or {}, []
    durations = {f"defaults.{key}": (spec.get("defaults") or {}).get(key) for key in ("ttl", "yieldWhenIdle")}
    for field, written in {"memory": spec.get("memory"), "maxTtl": spec.get("maxTtl"), **durations}.items():
        try:
            if written is not None and field == "memory":
                total = parse_total(str(written))
                if old is None or written != old["spec"].get("memory"):
                    total.checked()
                warnings += [f"spec.memory: {total.warning}"] if total.warning else []
            elif written is not None and not parse_duration(str(written)):
                raise InvalidRequest("it is zero; write a length such as 8h, or leave it out")
        except InvalidRequest as error:
            raise InvalidRequest(f"spec.{field}: {error}") from None
    return warnings
