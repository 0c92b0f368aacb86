"""Grants that follow their pods' use. In the sandbox, a change of `uses` is an allocation."""

from gpulease.kube.api import PODS
from tests.integration.test_parking import notebook, order
from tests.support.cli import Cli
from tests.support.scene import at_once
from tests.support.waiting import eventually, eventually_equal

GI = 1024


def elastic(scene, memory="2Gi", most="14Gi", **options):
    return scene.running_pod(memory, max_memory=most, uses="1Gi", **options)


def allocate(pod, gib):
    """Returns why that was refused, or nothing once the pod uses it."""
    earlier = pod.lease.wait_active().condition("GrowthRefused")
    pod.play(uses=f"{gib}Gi")

    def refusal():
        found = pod.lease.condition("GrowthRefused")
        return found["message"] if found != earlier and found.get("status") == "True" else ""

    eventually(lambda: pod.lease.status.get("peakMiB", 0) >= gib * GI or refusal())
    return refusal()


def test_a_pod_grows_as_it_allocates_and_everything_shows_it(scene, tmp_path):
    node, quota, gpulease = scene.node("16Gi"), scene.quota("15Gi"), Cli(scene, tmp_path, "edit")
    pod = elastic(scene)
    variables = {variable["name"]: variable.get("value") for variable in pod.get()["spec"]["containers"][0]["env"]}
    assert (variables["XLA_PYTHON_CLIENT_PREALLOCATE"], variables["TF_FORCE_GPU_ALLOW_GROWTH"]) == ("false", "true")
    assert allocate(pod, 9) == ""
    eventually_equal(lambda: (node.booked_mib, quota.used_mib), (12 * GI, 12 * GI))
    assert "elastic from 2Gi to 14Gi" in gpulease("top")
    assert "2Gi is certain, 12Gi is booked, and 14Gi is its maximum" in gpulease("why", pod.name)
    assert "grows up to 16Gi" in gpulease("resize", pod.name, "--max-memory", "16Gi")
    # The end of the resize clears any refusal, so the allocation comes after it.
    eventually_equal(lambda: pod.get()["metadata"]["annotations"]["grant.gpulease.io/max-mib"], "16384")
    eventually(lambda: "amendment" not in node.grants[0])
    assert "GPUQuota has no room" in allocate(pod, 16)

    node.ledger.delete()
    pod.lease.delete()
    eventually(lambda: node.ledger.exists and node.grants and pod.lease.exists)
    assert (node.booked_mib, node.grants[0]["elastic"]["maxMiB"]) == (12 * GI, [16 * GI])
    assert (pod.lease.get()["spec"]["memory"], pod.lease.get()["spec"]["maxMemory"]) == ("2Gi", "16Gi")
    scene.assert_books_right()


def test_of_those_that_grow_together_exactly_as_many_win_as_fit(scene):
    scene.node("16Gi")
    pods = [elastic(scene, most="6Gi") for _ in range(4)]
    refusals = at_once(*(lambda pod=pod: allocate(pod, 6) for pod in pods))
    assert refusals.count("") == 2
    assert all("its card is full: pod-" in refusal for refusal in refusals if refusal)
    scene.assert_books_right()


def test_idle_pods_are_parked_for_a_growth_and_nobody_is_evicted(scene):
    scene.node("16Gi")
    lowly, idler = scene.running_pod("4Gi", priority=-1), notebook(scene, "8Gi")
    eventually(
        lambda: any(
            "idleSince" in grant for ledger in scene.ledger_history[-1:] for grant in ledger["status"]["grants"]
        )
    )
    pod = elastic(scene, park=True)
    assert allocate(pod, 10) == ""
    idler.lease.wait_phase("Parked", "Yielded")
    assert f"{lowly.name} has 4Gi" in allocate(pod, 14) and not lowly.told_to_stop


def test_a_reservation_has_an_idle_pod_parked_and_a_pod_grows_inside_it(scene):
    scene.node("16Gi")
    idler, reservation = notebook(scene, "6Gi"), scene.reservation("4Gi", priority=1).wait_active()
    pod = elastic(scene, lease=reservation.name)
    assert f"its reservation {reservation.name} has no more room" in allocate(pod, 10)
    reservation.patch({"spec": {"memory": "12Gi"}})
    idler.lease.wait_phase("Parked")
    reservation.wait(lambda: reservation.status["memory"] == "12Gi")
    assert allocate(pod, 11) == ""
    scene.assert_books_right()


def test_a_pod_that_gave_back_memory_parks_and_wakes_smaller_and_can_be_resized_meanwhile(scene, tmp_path):
    node, gpulease = scene.node("16Gi"), Cli(scene, tmp_path, "edit")
    pod = elastic(scene, park=True, idle=True)
    assert allocate(pod, 12) == ""
    pod.play(uses="1Gi")
    eventually(lambda: pod.lease.status.get("usedMiB") == GI)
    order(pod, "Park").lease.wait_phase("Parked")
    assert pod.lease.status["memory"] == "2Gi"
    assert "Resized" in gpulease("resize", pod.name, "--memory", "3Gi") and pod.lease.phase == "Parked"
    pod.play(uses="2Gi")
    pod.lease.wait_active()
    assert (node.booked_mib, pod.lease.status["peakMiB"]) == (3 * GI, 12 * GI)


def test_a_growth_never_makes_a_guaranteed_pod_a_borrower(scene):
    scene.node("16Gi")
    team = scene.team({"guaranteed": 0.5})
    pod, mate = elastic(scene, namespace=team.home), scene.running_pod("4Gi", namespace=team.home)
    assert allocate(pod, 4) == "" and "guarantee" in allocate(pod, 5)
    assert not mate.lease.status.get("borrowed")


def test_a_pod_stays_within_what_kueue_has_admitted(scene, tmp_path):
    scene.node("16Gi")
    body = scene.pod_body(max_memory="14Gi", labels={"kueue.x-k8s.io/queue-name": "gpus"})
    body["spec"]["containers"][0]["resources"] = {"limits": {"gpulease.io/memory": "4Gi"}}
    pod = scene.create(PODS, body).wait_running()
    assert pod.lease.wait_active().status["maxMiB"] == 4 * GI
    assert "Kueue has admitted it with 4Gi" in Cli(scene, tmp_path, "edit").error("resize", pod.name, "--memory", "8Gi")
