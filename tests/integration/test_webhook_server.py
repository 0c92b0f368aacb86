"""The running webhook: its certificates, and bodies that the API server would never send."""

import base64
import http.client
import ssl
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest

from gpulease.kube.api import PODS, SECRETS
from gpulease.kube.client import connect
from gpulease.kube.errors import ApiError
from gpulease.model.names import MANAGED_LABEL
from gpulease_sandbox.chart import NAMESPACE
from gpulease_webhook.app import MAX_BODY_BYTES
from gpulease_webhook.certificates import LIFETIME, OVERLAP, RENEW_BEFORE, from_secret_data
from gpulease_webhook.trust import CONFIGURATIONS, PROPAGATION, Installation, TrustKeeper
from tests.support.waiting import eventually

SECRET = "gpulease-webhook-tls"


def bundles(api, name="gpulease"):
    webhooks = api.get(CONFIGURATIONS, name)["webhooks"]
    return {base64.b64decode(webhook["clientConfig"].get("caBundle", "")) for webhook in webhooks}


def admits(scene):
    try:
        return MANAGED_LABEL in scene.api.create(PODS, scene.pod_body("1Gi"), dry_run=True)["metadata"]["labels"]
    except ApiError:
        return False


@pytest.fixture
def connection(cluster):
    """It verifies the webhook's certificate against the published bundle, as the API server does."""
    (bundle,) = bundles(cluster.api)
    trust = ssl.create_default_context(cadata=bundle.decode())
    connection = http.client.HTTPSConnection(urlsplit(cluster.sandbox.part("webhook").url).netloc, context=trust)
    yield connection
    connection.close()


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe", b"[]", b'{"request": {"uid": "1", "object": null}}'])
def test_a_malformed_body_is_refused(connection, body):
    connection.request("POST", "/pods", body)
    response = connection.getresponse()
    assert response.status == 400 and b"the body" in response.read()


def test_an_oversized_body_is_refused_before_it_is_sent(scene, connection):
    connection.request("POST", "/pods", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})
    response = connection.getresponse()
    assert response.status == 413 and b"larger than" in response.read()
    assert admits(scene)


def test_a_bundle_that_an_upgrade_wipes_comes_back(scene):
    before = bundles(scene.api)
    wipe = [{"op": "remove", "path": f"/webhooks/{index}/clientConfig/caBundle"} for index in range(3)]
    scene.api.request("PATCH", CONFIGURATIONS.path(name="gpulease"), wipe, "application/json-patch+json")
    eventually(lambda: bundles(scene.api) == before and admits(scene))


def test_a_restart_keeps_the_certificate_and_a_damaged_one_is_replaced(scene):
    before = bundles(scene.api)
    scene.cluster.restart("webhook")
    assert bundles(scene.api) == before
    scene.api.patch(SECRETS, SECRET, NAMESPACE, {"data": {"tls.key": base64.b64encode(b"damaged").decode()}})
    scene.cluster.restart("webhook")
    assert bundles(scene.api) != before
    eventually(lambda: admits(scene))


async def test_two_replicas_rotate_without_ever_serving_an_untrusted_certificate(scene):
    """On a configuration of its own that matches nothing, so that the clock can jump."""
    webhook = scene.api.get(CONFIGURATIONS, "gpulease")["webhooks"][0]
    idle = {key: webhook[key] for key in ("name", "sideEffects", "admissionReviewVersions")}
    idle["clientConfig"] = {"url": webhook["clientConfig"]["url"]}
    configuration = scene.create(CONFIGURATIONS, {"metadata": {"name": scene.id}, "webhooks": [idle]})
    place = Installation(scene.namespace, SECRET, scene.id, frozenset(["127.0.0.1"]))
    now = datetime.now(UTC)

    async def after(pause):
        nonlocal now
        now += pause
        for replica in replicas:
            await replica.reconcile()
            (bundle,) = bundles(scene.api, scene.id)
            assert all(each.trusted and each.serving.certificate in bundle for each in replicas if each.serving)
        stored = from_secret_data(scene.api.get(SECRETS, SECRET, scene.namespace)["data"])
        return {replica.serving for replica in replicas}, stored

    async with connect(scene.cluster.kubeconfig) as api:
        replicas = [TrustKeeper(api, place, lambda: now) for _ in range(2)]
        serving, (first,) = await after(timedelta())
        assert serving == {first}
        assert await after(LIFETIME - RENEW_BEFORE - timedelta(days=1)) == ({first}, [first])
        serving, (second, kept) = await after(timedelta(days=2))
        assert (serving, kept) == ({first}, first)
        assert await after(PROPAGATION) == ({second}, [second, first])
        assert await after(OVERLAP) == ({second}, [second])
        assert bundles(scene.api, scene.id) == {second.certificate}
    configuration.delete()
