"""What users and plugins may write."""

import json

import pytest

from e2e.harness.cluster import SYSTEM, eventually
from e2e.harness.pods import grant_of


@pytest.fixture
def as_user(team):
    team.kubectl("create", "rolebinding", "user", "--clusterrole=admin", "--user=user")
    eventually(lambda: team.kubectl("auth", "can-i", "create", "gpuleases", "--as=user"))
    return lambda *arguments: team.kubectl("--as=user", *arguments)


def test_a_user_cannot_change_a_grant(team, as_user):
    pod = team.run(team.pod("mine", memory="1Gi"))["mine"]

    as_user("annotate", "pod", "mine", "example.com/note=fine")
    for change in ("grant.gpulease.io/memory-mib=16384", "grant.gpulease.io/id-"):
        with pytest.raises(RuntimeError, match="only gpulease writes a pod's grant"):
            as_user("annotate", "--overwrite", "pod", "mine", change)
    with pytest.raises(RuntimeError, match="cannot change"):
        as_user("annotate", "--overwrite", "pod", "mine", "gpulease.io/memory=16Gi")
    assert grant_of(team.get("pod", "mine")) == grant_of(pod)


def test_a_namespace_admin_reads_quotas_but_writes_neither_quotas_nor_ledgers(as_user):
    as_user("get", "gpuquotas,gpuleases")
    for question in (
        "create gpuquotas",
        "delete gpuquotas",
        "patch gpuledgers",
        "update gpuleases --subresource=status",
    ):
        with pytest.raises(RuntimeError):
            as_user("auth", "can-i", *question.split())


def test_a_plugin_writes_only_the_ledger_of_its_node(cluster, tmp_path):
    other = {"apiVersion": "gpulease.io/v1alpha1", "kind": "GPULedger", "metadata": {"name": "another-node"}}
    as_plugin = f"--kubeconfig={plugin_kubeconfig(cluster, tmp_path)}"
    rewrite = [as_plugin, "--subresource=status"]
    refusal = "may write only the ledger of the node"

    eventually(lambda: cluster.send("replace", cluster.ledger(), options=rewrite))
    with pytest.raises(RuntimeError, match=refusal):
        cluster.send("create", other, options=[as_plugin])
    cluster.send("create", other)
    try:
        changed = cluster.get("gpuledger", "another-node") | {"status": {"closed": "by a stranger"}}
        with pytest.raises(RuntimeError, match=refusal):
            cluster.send("replace", changed, options=rewrite)
    finally:
        cluster.kubectl("delete", "gpuledger", "another-node", "--ignore-not-found")


def plugin_kubeconfig(cluster, folder):
    """With a token like the one that the kubelet gives the plugin's pod."""
    (pod,) = cluster.components("device-plugin")
    bound = ["--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"]
    token = cluster.kubectl("create", "token", "gpulease-device-plugin", f"--namespace={SYSTEM}", *bound)
    config = json.loads(cluster.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": token.strip()}
    (folder / "kubeconfig").write_text(json.dumps(config))
    return folder / "kubeconfig"
