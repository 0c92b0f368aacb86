"""What the driver reports steers where pods go."""

from e2e.harness.cards import GRANTABLE_MIB, UUIDS
from e2e.harness.cluster import eventually
from e2e.harness.pods import container_ids, grant_of
from tests.support.nvml import Process


def test_three_cards_keep_serving_when_the_fourth_is_lost(cluster, driver, team):
    team.run(team.pod("unlucky", memory="1Gi", uuids=UUIDS[0]))
    neighbour = team.run(team.pod("neighbour", memory="1Gi", uuids=UUIDS[1]))["neighbour"]

    with driver.changing():
        driver.cards[0].lost = True
    eventually(lambda: [card["health"] for card in cluster.cards().values()] == ["Failed", *["Healthy"] * 3])

    large = team.run(*(team.pod(f"large-{index}", memory="12Gi") for index in range(3)))
    assert {uuid for pod in large.values() for uuid in grant_of(pod)} == set(UUIDS[1:])
    team.create(team.pod("fourth", memory="12Gi"))
    team.await_refusal("fourth")
    eventually(lambda: "unlucky" not in team.pods())
    assert container_ids(team.pods()["neighbour"]) == container_ids(neighbour)

    with driver.changing():
        driver.cards[0].lost = False
    assert list(grant_of(team.await_running("fourth")["fourth"])) == [UUIDS[0]]


def test_pods_avoid_a_card_that_a_host_process_fills(cluster, driver, team):
    with driver.changing():
        driver.cards[0].processes.append(Process(memory_mib=GRANTABLE_MIB))
    eventually(lambda: cluster.cards()[UUIDS[0]].get("unaccountedMiB", 0) > GRANTABLE_MIB - 1024)

    pods = team.run(*(team.pod(f"pod-{index}", memory="12Gi") for index in range(3)))
    assert {uuid for pod in pods.values() for uuid in grant_of(pod)} == set(UUIDS[1:])
    team.create(team.pod("fourth", memory="12Gi"))
    team.await_refusal("fourth")

    with driver.changing():
        driver.cards[0].processes.clear()
    assert list(grant_of(team.await_running("fourth")["fourth"])) == [UUIDS[0]]


def test_memory_is_attributed_to_the_pod_whose_process_uses_it(cluster, driver, node, team):
    pod = team.run(team.pod("worker", memory="8Gi", uuids=UUIDS[0]))["worker"]

    with driver.changing():
        driver.cards[0].processes.append(Process(pid=max(node.processes_of(pod)), memory_mib=6000))

    eventually(lambda: cluster.ledger()["status"]["grants"][0]["devices"][0].get("usedMiB") == 6000)
    assert cluster.cards()[UUIDS[0]].get("unaccountedMiB", 0) == 0
