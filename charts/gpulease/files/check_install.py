"""`helm test`: follow one pod through the webhook, the scheduler and the operator. It never gets a GPU."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable

from gpulease.kube.api import LEASES, PODS, Api
from gpulease.kube.client import connect
from gpulease.kube.errors import ApiError
from gpulease.model.names import MANAGED_LABEL, POD_LABEL, Json

NAMESPACE = os.environ["NAMESPACE"]
PATIENCE_SECONDS = 90


def pod_for_no_card(own_pod: Json) -> Json:
    request = {"gpulease.io/memory": "1Gi", "gpulease.io/uuids": "GPU-00000000-0000-0000-0000-000000000000"}
    container = {key: own_pod["spec"]["containers"][0][key] for key in ("name", "image", "securityContext")}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": "gpulease-test-", "namespace": NAMESPACE, "annotations": request},
        "spec": {"containers": [container], "securityContext": own_pod["spec"]["securityContext"]},
    }


async def expect(part: str, deed: str, has_happened: Callable[[], Awaitable[bool]]) -> None:
    for _ in range(PATIENCE_SECONDS):
        if await has_happened():
            print(f"ok: the {part} has {deed}")
            return
        await asyncio.sleep(1)
    sys.exit(f"the {part} has not {deed}; see kubectl -n {NAMESPACE} logs deploy/gpulease-{part}")


async def follow(api: Api, name: str) -> None:
    async def admitted() -> bool:
        return MANAGED_LABEL in (await api.get(PODS, name, NAMESPACE))["metadata"].get("labels", {})

    async def judged() -> bool:
        conditions = (await api.get(PODS, name, NAMESPACE))["status"].get("conditions", [])
        return any(each.get("reason") == "Unschedulable" for each in conditions)

    async def recorded() -> bool:
        leases = await api.list(LEASES, NAMESPACE, labels=f"{POD_LABEL}={name}")
        return any(each.get("status", {}).get("phase") == "Pending" for each in leases.items)

    await expect("webhook", "admitted the test pod", admitted)
    await expect("scheduler", "refused it a card that does not exist", judged)
    await expect("operator", "recorded its lease", recorded)


async def main() -> None:
    async with connect(None) as api:
        pod = await api.create(PODS, pod_for_no_card(await api.get(PODS, "gpulease-test", NAMESPACE)))
        try:
            await follow(api, pod["metadata"]["name"])
        finally:
            await api.delete(PODS, pod["metadata"]["name"], NAMESPACE)


try:
    asyncio.run(main())
except ApiError as error:
    sys.exit(f"the API server refused the test: {error}")
