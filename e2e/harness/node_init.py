"""The first process of the local node: it sets up the node's namespaces, starts its servers and restarts them.

Arguments: the node's folder, its cgroup and the Kubernetes version. local_node.py starts it under `unshare`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from e2e.harness.cards import UUIDS
from e2e.harness.images import BUSYBOX

NODE_NAME = "node"
ADDRESS = "10.77.0.1"
POD_NETWORK = "10.244.0.0/24"
SERVICE_NETWORK = "10.96.0.0/12"
ADMIN = "super-admin.conf"

# The kubelet sets these, and no namespace covers them.
_HOST_SYSCTLS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
)


def run(*command):
    subprocess.run(command, check=True)


def hide_host():
    """Send every write to a well-known path into the node's folder."""
    run("mount", "--make-rshared", "/")
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    Path("/run/cdi").mkdir()
    add_card_nodes()
    for target in ("/var/lib", "/var/log"):
        private = Path(f"host{target}")
        private.mkdir(parents=True)
        run("mount", "--bind", private, target)
    for name in _HOST_SYSCTLS:
        real, private = Path("/proc/sys", name), Path("host", Path(name).name)
        private.write_text(real.read_text())
        run("mount", "--bind", private, real)


def add_card_nodes():
    """The node gets a /dev of its own. Each card's device is /dev/zero under NVIDIA's name."""
    own = Path("/run/dev")
    own.mkdir()
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", own)
    run("cp", "--archive", "--one-file-system", "/dev/.", own)
    for name in ("pts", "shm"):
        run("mount", "--bind", f"/dev/{name}", own / name)
    for name in ("ctl", "-uvm", *range(len(UUIDS))):
        (own / f"nvidia{name}").unlink(missing_ok=True)
        run("mknod", "--mode=666", own / f"nvidia{name}", "c", "1", "5")
    run("mount", "--rbind", own, "/dev")


def make_network():
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "node0", "up", "type", "bridge")
    run("ip", "address", "add", f"{ADDRESS}/24", "dev", "node0")
    run("ip", "route", "add", "default", "dev", "node0")


def write_credentials(folder, version):
    cluster = [
        f"--cert-dir={folder / 'pki'}",
        f"--apiserver-advertise-address={ADDRESS}",
        f"--kubernetes-version={version}",
    ]
    for name in ("ca", "apiserver", "apiserver-kubelet-client"):
        run("kubeadm", "init", "phase", "certs", name, *(cluster if name == "apiserver" else cluster[::2]))
    run("kubeadm", "init", "phase", "certs", "sa", cluster[0])
    run("kubeadm", "init", "phase", "kubeconfig", "all", *cluster, f"--node-name={NODE_NAME}", "--kubeconfig-dir=.")


def write_configuration(folder, cgroup):
    Path("containerd.toml").write_text(f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{BUSYBOX}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        enable_cdi = true
        cdi_spec_dirs = ["/run/cdi"]
        cni = {{bin_dir = "/usr/lib/cni", conf_dir = "/var/lib/cni/config"}}
    """)
    addresses = {"type": "host-local", "subnet": POD_NETWORK, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    network = Path("/var/lib/cni/config/10-node.conflist")
    network.parent.mkdir(parents=True)
    network.write_text(json.dumps({"cniVersion": "0.4.0", "name": "node", "plugins": [bridge]}))
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": str(folder / "pki/ca.crt")}},
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": f"/{cgroup}",
        "clusterDNS": ["10.96.0.10"],  # nothing answers there, but without one every pod gets a warning
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "evictionHard": {"memory.available": "10Mi"},
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    }
    Path("kubelet.json").write_text(json.dumps(kubelet))


def limit_critical_pods():
    """As on GKE, a namespace needs a ResourceQuota for them."""
    classes = ["system-cluster-critical", "system-node-critical"]
    limited = {"resource": "pods", "matchScopes": [{"scopeName": "PriorityClass", "operator": "In", "values": classes}]}
    version = {"apiVersion": "apiserver.config.k8s.io/v1"}
    quota = version | {"kind": "ResourceQuotaConfiguration", "limitedResources": [limited]}
    plugins = [{"name": "ResourceQuota", "configuration": quota}]
    Path("admission.json").write_text(json.dumps(version | {"kind": "AdmissionConfiguration", "plugins": plugins}))


API_SERVER = f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={ADDRESS}
    --tls-cert-file=pki/apiserver.crt --tls-private-key-file=pki/apiserver.key --client-ca-file=pki/ca.crt
    --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged
    --admission-control-config-file=admission.json
    --service-account-key-file=pki/sa.pub --service-account-signing-key-file=pki/sa.key
    --service-account-issuer=https://kubernetes.default.svc --service-cluster-ip-range={SERVICE_NETWORK}
    --kubelet-client-certificate=pki/apiserver-kubelet-client.crt
    --kubelet-client-key=pki/apiserver-kubelet-client.key --kubelet-preferred-address-types=InternalIP"""

API_CLIENTS = (
    """kube-controller-manager --kubeconfig=controller-manager.conf --leader-elect=false --secure-port=0
    --use-service-account-credentials --service-account-private-key-file=pki/sa.key --root-ca-file=pki/ca.crt
    --flex-volume-plugin-dir=/var/lib/kubelet/volume-plugins --kube-api-qps=200 --kube-api-burst=200""",
    "kube-scheduler --kubeconfig=scheduler.conf --leader-elect=false --secure-port=0",
    f"kubelet --config=kubelet.json --kubeconfig=kubelet.conf --hostname-override={NODE_NAME} --node-ip={ADDRESS}",
    f"""kube-proxy --kubeconfig={ADMIN} --hostname-override={NODE_NAME} --cluster-cidr={POD_NETWORK}
    --conntrack-max-per-core=0""",
)


class Servers:
    def __init__(self):
        self._running = {}

    def start(self, command_line):
        command = command_line.split()
        with Path(f"{command[0]}.log").open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        Path(f"{command[0]}.pid").write_text(str(process.pid))
        self._running[process.pid] = (process, command_line)

    def supervise(self):
        """Also reaps the orphans that every first process inherits."""
        while True:
            pid, _ = os.wait()
            if ended := self._running.pop(pid, None):
                time.sleep(2)
                self.start(ended[1])


def await_success(*command):
    while subprocess.run(command, capture_output=True).returncode:
        time.sleep(0.5)


def main(folder, cgroup, version):
    if os.getpid() != 1:
        sys.exit("this would change the host's mounts and network; run `make e2e` instead")
    os.chdir(folder)
    hide_host()
    make_network()
    write_configuration(folder, cgroup)
    limit_critical_pods()
    servers = Servers()
    servers.start("etcd --data-dir=etcd --unsafe-no-fsync")
    servers.start("containerd --config=containerd.toml")
    write_credentials(folder, version)
    servers.start(API_SERVER)
    await_success("ctr", "version")
    for archive in sorted(Path("images").iterdir()):
        run("ctr", "--namespace=k8s.io", "images", "import", archive)
    await_success("kubectl", f"--kubeconfig={ADMIN}", "get", "--raw=/readyz")
    read_logs = ["--clusterrole=system:kubelet-api-admin", "--user=kube-apiserver-kubelet-client"]
    run("kubectl", f"--kubeconfig={ADMIN}", "create", "clusterrolebinding", "api-server-to-kubelet", *read_logs)
    for command_line in API_CLIENTS:
        servers.start(command_line)
    Path("started").touch()
    servers.supervise()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
