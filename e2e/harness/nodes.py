"""What the tests do to the node itself. This is all that differs between kind and the local node."""

import contextlib
import json
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

from e2e.harness import images


class Node(ABC):
    workload_image: str
    chart_values: dict
    _enter: list[str]

    def run(self, script):
        return subprocess.check_output([*self._enter, "sh", "-c", script], text=True)

    def processes_of(self, pod):
        """The ids, as the node sees them, of the pod's processes and its sandbox's. systemd writes - as _."""
        pattern = pod["metadata"]["uid"].replace("-", "[-_]")
        found = self.run(f"grep -ls 'pod{pattern}' /proc/[0-9]*/cgroup || true")
        return {int(path.split("/")[2]) for path in found.split()}

    def kill_processes_of(self, pod):
        """Some may be gone by their turn, taken along by their container's first process."""
        self.run(f"kill -KILL {' '.join(map(str, self.processes_of(pod)))} 2>/dev/null || true")

    def restart(self, server):
        """The kubelet and kube-apiserver both come back by themselves."""
        self.run(f"kill -KILL {self._pid_of(server)}")

    @contextlib.contextmanager
    def frozen(self, server):
        pid = self._pid_of(server)
        self.run(f"kill -STOP {pid}")
        try:
            yield
        finally:
            self.run(f"kill -CONT {pid}")

    @abstractmethod
    def _pid_of(self, server) -> int: ...


class LocalNode(Node):
    workload_image = images.BUSYBOX

    def __init__(self, first_process: int, folder: Path):
        self.chart_values = {"scheduler": {"image": {"repository": images.SCHEDULER}}}
        self._enter = ["nsenter", f"--target={first_process}", "--mount", "--pid", "--net"]
        self._folder = folder

    def _pid_of(self, server):
        return int((self._folder / f"{server}.pid").read_text())


class KindNode(Node):
    workload_image = "busybox:1.37"

    def __init__(self, cluster_name: str):
        self.chart_values = {}
        self._enter = ["docker", "exec", f"{cluster_name}-control-plane"]

    def _pid_of(self, server):
        if server == "kubelet":
            return int(self.run("systemctl show --property=MainPID --value kubelet"))
        container = self.run(f"crictl ps --quiet --name={server}").strip()
        return json.loads(self.run(f"crictl inspect {container}"))["info"]["pid"]
