"""Pods whose containers each run one of the cap's test programs on the fake driver, and talking to those."""

import ast
import shlex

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
    'tail -f commands | env -i FAKE_CARDS="$GPULEASE_DEVICES" {} > answers & wait'
)
RAW_PROGRAM = f"{images.STAND_INS}/program"
CUDA_PROGRAM = f"{images.STAND_INS}/python -I -S {images.STAND_INS}/tenant.py"


def capped_pod(team, name, memory, containers, resources=None, program=RAW_PROGRAM, **request):
    def container(name):
        mounts = [{"name": name, "mountPath": "/work"}]
        return {
            "name": name,
            "image": images.GPU_WORKLOAD,
            "command": ["sh", "-c", SERVE.format(program)],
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
    """Returns the numbers of the raw program's answer."""
    return list(map(int, _answer(team, pod, container, command)))


def evaluate(team, pod, container, expression):
    """Returns its value in the CUDA program."""
    return ast.literal_eval(" ".join(_answer(team, pod, container, expression)))


def _answer(team, pod, container, command):
    """However long it takes."""
    wait = 'until [ "$(wc -l < answers)" = "$(wc -l < commands)" ]; do sleep 0.05; done'
    started = "until [ -e answers ]; do sleep 0.05; done"
    script = f"cd /work; {started}; echo {shlex.quote(command)} >> commands; {wait}; tail -1 answers"
    return shell(team, pod, container, script)
