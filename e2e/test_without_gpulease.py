"""A broken or removed gpulease does not get in the cluster's way."""

import pytest

from e2e.harness.cluster import eventually
from e2e.harness.pods import Team, container_ids, grant_of, reservation


def test_with_the_webhook_down_ordinary_pods_start_and_gpu_pods_are_refused(cluster, team):
    with cluster.without("webhook"):
        team.run(team.pod("ordinary"))
        with pytest.raises(RuntimeError, match="failed calling webhook"):
            team.create(team.pod("gpu", memory="1Gi"))
        diagnosis = cluster.doctor()
        assert diagnosis.returncode == 1
        assert "failed calling webhook" in diagnosis.stdout
    team.run(team.pod("gpu", memory="1Gi"))


def test_an_uninstall_kills_nothing_and_blocks_nothing(cluster, node, team):
    survivor = team.run(team.pod("survivor", memory="2Gi"))["survivor"]
    cluster.kubectl("create", "namespace", "leaving")
    leaving = Team(cluster, "leaving", node.workload_image)
    eventually(lambda: leaving.get("serviceaccount", "default"))
    leaving.create(reservation("reserved", "4Gi"))
    leaving.run(leaving.pod("holder", memory="1Gi"))
    eventually(
        lambda: [lease.get("status", {}).get("phase") for lease in leaving.get("gpuleases")["items"]] == ["Active"] * 2
    )

    cluster.helm("uninstall", "gpulease")
    try:
        eventually(lambda: not any(map(cluster.components, ("scheduler", "webhook", "operator", "device-plugin"))))
        admission = "mutatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings"
        assert "gpulease" not in cluster.kubectl("get", admission, "--output=name")
        team.run(team.pod("ordinary"))
        cluster.kubectl("delete", "namespace", "leaving", "--timeout=180s")
        assert container_ids(team.pods()["survivor"]) == container_ids(survivor)
    finally:
        cluster.install()

    eventually(lambda: cluster.books() == {"survivor": grant_of(survivor)})
