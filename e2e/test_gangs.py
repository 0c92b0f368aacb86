"""A Job's pods start together on a real kubelet, or not at all."""

from e2e.harness.cluster import eventually
from e2e.harness.pods import grant_of, has_started


def test_a_job_waits_whole_starts_whole_and_keeps_a_place_for_a_replacement(cluster, team):
    cards = len(cluster.cards())
    team.run(team.pod("holder", memory="1Gi"))
    # A worker that exits with 0 when it is deleted would count as done, and get no replacement.
    main = team.container(then="trap 'exit 1' TERM; sleep 99999 & wait")
    worker = team.pod("worker", {"restartPolicy": "Never", "containers": [main]}, gpus="1", **{"gang-size": str(cards)})
    template = {"metadata": {"annotations": worker["metadata"]["annotations"]}, "spec": worker["spec"]}
    spec = {"completions": cards, "parallelism": cards, "completionMode": "Indexed", "template": template}
    team.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": spec})

    def gang():
        return next((each.get("status", {}) for each in team.get("gpuleases")["items"] if "gang" in each["spec"]), {})

    def workers():
        return {name: pod for name, pod in team.pods().items() if name != "holder"}

    eventually(lambda: gang().get("reason") == "WaitingForMemory")
    assert [has_started(pod) for pod in workers().values()] == [False] * cards

    team.kubectl("delete", "pod", "holder")
    running = team.await_running(*workers())
    assert sorted(team.report_of(name)[1] for name in running) == sorted(cluster.cards())

    lost = min(running)
    team.kubectl("delete", "pod", lost)
    (heir,) = eventually(lambda: workers().keys() - running.keys())
    assert grant_of(team.await_running(heir)[heir]) == grant_of(running[lost])
    team.kubectl("delete", "job", "train")
