"""The command lines of etcd and the Kubernetes servers. File names are relative to the private folder."""

from pathlib import Path

from gpulease.settings import Settings
from gpulease_sandbox.credentials import CERTIFICATE, KEY, SIGNING_KEY, TOKENS
from gpulease_sandbox.part import LOOPBACK, Part, free_port
from gpulease_sandbox.plan import Plan

# Sockets in the private folder: etcd has no authentication, and other users can reach loopback ports.
ETCD_SOCKET = "etcd:2379"
_ETCD = f"unix://{ETCD_SOCKET}"
_ETCD_PEER_SOCKET = "etcd:2380"
_ETCD_PEER = f"unix://{_ETCD_PEER_SOCKET}"

# No node-lifecycle controller, so simulated nodes need no heartbeats; the stand-in kubelet marks one that is offline.
_CONTROLLERS = (
    "clusterrole-aggregation-controller",
    "cronjob-controller",
    "daemonset-controller",
    "deployment-controller",
    "disruption-controller",
    "endpointslice-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "ephemeral-volume-controller",
    "persistentvolume-binder-controller",
    "persistentvolume-protection-controller",
    "persistentvolumeclaim-protection-controller",
    "pod-garbage-collector-controller",
    "replicaset-controller",
    "resourceclaim-controller",
    "resourcequota-controller",
    "serviceaccount-controller",
    "statefulset-controller",
    "taint-eviction-controller",
    "validatingadmissionpolicy-status-controller",
)


def etcd(programs: Path) -> Part:
    argv = [
        str(programs / "etcd"),
        "--data-dir=etcd",
        f"--listen-client-urls={_ETCD}",
        f"--advertise-client-urls={_ETCD}",
        f"--listen-peer-urls={_ETCD_PEER}",
        f"--initial-advertise-peer-urls={_ETCD_PEER}",
        f"--initial-cluster=default={_ETCD_PEER}",
        "--unsafe-no-fsync",
        "--logger=zap",
        "--log-level=warn",
    ]
    return Part("etcd", argv, env={"ETCD_UNSUPPORTED_ARCH": "arm64"}, sockets=[ETCD_SOCKET, _ETCD_PEER_SOCKET])


def api_server(programs: Path, plan: Plan) -> Part:
    port = free_port()
    argv = [
        str(programs / "kube-apiserver"),
        *_serving(port, plan),
        f"--etcd-servers={_ETCD}",
        f"--advertise-address={LOOPBACK}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--authorization-mode=RBAC",
        f"--token-auth-file={TOKENS}",
        f"--service-account-key-file={SIGNING_KEY}",
        f"--service-account-signing-key-file={SIGNING_KEY}",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--disable-admission-plugins=TaintNodesByCondition",
        "--allow-privileged",
    ]
    url = f"https://{LOOPBACK}:{port}"
    return Part("apiserver", argv, ready=f"{url}/readyz", url=url)


def controller_manager(programs: Path, plan: Plan, settings: Settings) -> Part:
    port = free_port()
    argv = [
        str(programs / "kube-controller-manager"),
        *_serving(port, plan),
        "--kubeconfig=controller-manager.kubeconfig",
        f"--controllers={','.join(_CONTROLLERS)}",
        "--leader-elect=false",
        f"--kube-api-qps={settings.api_qps}",
        f"--kube-api-burst={settings.api_burst}",
    ]
    return Part("controller-manager", argv, ready=f"https://{LOOPBACK}:{port}/healthz")


def scheduler(programs: Path, plan: Plan, name: str) -> Part:
    port = free_port()
    argv = [
        str(programs / "kube-scheduler"),
        *_serving(port, plan),
        f"--config={name}.json",
        "--authorization-always-allow-paths=/healthz,/readyz,/metrics",
    ]
    check = "healthz" if plan.kubernetes == "1.30" else "readyz"
    return Part(name, argv, ready=f"https://{LOOPBACK}:{port}/{check}")


def _serving(port: int, plan: Plan) -> list[str]:
    return [
        f"--bind-address={LOOPBACK}",
        f"--secure-port={port}",
        f"--tls-cert-file={CERTIFICATE}",
        f"--tls-private-key-file={KEY}",
        *(f"--feature-gates={gate}" for gate in plan.feature_gates),
    ]
