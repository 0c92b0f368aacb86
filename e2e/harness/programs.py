"""Pods whose containers each run the cap's test program on the stand-in driver, and talking to those."""

from e2e.harness import images
from e2e.harness.cards import UUIDS

CARD = 2
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
# One program for the container's life. It obeys the lines that are added to /work/commands, under an empty environment.
SERVE = (
    'cd /work && : > commands && trap "exit 0" TERM; '
    f'tail -f commands | env -i STAND_IN_CARDS="$GPULEASE_DEVICES" {images.STAND_INS}/program > answers & wait'
)


def capped_pod(team, name, memory, containers, resources=None, **request):
    def container(name):
        mounts = [{"name": name, "mountPath": "/work"}]
        return {
            "name": name,
            "image": images.GPU_WORKLOAD,
            "command": ["sh", "-c", SERVE],
            "volumeMounts": mounts,
            "securityContext": RESTRICTED,
            "resources": resources or {},
        }

    spec = {
        "containers": list(map(container, containers)),
        "volumes": [{"name": each, "emptyDir": {}} for each in containers],
    }
    request |= {"memory": memory, "cap": "true", "uuids": UUIDS[CARD], "containers": ",".join(containers)}
    return team.pod(name, spec, **request)


def shell(team, pod, container, script):
    return team.kubectl("exec", pod, f"--container={container}", "--", "sh", "-c", script).split()


def ask(team, pod, container, command):
    """Returns the numbers of its answer, however long that takes."""
    wait = 'until [ "$(wc -l < answers)" = "$(wc -l < commands)" ]; do sleep 0.05; done'
    started = "until [ -e answers ]; do sleep 0.05; done"
    script = f"cd /work; {started}; echo {command} >> commands; {wait}; tail -1 answers"
    return list(map(int, shell(team, pod, container, script)))
