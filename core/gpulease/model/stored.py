"""How gpulease's own kinds are declared, read and written.

A stored struct describes each of its fields in an `Annotated` type. That one declaration gives the decoder, the encoder
and, through `tools/render_crds.py`, the CRD and the reference. A field without a description is not stored.

Builds of different ages run side by side, and two rules keep that safe:

- A field that this build does not know is carried through every rewrite, at any depth.
- An object with a value that it does not know, or whose `status.requires` names a feature that it lacks, is
  `Unreadable`. Guessing could free memory that is in use, so such an object is left to a build that knows.
"""

import re
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, TypeVar, get_args, get_origin

import msgspec
from msgspec import Struct

from gpulease.model.names import (
    API_VERSION,
    ELASTIC_FEATURE,
    GANG_FEATURE,
    MIG_FEATURE,
    MOVE_FEATURE,
    PARK_FEATURE,
    Json,
)
from gpulease.model.quantities import quoted
from gpulease.model.times import format_time, parse_time

# What `status.requires` may name. Add a feature here in the change that first writes it there.
FEATURES: frozenset[str] = frozenset({PARK_FEATURE, GANG_FEATURE, MIG_FEATURE, ELASTIC_FEATURE, MOVE_FEATURE})

if TYPE_CHECKING:
    Time = float
else:

    class Time(float):
        """Seconds since the epoch. A field of this type is stored as an RFC 3339 text."""


class Unreadable(ValueError):
    """The text says why, as the rest of a sentence that begins with the object's name."""


class Schema:
    """Further OpenAPI keywords for the CRD, such as the limits that the API server checks."""

    def __init__(self, **keywords: Any) -> None:
        self.keywords = keywords


# A field is left out while it has its default value, unless it has this mark.
ALWAYS_WRITTEN = Schema()
# With this mark the API server refuses other values than those of the field's enum.
CLOSED_ENUM = Schema()

Requires = Annotated[
    tuple[str, ...],
    "Features that a process must know before it may write this object. One that lacks any sets the object aside.",
]


class UnknownFields:
    """The stored fields that this build does not know. They never make two structs differ."""

    def __init__(self, fields: Json) -> None:
        self.fields = fields

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, UnknownFields)

    def __hash__(self) -> int:
        return hash(None)


def camel_case(name: str) -> str:
    """The name of a Python attribute as Kubernetes would spell it."""
    return re.sub(r"_(.)", lambda match: match[1].upper(), name.replace("_mib", "MiB"))


_UNKNOWN_KEY = "(unknown)"


class Stored(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename=camel_case):
    """The base of every struct that is stored. Edit one with `replace`, which keeps its unknown fields."""

    # These properties are written beside the fields, for people and for older builds, and are never read back.
    DERIVED: ClassVar[tuple[str, ...]] = ()

    unknown: UnknownFields | None = msgspec.field(default=None, name=_UNKNOWN_KEY)


class Column(NamedTuple):
    """One column of `kubectl get`."""

    name: str
    type: str
    path: str
    wide: bool = False


class Kind(NamedTuple):
    """One custom resource, with all that its CRD is made from."""

    name: str
    short_name: str
    namespaced: bool
    description: str
    spec: Any  # this and `status` are annotated types, as a struct's fields have
    status: Any
    columns: tuple[Column, ...]
    requires_spec: bool = True

    def status_write(self, namespace: str, name: str, uid: str, version: int, status: Stored) -> Json:
        """The body of a status write that succeeds only on the version that was read."""
        metadata = {"name": name, "uid": uid, "resourceVersion": str(version)}
        if self.namespaced:
            metadata["namespace"] = namespace
        return {"apiVersion": API_VERSION, "kind": self.name, "metadata": metadata, "status": encode(status)}

    @property
    def plural(self) -> str:
        return re.sub("ys$", "ies", f"{self.name.lower()}s")


class StoredField(NamedTuple):
    """What a struct declares of one field."""

    attribute: str
    key: str
    type: Any  # without `Annotated`, and without None
    description: str
    schemas: tuple[Schema, ...]
    default: Any  # `msgspec.NODEFAULT` if the field is required


