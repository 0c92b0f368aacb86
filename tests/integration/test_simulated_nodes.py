"""The stand-in kubelet plays what the annotations say. These pods ask for no GPU, so gpulease has no part in it."""

from tests.support.waiting import consistently, eventually, eventually_equal


def test_a_pod_ends_as_it_is_told_to(scene):
    scene.node("8Gi")
    succeeding, failing = scene.pod(run_for="1s"), scene.pod(run_for="1s", exit_code=3)
    looping = scene.pod(run_for="1s", exit_code=3, spec={"restartPolicy": "Always"})
    succeeding.wait_phase("Succeeded")
    assert failing.wait_phase("Failed").status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 3
    eventually(lambda: looping.wait_running().status["containerStatuses"][0]["restartCount"])


def test_a_pod_starts_and_stops_only_after_its_delays(scene):
    scene.node("8Gi")
    pod = scene.pod(start_delay="1h", stop_delay="1h").wait_bound()
    consistently(lambda: pod.phase == "Pending", 1)
    pod.play(start_delay=None)
    pod.wait_running().delete()
    consistently(lambda: pod.exists, 1)
    pod.play(stop_delay=None)
    pod.wait_gone()


def test_an_offline_node_stops_nothing_until_it_returns(scene):
    node = scene.node("8Gi")
    pod = scene.running_pod()
    node.play(fault="offline")
    eventually_equal(lambda: node.condition("Ready")["status"], "Unknown")
    pod.delete()
    consistently(lambda: pod.exists, 1)
    node.play(fault=None)
    pod.wait_gone()
    eventually(lambda: node.condition("Ready")["status"] == "True" and not node.get()["spec"].get("taints"))


def test_faults_of_the_cards_reach_the_ledger(scene):
    node = scene.node("8Gi", "8Gi")
    node.play(failed_cards=[1], host_uses="0=6Gi")
    eventually_equal(lambda: [card["health"] for card in node.cards], ["Healthy", "Failed"])
    eventually(lambda: node.cards[0]["unaccountedMiB"] >= 6144)
    node.play(fault="probe-failed")
    eventually(lambda: "probe" in node.ledger.status.get("closed", ""))


def test_a_mistyped_annotation_shows_in_the_pods_status(scene):
    scene.node("8Gi")
    pod = scene.pod(run_for="soon")
    (container,) = eventually(lambda: pod.status.get("containerStatuses"))
    assert "sandbox.gpulease.io/run-for" in container["state"]["waiting"]["message"]
