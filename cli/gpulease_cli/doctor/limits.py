"""Finds ResourceQuotas that were meant to bound GPUs. They count a container's limits, and so miss gpulease's pods."""

import json
import math
from collections.abc import AsyncIterator

from kubernetes.utils.quantity import parse_quantity

from gpulease.kube.api import LEDGERS, NAMESPACES, QUOTAS, RESOURCE_QUOTAS
from gpulease.model.ledger import Ledger
from gpulease.model.names import API_VERSION, RIVAL_RESOURCES, TRANSLATE_LABEL, Json
from gpulease.model.quantities import format_mib
from gpulease.model.team import Namespace
from gpulease.rules.teams import claimants
from gpulease_cli.doctor.finding import Finding, Status
from gpulease_cli.reading import load, load_teams
from gpulease_cli.session import Session

_CARDS = ("nvidia.com/gpu", "volcano.sh/vgpu-number", "volcano.sh/gpu-number")
# With each tool's usual unit.
_MIB = {"nvidia.com/gpumem": 1, "volcano.sh/vgpu-memory": 1, "volcano.sh/gpu-memory": 1, "aliyun.com/gpu-mem": 1024}


async def check(session: Session) -> AsyncIterator[Finding]:
    api = session.api
    if not (found := [(quota, hard) for quota in (await api.list(RESOURCE_QUOTAS)).items if (hard := _on_gpus(quota))]):
        return
    bounded = {quota["metadata"]["namespace"] for quota in (await api.list(QUOTAS)).items}
    namespaces, teams = await load(api, NAMESPACES, Namespace.from_json), await load_teams(api)
    ledgers = await load(api, LEDGERS, Ledger.from_json)
    card_mib = max((card.memory_mib for ledger in ledgers.values() for card in ledger.cards), default=80 << 10)
    for quota, hard in found:
        name, namespace = quota["metadata"]["name"], quota["metadata"]["namespace"]
        labels = known.labels if (known := namespaces.get(namespace)) else {}
        owners = claimants(namespace, labels, teams.values() if teams else ())
        if namespace in bounded or (owners and owners[0].has_limit):
            continue
        in_mib = [amount * _MIB[key] for key, amount in hard.items() if key in _MIB]
        mib = min(in_mib or [amount * card_mib for key, amount in hard.items() if key in _CARDS] or [card_mib])
        body = {"apiVersion": API_VERSION, "kind": "GPUQuota", "metadata": {"name": name, "namespace": namespace}}
        manifest = json.dumps(body | {"spec": {"memory": format_mib(mib)}})
        status = Status.FAULT if labels.get(TRANSLATE_LABEL) == "true" else Status.WARNING
        message = f"the ResourceQuota {namespace}/{name} limits {min(hard)}, which does not count gpulease's pods"
        yield Finding("quotas", status, message, f"echo '{manifest}' | kubectl apply -f -")


def _on_gpus(quota: Json) -> dict[str, int]:
    hard = (
        (key.removeprefix("requests.").removeprefix("limits."), text)
        for key, text in quota["spec"].get("hard", {}).items()
    )
    return {key: math.ceil(parse_quantity(text)) for key, text in hard if key.startswith(RIVAL_RESOURCES)}