def describe(attribute: str, key: str, annotation: Any, default: Any = msgspec.NODEFAULT) -> StoredField:
    plain, description, *schemas = get_args(annotation)
    if (isinstance(plain, UnionType) or NoneType in get_args(plain)) and len(present := get_args(plain)) == 2:
        plain = present[0] if present[1] is NoneType else plain
    return StoredField(attribute, key, plain, description, tuple(schemas), default)


@cache
def stored_fields(kind: type[Stored]) -> tuple[StoredField, ...]:
    return tuple(
        describe(field.name, field.encode_name, field.type, _default_of(field))
        for field in msgspec.structs.fields(kind)
        if get_origin(field.type) is Annotated
    )


def _default_of(field: msgspec.structs.FieldInfo) -> Any:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def struct_in(field_type: Any) -> type[Stored] | None:
    """The struct that a field holds, alone or in a tuple."""
    inner = get_args(field_type)[0] if get_origin(field_type) is tuple else field_type
    return inner if isinstance(inner, type) and issubclass(inner, Stored) else None


S = TypeVar("S", bound=Stored)


def decode(kind: type[S], stored: Json | None) -> S:
    """Raises Unreadable."""
    stored = stored or {}
    if lacking := [feature for feature in stored.get("requires") or () if feature not in FEATURES]:
        raise Unreadable(f"requires the feature {quoted(lacking[0])}, which this version of gpulease lacks")
    if derived := _derived_keys(kind):
        stored = {key: value for key, value in stored.items() if key not in derived}
    try:
        try:
            return msgspec.convert(stored, kind, dec_hook=_decode_custom)
        except msgspec.ValidationError:
            # Unknown fields are rare, so only an object that has failed is searched for them.
            return msgspec.convert(_with_unknown_gathered(kind, stored), kind, dec_hook=_decode_custom)
    except msgspec.ValidationError as error:
        raise Unreadable(f"has what this version of gpulease cannot read ({ascii(str(error))[1:-1]})") from error


def encode(value: Stored) -> Json:
    stored: Json = {}
    for attribute, key, omitted, convert in _encoders(type(value)):
        if (field := getattr(value, attribute)) != omitted:
            stored[key] = convert(field) if convert else field
    return stored | value.unknown.fields if value.unknown else stored


def _decode_custom(custom_type: type, stored: Any) -> Any:
    if custom_type is UnknownFields:
        return UnknownFields(stored)
    return Time(parse_time(str(stored)))


@cache
def _derived_keys(kind: type[Stored]) -> dict[str, str]:
    return {camel_case(attribute): attribute for attribute in kind.DERIVED}


def _with_unknown_gathered(kind: type[Stored], stored: Any) -> Any:
    if isinstance(stored, list):
        return [_with_unknown_gathered(kind, item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    structs = {field.key: struct_in(field.type) for field in stored_fields(kind)}
    known = {
        key: _with_unknown_gathered(inner, value) if (inner := structs[key]) else value
        for key, value in stored.items()
        if key in structs
    }
    unknown = {key: value for key, value in stored.items() if key not in structs}
    return known | {_UNKNOWN_KEY: unknown} if unknown else known


@cache
def _encoders(kind: type[Stored]) -> list[tuple[str, str, Any, Callable[[Any], Any] | None]]:
    """Lists each field's attribute, its key, the value at which it is left out, and what converts it to JSON."""
    encoders = [
        (field.attribute, field.key, None if ALWAYS_WRITTEN in field.schemas else field.default, _encoder(field.type))
        for field in stored_fields(kind)
    ]
    return encoders + [(attribute, key, (), _plain) for key, attribute in _derived_keys(kind).items()]


def _plain(derived: Any) -> Any:
    return list(derived) if isinstance(derived, tuple) else derived


def _encoder(field_type: Any) -> Callable[[Any], Any] | None:
    if field_type is Time:
        return format_time
    if get_origin(field_type) is tuple:
        of_item = _encoder(get_args(field_type)[0])
        return (lambda items: list(map(of_item, items))) if of_item else list
    if struct_in(field_type):
        return encode
    return str if isinstance(field_type, type) and issubclass(field_type, str) else None
