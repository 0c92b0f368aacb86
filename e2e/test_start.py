"""Containers start on their own grant, and never without one."""

import time

import pytest

from e2e.harness.cards import TOTAL_MIB, UUIDS
from e2e.harness.cluster import eventually, throughout
from e2e.harness.pods import grant_of, has_started

CONTEXT_MIB = 768
SLOT = {"limits": {"gpulease.io/slot": 1}}


def thirty_pods(team):
    """Yield each pod with its size in MiB and its GPU containers."""
    shapes = {
        "init": {"initContainers": [team.container("extra", then="true")]},
        "sidecar": {"initContainers": [team.container("extra", restartPolicy="Always")]},
        "pair": {"containers": [team.container(), team.container("extra")]},
    }
    for index in range(12):
        yield team.pod(f"equal-{index}", memory="2Gi"), 2048, ["main"]
    for index in range(10):
        size = 600 + 211 * index
        yield team.pod(f"unequal-{index}", memory=f"{size}Mi"), size, ["main"]
    for index, (shape, spec) in enumerate([*shapes.items()] * 2):
        size = 1000 + index
        yield team.pod(f"{shape}-{index}", spec, memory=f"{size}Mi", containers="main,extra"), size, ["main", "extra"]
    yield team.pod("two-cards", memory="1Gi", gpus="2"), 1024, ["main"]
    yield team.pod("bystander", shapes["pair"], memory="1Gi"), 1024, ["main"]


def test_thirty_pods_at_once_each_see_their_own_grant(cluster, team, figure):
    planned = {pod["metadata"]["name"]: (pod, size, containers) for pod, size, containers in thirty_pods(team)}
    start = time.monotonic()
    running = team.run(*(pod for pod, _, _ in planned.values()))
    figure(f"{len(running)} pods were all Running {time.monotonic() - start:.0f} s after the first was sent")

    books = cluster.books()
    assert len(books) == 30
    assert len({uuid for grant in books.values() for uuid in grant}) > 2
    assert len(books["two-cards"]) == 2
    for name, (_, size, containers) in planned.items():
        assert books[name] == grant_of(running[name])
        assert set(books[name].values()) == {size}
        for container in containers:
            visible, devices, memory, fraction = team.report_of(name, container)
            assert visible == devices == ",".join(grant_of(running[name]))
            assert set(memory.split(",")) == {str(size)}
            # Under the cap the card seems as large as the grant. An ordinary init container sees the whole card.
            seen_mib = TOTAL_MIB if name.startswith("init") and container == "extra" else size
            usable = (size - min(CONTEXT_MIB, size // 2)) / seen_mib
            assert usable - 0.001 < float(fraction) <= usable
    assert not any(uuid in "".join(team.report_of("bystander", "extra")) for uuid in UUIDS)
    reasons = {event["reason"] for event in team.get("events")["items"]}
    assert "UnexpectedAdmissionError" not in reasons


def assert_gated(team, name, why):
    eventually(lambda: why in team.warnings(name))
    throughout(lambda: not has_started(team.pods()[name]), seconds=3)
    assert not team.get("events", f"--field-selector=involvedObject.name={name},reason=Started")["items"]


def test_a_slot_without_a_request_is_refused(cluster, team):
    spec = {"nodeName": cluster.node()["metadata"]["name"], "containers": [team.container(resources=SLOT)]}

    with pytest.raises(RuntimeError, match=r"gpulease\.io/memory"):
        team.create(team.pod("squatter", spec))


def test_a_pod_cannot_be_created_on_a_node_with_the_grant_of_another(team):
    owner = team.run(team.pod("owner", memory="16Gi"))["owner"]
    copy = team.pod("copy", {"nodeName": owner["spec"]["nodeName"]})
    copy["metadata"]["annotations"] = owner["metadata"]["annotations"]

    with pytest.raises(RuntimeError, match="nodeName"):
        team.create(copy)


def test_the_gate_stops_a_pod_that_names_the_grant_of_another(cluster, team):
    """Admission strips a copied grant, so this one arrives with a Binding, which an admin may create."""
    owner = team.run(team.pod("owner", memory="16Gi"))["owner"]
    team.create(team.pod("copy", memory="16Gi", uuids=next(iter(grant_of(owner)))))
    team.await_refusal("copy")
    grant = {key: value for key, value in owner["metadata"]["annotations"].items() if key.startswith("grant.")}
    metadata = {"name": "copy", "annotations": grant}
    target = {"name": owner["spec"]["nodeName"]}

    with cluster.without("operator"):  # which could evict the pod before it reaches the gate
        team.create({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": target})
        assert_gated(team, "copy", why="belongs to another holder")

    eventually(lambda: "copy" not in team.pods())
    assert cluster.books() == {"owner": grant_of(owner)}


def test_the_kubelet_admits_a_request_that_is_spelt_as_limits(team):
    limits = {"limits": {"gpulease.io/memory": "1Gi", "gpulease.io/gpus": 2}}
    running = team.run(team.pod("by-limits", {"containers": [team.container(resources=limits)]}))
    assert running["by-limits"]["metadata"]["annotations"]["grant.gpulease.io/memory-mib"] == "1024,1024"
