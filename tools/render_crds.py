"""Write the chart's CRDs from the structs that declare the stored kinds. `model/stored.py` describes those."""

from enum import Enum
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec
import yaml

from gpulease.model import history
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger
from gpulease.model.names import GROUP, VERSION, Json
from gpulease.model.quota import Quota
from gpulease.model.stored import (
    CLOSED_ENUM,
    Kind,
    Stored,
    StoredField,
    Time,
    camel_case,
    describe,
    stored_fields,
)
from gpulease.model.team import Team

CRDS = Path(__file__).parents[1] / "charts/gpulease/files/crds"
KINDS = (Lease.KIND, Quota.KIND, Team.KIND, Ledger.KIND, history.KIND)

_HEADER = "# Written by `make manifests` from the structs in core/gpulease/model. Do not edit.\n"
_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string"}


def render_crds() -> dict[str, str]:
    return {
        f"{kind.plural}.yaml": _HEADER + yaml.safe_dump(msgspec.to_builtins(crd_of(kind)), sort_keys=False, width=120)
        for kind in KINDS
    }


def crd_of(kind: Kind) -> Json:
    singular = kind.name.lower()
    names = {"kind": kind.name, "listKind": f"{kind.name}List", "plural": kind.plural, "singular": singular}
    columns = [
        {"name": column.name, "type": column.type, "jsonPath": column.path} | ({"priority": 1} if column.wide else {})
        for column in kind.columns
    ]
    version = {"name": VERSION, "served": True, "storage": True} | (
        {"subresources": {"status": {}}} if kind.status else {}
    )
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": names | {"shortNames": [kind.short_name], "categories": ["gpu"]},
            "versions": [
                version | {"additionalPrinterColumns": columns, "schema": {"openAPIV3Schema": schema_of(kind)}}
            ],
        },
    }


def schema_of(kind: Kind) -> Json:
    sections = {"spec": kind.spec} | ({"status": kind.status} if kind.status else {})
    properties = {key: _field(describe(key, key, declared), key == "status") for key, declared in sections.items()}
    required = {"required": ["spec"]} if kind.requires_spec else {}
    return {"description": kind.description, "type": "object", **required, "properties": properties}


def _field(field: StoredField, in_status: bool) -> Json:
    schema = {"description": field.description} | _type(field.type, in_status)
    if CLOSED_ENUM in field.schemas:
        schema["enum"] = [member.value for member in field.type]
    for further in field.schemas:
        _add_keywords(schema, further.keywords)
    return schema


def _add_keywords(schema: Json, keywords: Json) -> None:
    for keyword, value in keywords.items():
        if keyword == "rules":
            schema["x-kubernetes-validations"] = value
        elif keyword == "atomic":
            schema["x-kubernetes-map-type"] = "atomic"
        elif isinstance(value, dict):
            _add_keywords(schema[keyword], value)
        else:
            schema[keyword] = value


def _type(declared: Any, in_status: bool) -> Json:
    """The lists and maps of a status are atomic, so that the API server does not track an owner for each entry."""
    origin, arguments = get_origin(declared), get_args(declared)
    if origin is tuple:
        atomic = {"x-kubernetes-list-type": "atomic"} if in_status else {}
        return {"type": "array", **atomic, "items": _type(arguments[0], in_status)}
    if origin is dict:
        atomic = {"x-kubernetes-map-type": "atomic"} if in_status else {}
        return {"type": "object", **atomic, "additionalProperties": _type(arguments[1], in_status)}
    if origin is Literal:
        return {"type": "string"}
    if {int, str} <= set(arguments):
        return {"x-kubernetes-int-or-string": True}
    if declared is Time:
        return {"type": "string", "format": "date-time"}
    if issubclass(declared, Stored):
        return _struct(declared, in_status)
    return {"type": "string" if issubclass(declared, Enum) else _SCALARS[declared]}


def _struct(struct: type[Stored], in_status: bool) -> Json:
    fields = stored_fields(struct)
    properties = {field.key: _field(field, in_status) for field in fields}
    for attribute in struct.DERIVED:
        getter = getattr(struct, attribute).fget
        returned = get_type_hints(getter)["return"]
        properties[camel_case(attribute)] = {"description": getter.__doc__} | _type(returned, in_status)
    schema: Json = {"type": "object"}
    if required := [field.key for field in fields if field.default is msgspec.NODEFAULT]:
        schema["required"] = required
    # Unknown fields are kept at every depth, so that a rollback of the chart does not prune a later build's.
    if in_status:
        schema["x-kubernetes-preserve-unknown-fields"] = True
    return schema | {"properties": properties}


if __name__ == "__main__":
    for name, text in render_crds().items():
        (CRDS / name).write_text(text)
