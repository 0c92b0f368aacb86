"""Somebody else's mutating webhook, sorted before ours, which puts a container first in a namespace's pods."""

import base64
import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gpulease.kube.api import PODS, Resource
from tests.support.waiting import eventually

CONFIGURATIONS = Resource("admissionregistration.k8s.io", "v1", "mutatingwebhookconfigurations", False)


@contextlib.contextmanager
def injecting(scene, container):
    patch = json.dumps([{"op": "add", "path": "/spec/containers/0", "value": container}])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            verdict = {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch.encode()).decode()}
            review["response"] = {"uid": review.pop("request")["uid"], **verdict}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review).encode())

        def log_message(self, *_):
            pass

    # The sandbox's own certificate is for loopback.
    certificate, key = (scene.cluster.sandbox.folder.private / f"serving.{each}" for each in ("crt", "key"))
    server, tls = ThreadingHTTPServer(("127.0.0.1", 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    client = {
        "url": f"https://127.0.0.1:{server.server_port}/",
        "caBundle": base64.b64encode(certificate.read_bytes()).decode(),
    }
    hook = {
        "name": "inject.example.com",
        "clientConfig": client,
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    hook["rules"] = [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}]
    hook["namespaceSelector"] = {"matchLabels": {"kubernetes.io/metadata.name": scene.namespace}}
    made = scene.create(CONFIGURATIONS, {"metadata": {"name": f"a-{scene.id}"}, "webhooks": [hook]})
    try:
        eventually(lambda: len(scene.api.create(PODS, scene.pod_body(), dry_run=True)["spec"]["containers"]) == 2)
        yield
    finally:
        made.delete()
        server.shutdown()
        server.server_close()
