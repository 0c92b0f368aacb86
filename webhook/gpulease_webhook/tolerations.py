"""The chart's tolerations, which let pods and reservations onto tainted GPU nodes."""

from gpulease.model.names import Json


def add_tolerations(spec: Json, wanted: list[Json]) -> None:
    present = [_without_blanks(toleration) for toleration in spec.get("tolerations", ())]
    if missing := [toleration for toleration in map(_without_blanks, wanted) if toleration not in present]:
        spec["tolerations"] = [*spec.get("tolerations", ()), *missing]


def _without_blanks(toleration: Json) -> Json:
    """The API server drops empty fields, and a second pass must still know what the first one added."""
    return {key: value for key, value in toleration.items() if value not in ("", None)}
