"""Translates a pod's DRA claims of NVIDIA's class into a request for whole cards. Other claims stay as they are."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from gpulease.kube.neighbours import device_classes
from gpulease.model.names import NVIDIA_DRIVER, NVIDIA_MIG_CLASS, REQUEST_PREFIX, Json
from gpulease.model.quantities import format_mib, quoted
from gpulease.model.request import InvalidRequest
from gpulease_webhook.containers import all_containers
from gpulease_webhook.references import MOST_CLAIMS

_DEVICE = r"device\.(?:attributes|capacity)\['gpu\.nvidia\.com'\](?:\.|\[')"
_PRODUCT = rf"{_DEVICE}productName(?:'\])?(?:\.(?:lower|upper)Ascii\(\))?"
_NAME = r"[A-Za-z0-9][A-Za-z0-9 _-]*"
_MODEL_FORMS = (
    re.compile(rf"{_PRODUCT}=='({_NAME})'"),
    re.compile(rf"{_PRODUCT}\.(?:contains|startsWith|endsWith)\('({_NAME})'\)"),
    re.compile(rf"{_PRODUCT}\.matches\('(?:\(\?i\))?\^?(?:\.\*)?\(?({_NAME}(?:\|{_NAME})*)\)?(?:\.\*)?\$?'\)"),
    re.compile(rf"{_PRODUCT}in\['({_NAME}(?:','{_NAME})*)'\]"),
)
_QUANTITY = r"\(quantity\('(?P<amount>[0-9]{1,15}(?:\.[0-9]{1,6})?(?:[KMGT]i|[kMGT])?)'\)\)"
_AT_LEAST = re.compile(rf"{_DEVICE}memory(?:'\])?\.compareTo{_QUANTITY}>=0")
_MORE_THAN = (
    re.compile(rf"{_DEVICE}memory(?:'\])?\.compareTo{_QUANTITY}>0"),
    re.compile(rf"{_DEVICE}memory(?:'\])?\.isGreaterThan{_QUANTITY}"),
)
_TRUE_OF_EVERY_CARD = re.compile(rf"device\.driver=='gpu\.nvidia\.com'|{_DEVICE}type(?:'\])?=='gpu'")
_KNOWN_FIELDS = {"name", "deviceClassName", "selectors", "count", "allocationMode"}
_MIB = 1 << 20


class Claimed(NamedTuple):
    """A pod's claims, in gpulease's words."""

    source: str  # names them in a message
    keys: dict[str, str]


class _Cards(NamedTuple):
    """One request of one claim."""

    number: int
    selectors: dict[str, str]
    containers: tuple[str, ...]


def take_claims(spec: Json, claimed: Mapping[str, Json]) -> Claimed | None:
    """Takes the claims of GPUs out of the pod. `claimed` has the `devices` of each claim that exists."""
    if len(spec.get("resourceClaims") or ()) > MOST_CLAIMS:
        raise InvalidRequest(f"the pod has more than {MOST_CLAIMS} resourceClaims; ask for several devices in one")
    ours = [claim for claim in spec.get("resourceClaims") or () if _is_of_gpus(claim, claimed)]
    if not ours:
        return None
    requests = [cards for claim in ours for cards in _read_claim(spec, claim, claimed[claim["name"]])]
    source = " and ".join(dict.fromkeys(map(_title, ours)))
    if any(cards.selectors != requests[0].selectors for cards in requests):
        raise InvalidRequest(f"{source}: a pod's cards are all chosen in one way; give each request the same selectors")
    remove_claims(spec, {claim["name"] for claim in ours})
    count = sum(cards.number for cards in requests)
    return Claimed(source, {"gpus": str(count), **requests[0].selectors, **_container_keys(source, requests)})


def remove_claims(spec: Json, names: Set[str]) -> None:
    resources = (container.get("resources") or {} for container in all_containers(spec))
    for owner, field in ((spec, "resourceClaims"), *((own, "claims") for own in resources)):
        if kept := [claim for claim in owner.pop(field, None) or () if claim["name"] not in names]:
            owner[field] = kept


def _title(claim: Json) -> str:
    if template := claim.get("resourceClaimTemplateName"):
        return f"the ResourceClaimTemplate {quoted(template)}"
    return f"the ResourceClaim {quoted(claim.get('resourceClaimName') or '')}"


def _is_of_gpus(claim: Json, claimed: Mapping[str, Json]) -> bool:
    if claim["name"] not in claimed:
        raise InvalidRequest(f"{_title(claim)} does not exist, so it may be for a GPU or not; create it before the pod")
    return not device_classes(claimed[claim["name"]]).isdisjoint((NVIDIA_DRIVER, NVIDIA_MIG_CLASS))


def _read_claim(spec: Json, claim: Json, devices: Json) -> Iterator[_Cards]:
    try:
        if not claim.get("resourceClaimTemplateName"):
            raise InvalidRequest(
                "several pods can share it, which under gpulease is a reservation; make one with `kubectl gpulease "
                f"reserve NAME --gpus 1`, and give each pod {REQUEST_PREFIX}lease and {REQUEST_PREFIX}memory in place "
                "of the claim. For a card of the pod's own, use a ResourceClaimTemplate"
            )
        if extra := [field for field in devices if field != "requests" and devices[field]]:
            raise InvalidRequest(f"gpulease cannot honour its {extra[0]}; remove that")
        for request in devices["requests"]:
            users = tuple(_users(spec, claim["name"], request["name"]))
            yield _Cards(*_read_request(request.get("exactly", request)), users)
    except InvalidRequest as error:
        raise InvalidRequest(f"{_title(claim)}: {error}") from None


def _read_request(request: Json) -> tuple[int, dict[str, str]]:
    if extra := sorted(field for field in request.keys() - _KNOWN_FIELDS if request[field]):
        raise InvalidRequest(f"gpulease cannot honour its {extra[0]}; remove that")
    if request["deviceClassName"] == NVIDIA_MIG_CLASS:
        raise InvalidRequest(
            f"the class {NVIDIA_MIG_CLASS} is not translated; name the profile in {REQUEST_PREFIX}models"
        )
    if request["deviceClassName"] != NVIDIA_DRIVER:
        raise InvalidRequest(
            f"it mixes GPUs with {quoted(request['deviceClassName'])}; give those a template of their own"
        )
    if request.get("allocationMode") == "All":
        raise InvalidRequest("gpulease cannot honour allocationMode: All; give a count")
    keys: dict[str, str] = {}
    for selector in request.get("selectors") or ():
        for condition in selector["cel"]["expression"].split("&&"):
            for key, value in _read_condition(condition).items():
                if keys.setdefault(key, value) != value:
                    raise InvalidRequest(
                        f"it has two conditions that would each become {REQUEST_PREFIX}{key}; keep one"
                    )
    return request.get("count") or 1, keys


def _read_condition(written: str) -> dict[str, str]:
    """Reads the few forms of CEL that manifests use to choose a card. Nothing is evaluated."""
    pieces = re.split("['\"]", written)
    pieces[::2] = ["".join(code.split()) for code in pieces[::2]]
    condition = "'".join(pieces)
    if condition.startswith("(") and condition.endswith(")"):
        condition = condition[1:-1]
    if _TRUE_OF_EVERY_CARD.fullmatch(condition):
        return {}
    for match in filter(None, (form.fullmatch(condition) for form in _MODEL_FORMS)):
        return {"models": ",".join(re.split(r"\||','", match[1]))}
    for match in filter(None, (form.fullmatch(condition) for form in (_AT_LEAST, *_MORE_THAN))):
        mib = parse_quantity(match["amount"]) / _MIB
        return {"card-memory": format_mib(max(math.ceil(mib), 1) if match.re is _AT_LEAST else math.floor(mib) + 1)}
    raise InvalidRequest(
        f"gpulease cannot honour the selector {quoted(written.strip())}; select by productName or by a least memory, "
        f"or put {REQUEST_PREFIX}models or {REQUEST_PREFIX}uuids on the pod"
    )


def _users(spec: Json, claim: str, request: str) -> Iterator[str]:
    for container in all_containers(spec):
        uses = (container.get("resources") or {}).get("claims") or ()
        if any(use["name"] == claim and use.get("request", "") in ("", request) for use in uses):
            yield container["name"]


def _container_keys(source: str, requests: Sequence[_Cards]) -> dict[str, str]:
    """Containers may all share the pod's cards, or each have cards of their own."""
    if not all(cards.containers for cards in requests):
        raise InvalidRequest(
            f"{source}: no container uses one of its requests; name it in a container's resources.claims"
        )
    if len({cards.containers for cards in requests}) == 1:
        return {"containers": ",".join(requests[0].containers)}
    if any(len(cards.containers) > 1 for cards in requests):
        raise InvalidRequest(f"{source}: containers share some cards and not others; have them share all, or none")
    counts = Counter[str]()
    for cards in requests:
        counts[cards.containers[0]] += cards.number
    return {"containers": ",".join(counts), "split": ",".join(f"{name}={count}" for name, count in counts.items())}
