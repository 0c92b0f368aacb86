"""An existing kube-scheduler, attached as docs/install.md says: its certificates, the chart's flags and config."""

import json
import re
import shutil
import socket
import ssl
import subprocess
import sys
from http.client import HTTPConnection

import httpx
import pytest

from gpulease_sandbox.part import LOOPBACK, free_port
from tests.chart.render import CHART, pod_of, render, scheduler_config_of
from tests.support.cluster import EXTENDERS
from tests.support.waiting import eventually

ATTACH = "scheduler.attach.enabled=true"
pytestmark = pytest.mark.chart_values(ATTACH, of="webhook")


def make_certificates(folder):
    (commands,) = re.findall(r'```sh\n(new="openssl.*?)```', (CHART.parents[1] / "docs/install.md").read_text(), re.S)
    folder.mkdir(exist_ok=True)
    subprocess.run(["sh", "-ec", commands], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def start():
    processes = []
    yield lambda *command: processes.append(subprocess.Popen(command))
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def port(cluster, start, tmp_path):
    """That of the only extender that runs."""
    cluster.stop("scheduler", "default-scheduler", *EXTENDERS)
    make_certificates(tmp_path)
    port, health_port = free_port(), free_port()
    local = {
        "/etc/gpulease-tls": tmp_path,
        "/etc/gpulease": cluster.sandbox.folder.private,
        "0.0.0.0": LOOPBACK,
        "8888": port,
        "9401": health_port,
    }
    (container,) = pod_of(render(f"--set={ATTACH}"), "scheduler")["spec"]["containers"]
    arguments = [re.sub("|".join(local), lambda match: str(local[match[0]]), each) for each in container["args"]]
    start(
        sys.executable, "-m", "gpulease_cli", *arguments, f"--kubeconfig={cluster.sandbox.kubeconfig_of(EXTENDERS[0])}"
    )

    def ready():
        try:
            return httpx.get(f"http://{LOOPBACK}:{health_port}/readyz", trust_env=False).is_success
        except httpx.TransportError:
            return False

    eventually(ready)
    return port


def test_a_scheduler_binds_through_the_extender_over_mutual_tls(cluster, scene, start, port, tmp_path):
    config = scheduler_config_of(render(f"--set={ATTACH}", f"--set=scheduler.attach.clusterIP={LOOPBACK}"))
    config["clientConnection"]["kubeconfig"] = str(cluster.sandbox.kubeconfig_of("default-scheduler"))
    config["leaderElection"] = {"leaderElect": False}
    text = json.dumps(config).replace(":443", f":{port}").replace("/etc/kubernetes/gpulease", str(tmp_path))
    (tmp_path / "scheduler.json").write_text(text)
    start(cluster.sandbox.folder.bin / "kube-scheduler", f"--config={tmp_path / 'scheduler.json'}", "--secure-port=0")
    node = scene.node("8Gi")

    holder, ordinary = scene.running_pod("6Gi"), scene.running_pod()
    waiter = scene.pod("6Gi").wait_unschedulable("waiting for free GPU memory")

    assert holder.get()["spec"]["schedulerName"] == ordinary.get()["spec"]["schedulerName"] == "default-scheduler"
    assert node.holders == [holder.name]
    holder.delete()
    assert waiter.wait_running().devices == {node.uuid(): 6144}


def bind(port, pod, node, *, trusting, identity):
    """Both are folders of certificates. Returns the extender's error text."""
    tls = ssl.create_default_context(cafile=trusting / "ca.crt")
    if identity:
        tls.load_cert_chain(identity / "client.crt", identity / "client.key")
    arguments = {"PodName": pod.name, "PodNamespace": pod.namespace, "PodUID": pod.uid, "Node": node.name}
    plain = socket.create_connection((LOOPBACK, port), timeout=60)
    with tls.wrap_socket(plain, server_hostname="gpulease-extender.gpulease-system.svc") as secured:
        connection = HTTPConnection(LOOPBACK, port)
        connection.sock = secured
        connection.request("POST", "/bind", json.dumps(arguments))
        return json.load(connection.getresponse()).get("Error")


def test_only_a_certificate_of_its_authority_may_bind(scene, port, tmp_path):
    node, pod = scene.node("8Gi"), scene.pod("1Gi")

    for stranger in (None, make_certificates(tmp_path / "another-authority")):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            bind(port, pod, node, trusting=tmp_path, identity=stranger)
    assert (pod.node, node.holders) == (None, [])

    eventually(lambda: not bind(port, pod, node, trusting=tmp_path, identity=tmp_path))
    assert (pod.node, node.holders) == (node.name, [pod.name])


def test_renewed_certificates_replace_the_old_without_a_restart(scene, port, tmp_path, tmp_path_factory):
    node, pod = scene.node("8Gi"), scene.pod("1Gi")
    old = shutil.copytree(tmp_path, tmp_path_factory.mktemp("old"), dirs_exist_ok=True)

    make_certificates(tmp_path)

    with pytest.raises((ssl.SSLError, ConnectionError)):
        bind(port, pod, node, trusting=tmp_path, identity=old)
    eventually(lambda: not bind(port, pod, node, trusting=tmp_path, identity=tmp_path))
    assert pod.node == node.name
