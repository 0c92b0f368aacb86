"""Memory stays booked for as long as any process of its pod lives."""

from e2e.harness.cards import UUIDS
from e2e.harness.cluster import eventually, throughout
from e2e.harness.pods import DEAF

WHOLE_CARD = {"memory": "16Gi", "uuids": UUIDS[0]}


def holder_and_waiter(team):
    spec = {"containers": [team.container(then=DEAF)], "terminationGracePeriodSeconds": 3600}
    holder = team.run(team.pod("holder", spec, **WHOLE_CARD))["holder"]
    team.create(team.pod("waiter", **WHOLE_CARD))
    team.await_refusal("waiter")
    return holder


def test_a_pod_that_ignores_sigterm_keeps_its_memory(cluster, node, team):
    holder = holder_and_waiter(team)

    team.kubectl("delete", "pod", "holder", "--wait=false")
    throughout(lambda: node.processes_of(holder) and list(cluster.books()) == ["holder"], seconds=12)

    node.kill_processes_of(holder)
    team.await_running("waiter")
    assert list(cluster.books()) == ["waiter"]


def test_a_force_deleted_pod_keeps_its_memory_until_its_processes_are_gone(cluster, node, team):
    holder = holder_and_waiter(team)

    # The kubelet would kill the pod within seconds. Pausing it plays a kubelet that is slow to do so.
    with node.frozen("kubelet"):
        team.kubectl("delete", "pod", "holder", "--force", "--grace-period=0")
        assert "holder" not in team.pods()
        throughout(lambda: node.processes_of(holder) and list(cluster.books()) == ["holder"], seconds=12)
        node.kill_processes_of(holder)

    eventually(lambda: "holder" not in cluster.books())
    assert not node.processes_of(holder)
    team.await_running("waiter")
