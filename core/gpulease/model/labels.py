"""Names that fit where Kubernetes is strict, and label selectors."""

import hashlib
import re
from collections.abc import Mapping

from gpulease.model.names import Json

_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_DNS_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


def is_label_key(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return bool(_LABEL_VALUE.fullmatch(name)) and (
        not slash or (len(prefix) <= 253 and bool(_DNS_NAME.fullmatch(prefix)))
    )


def is_label_value(text: str) -> bool:
    return not text or bool(_LABEL_VALUE.fullmatch(text))


def digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def safe_label(name: str) -> str:
    """The name itself if it is a valid label value, else a readable prefix and a hash. For writers and selectors."""
    if _LABEL_VALUE.fullmatch(name):
        return name
    prefix = re.sub(r"[^A-Za-z0-9_.-]", "-", name)[:46].strip("_.-")
    return f"{prefix or 'x'}-{digest(name, 16)}"


def suffixed_name(name: str, suffix: str) -> str:
    """An object's name with a suffix, within the 253 characters that a name may have."""
    return f"{name[: 252 - len(suffix)].rstrip('.-')}-{suffix}"


def lease_name(pod_name: str, pod_uid: str) -> str:
    """A pod made again under the same name gets another lease."""
    return suffixed_name(pod_name, digest(pod_uid, 6))


def selects(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """Whether a LabelSelector matches. A missing one matches nothing, an empty one everything."""
    if selector is None:
        return False
    if any(labels.get(key) != value for key, value in (selector.get("matchLabels") or {}).items()):
        return False
    return all(_matches_expression(expression, labels) for expression in selector.get("matchExpressions") or ())


def _matches_expression(expression: Json, labels: Mapping[str, str]) -> bool:
    key, operator = str(expression["key"]), str(expression["operator"])
    if operator in ("Exists", "DoesNotExist"):
        return (key in labels) == (operator == "Exists")
    if operator in ("Gt", "Lt"):  # only a node selector has these
        have, bound = labels.get(key, ""), expression["values"][0]
        numbers = all(re.fullmatch(r"[+-]?[0-9]{1,19}", figure) for figure in (have, bound))
        return numbers and (int(have) > int(bound) if operator == "Gt" else int(have) < int(bound))
    return (labels.get(key) in (expression.get("values") or ())) == (operator == "In")
