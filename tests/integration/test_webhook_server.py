"""The running webhook: its certificates, and bodies that the API server would never send."""

import base64
import contextlib
import http.client
import socket
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from gpulease.kube.api import PODS, SECRETS
from gpulease.kube.client import connect
from gpulease.kube.errors import ApiError
from gpulease.model.names import MANAGED_LABEL
from gpulease.web import MAX_VALUES
from gpulease_sandbox.chart import NAMESPACE
from gpulease_webhook.app import MAX_BODY_BYTES
from gpulease_webhook.certificates import LIFETIME, OVERLAP, RENEW_BEFORE, from_secret_data
from gpulease_webhook.server import MAX_CONNECTIONS, MAX_REQUEST_SECONDS
from gpulease_webhook.trust import CONFIGURATIONS, PROPAGATION, Installation, TrustKeeper
from tests.support.waiting import eventually

SECRET = "gpulease-webhook-tls"


MEMORY_LIMIT_MIB = 512  # the chart's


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


def peak_mib(cluster):
    status = Path(f"/proc/{cluster.sandbox.pid('webhook')}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def review_of(pod, uid=b'"1"'):
    return b'{"request":{"uid":' + uid + b',"object":' + pod + b"}}"


def test_no_shape_of_body_takes_the_webhook_past_its_memory_limit(cluster, scene, connection):
    def pod_with(container, count):
        containers = b",".join([container] * count)
        return b'{"metadata":{"annotations":{"gpulease.io/memory":"1Gi"}},"spec":{"containers":[' + containers + b"]}}"

    stale_grant = b",".join(b'"grant.gpulease.io/%x":""' % number for number in range(MAX_VALUES // 2 - 10))
    bodies = [
        (review_of(b"[" + b"[[]]," * 1_400_000 + b"[]]"), 413),
        (review_of(b"[" + b'"",' * 2_000_000 + b"[]]"), 413),
        (review_of(b"{}", uid=b"[" * 300 + b"]" * 300), 400),
        (review_of(pod_with(b'{"name":"a","args":["' + b"{,:" * 1_000_000 + b'"]}', 2)), 200),
        (review_of(pod_with(b'{"name":"a"}', MAX_VALUES // 3 - 10)), 200),
        (review_of(b'{"metadata":{"annotations":{' + stale_grant + b'}},"spec":{}}'), 200),
    ]
    for body, status in bodies:
        connection.request("POST", "/pods", body)
        response = connection.getresponse()
        assert (response.status, bool(response.read())) == (status, True)
    assert peak_mib(cluster) < MEMORY_LIMIT_MIB


def is_cut_off(caller, patience):
    caller.settimeout(patience)
    try:
        while caller.recv(65536):
            pass
    except TimeoutError:
        return False
    except OSError:
        pass
    return True


def test_slow_and_greedy_callers_are_cut_off_and_the_api_server_is_served(cluster, scene, connection):
    def caller(sent):
        """From an address that is not the API server's."""
        plain = socket.create_connection((connection.host, connection.port), source_address=("127.0.0.2", 0))
        secured = stack.enter_context(connection._context.wrap_socket(plain, server_hostname=connection.host))
        with contextlib.suppress(OSError):
            secured.sendall(sent)
        return secured

    head = b"POST /pods HTTP/1.1\r\nHost: x\r\n"
    unfinished = head + b"Content-Length: %d\r\n\r\n" % MAX_BODY_BYTES
    with contextlib.ExitStack() as stack:
        assert is_cut_off(caller(head + b"X-Long: " + b"a" * (1 << 20)), 5)
        idle = [caller(b"") for _ in range(MAX_CONNECTIONS + 1)]
        assert is_cut_off(idle[0], 5) and not is_cut_off(idle[-1], 0.1)
        for each in idle[-400:]:
            with contextlib.suppress(OSError):
                each.sendall(unfinished + b" " * 60_000)
        for _ in range(80):
            caller(unfinished + b" " * (MAX_BODY_BYTES - 1))
        stalled = caller(head), caller(unfinished + b" ")
        assert admits(scene)
        assert all(is_cut_off(each, 2 * MAX_REQUEST_SECONDS) for each in stalled)
    assert peak_mib(cluster) < MEMORY_LIMIT_MIB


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
