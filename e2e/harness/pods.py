"""Pods that report what they were given, and the namespace that a test runs them in."""

from e2e.harness.cluster import eventually

REPORT = 'echo "$NVIDIA_VISIBLE_DEVICES|$GPULEASE_DEVICES|$GPULEASE_MEMORY_MIB|$GPULEASE_MEMORY_FRACTION"'
# The first process of a container ignores every signal for which it sets no handler.
UNTIL_TOLD = "trap 'exit 0' TERM; sleep 99999 & wait"
DEAF = "trap '' TERM; sleep 99999 & wait"


class Team:
    """One namespace."""

    def __init__(self, cluster, name, image):
        self.name = name
        self._cluster = cluster
        self._image = image

    def container(self, name="main", then=UNTIL_TOLD, **fields):
        return {"name": name, "image": self._image, "command": ["sh", "-c", f"{REPORT}; {then}"], **fields}

    def pod(self, name, spec=None, **request):
        annotations = {f"gpulease.io/{key}": value for key, value in request.items()}
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "annotations": annotations},
            "spec": {"containers": [self.container()], "automountServiceAccountToken": False} | (spec or {}),
        }

    def kubectl(self, *arguments):
        return self._cluster.kubectl(f"--namespace={self.name}", *arguments)

    def get(self, *arguments):
        return self._cluster.get(f"--namespace={self.name}", *arguments)

    def create(self, *objects):
        self._cluster.send("create", *objects, options=[f"--namespace={self.name}"])

    def run(self, *pods):
        self.create(*pods)
        return self.await_running(*(pod["metadata"]["name"] for pod in pods))

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.get("pods")["items"]}

    def await_running(self, *names):
        def running():
            pods = self.pods()
            phases = {name: pods[name]["status"]["phase"] for name in names}
            assert set(phases.values()) == {"Running"}, phases
            return {name: pods[name] for name in names}

        return eventually(running)

    def await_refusal(self, name):
        def refused():
            conditions = self.get("pod", name)["status"].get("conditions", [])
            return any(each.get("reason") == "Unschedulable" for each in conditions)

        eventually(refused)

    def report_of(self, pod, container="main"):
        return eventually(lambda: self.kubectl("logs", pod, f"--container={container}")).strip().split("|")

    def warnings(self, name):
        events = self.get("events", f"--field-selector=involvedObject.name={name},type=Warning")["items"]
        return "\n".join(event["message"] for event in events)


def reservation(name, memory):
    return {
        "apiVersion": "gpulease.io/v1alpha1",
        "kind": "GPULease",
        "metadata": {"name": name},
        "spec": {"memory": memory},
    }


def quota(memory):
    return {
        "apiVersion": "gpulease.io/v1alpha1",
        "kind": "GPUQuota",
        "metadata": {"name": "team"},
        "spec": {"memory": memory},
    }


def grant_of(pod):
    """{uuid: MiB}, as the pod's annotations have it."""
    annotations = pod["metadata"]["annotations"]
    sizes = map(int, annotations["grant.gpulease.io/memory-mib"].split(","))
    return dict(zip(annotations["grant.gpulease.io/devices"].split(","), sizes, strict=True))


def has_started(pod):
    statuses = pod["status"].get("containerStatuses", [])
    return any(each.get("containerID") for each in statuses)


def container_ids(*pods):
    return {
        (pod["metadata"]["name"], status["name"]): (status["containerID"], status["restartCount"])
        for pod in pods
        for status in pod["status"].get("initContainerStatuses", []) + pod["status"]["containerStatuses"]
    }
