"""What kubectl users take for granted: contexts, the plugin's name, and completion."""

import json
import os

import pytest

from gpulease.kube.api import Resource
from gpulease.kube.errors import NotFound
from gpulease_cli.session import explained


def test_it_is_a_kubectl_plugin_whose_hints_can_be_pasted(scene, gpulease):
    scene.node("8Gi")
    scene.reservation("1Gi", name="desk", ttl="1h").wait_active()
    assert "Usage: kubectl gpulease " in gpulease.shell("kubectl", "gpulease", "--help").stdout
    said = gpulease.shell("kubectl", "gpulease", "why", "desk", "--context", "gpulease-sandbox").stdout
    hint = said.partition("To keep it: ")[2].split()
    assert hint == ["kubectl", "gpulease", "renew", "desk", "-n", scene.namespace, "--context", "gpulease-sandbox"]
    assert gpulease.shell(*hint).stdout.startswith("Renewed desk")


def test_the_context_is_the_one_that_kubectl_takes_from_several_files(scene, gpulease, tmp_path):
    context = {"cluster": "gpulease-sandbox", "user": "gpulease-sandbox", "namespace": "elsewhere"}
    second = tmp_path / "second"
    second.write_text(json.dumps({"current-context": "other", "contexts": [{"name": "other", "context": context}]}))
    gpulease.env["KUBECONFIG"] += f"{os.pathsep}{second}"
    assert gpulease.shell("kubectl", "config", "current-context").stdout == "gpulease-sandbox\n"
    assert f"namespace {scene.namespace}." in gpulease("why")
    assert "namespace elsewhere." in gpulease("--context", "other", "why")
    assert "namespace third." in gpulease("why", "--context=other", "-nthird")
    assert "no context 'othre'; it has gpulease-sandbox and other" in gpulease.error("why", "--context", "othre")


def test_kubectl_completes_commands_options_and_names(scene, gpulease):
    def offers(*words):
        *lines, directive = gpulease.shell("kubectl", "__complete", "gpulease", *words).stdout.splitlines()
        assert directive == ":4"
        return [line.partition("\t")[0] for line in lines]

    node = scene.node("8Gi", "8Gi")
    scene.running_pod("1Gi", name="trainer").lease.wait_active()
    assert offers("re") == ["report", "reserve", "resize", "renew", "release"]
    assert offers("drain", "--d") == ["--deadline", "--dry-run"]
    assert offers("why", "") == ["trainer"]
    assert offers("why", "-n", "kube-system", "") == []
    assert offers("cordon", scene.id) == [node.name]
    assert offers("cordon", node.name, "--gpu", "GPU") == sorted([node.uuid(0), node.uuid(1)])
    assert offers("top", "-n", scene.id) == [scene.namespace]
    assert offers("top", "--context", "") == ["gpulease-sandbox"]


def test_bash_completes_the_plain_command(scene, gpulease):
    node = scene.node("8Gi")
    script = f"""source <(gpulease completion bash); COMP_WORDS=(gpulease drain {scene.id}); COMP_CWORD=2
        _gpulease_completion gpulease; echo ${{COMPREPLY[@]}}"""
    assert gpulease.shell("bash", "-c", script).stdout == f"{node.name}\n"


def test_bad_credentials_give_one_line(gpulease):
    config = json.loads(gpulease.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = "expired"
    gpulease.kubeconfig.write_text(json.dumps(config))
    assert "log in to the cluster again" in gpulease.error("top")


@pytest.mark.parametrize(
    ("resource", "advice"),
    [
        (Resource("absent.gpulease.io", "v1", "things", False), "install the chart"),
        (Resource("gpulease.io", "v1alpha1", "things", False), "install the chart"),
        (Resource("gpulease.io", "v1alpha1", "gpuledgers", False), '"absent" not found'),
    ],
)
def test_a_missing_crd_is_told_from_a_missing_object(cluster, resource, advice):
    with pytest.raises(NotFound) as missing:
        cluster.api.get(resource, "absent")
    assert advice in explained(missing.value)
