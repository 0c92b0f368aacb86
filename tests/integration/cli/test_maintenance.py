"""`cordon`, `drain` and `uncordon`."""

from tests.support.scene import at_once


def spec_of(node):
    return node.ledger.get().get("spec", {})


def test_a_cordon_stops_new_grants_until_uncordon(scene, gpulease):
    node = scene.node("8Gi", "8Gi")
    staying = scene.running_pod("1Gi", uuids=node.uuid(0))
    assert gpulease("cordon", node.name).startswith(f"Cordoned {node.name}. It keeps its 1 holder")
    assert "cordoned already" in gpulease("cordon", node.name, "--gpu", "0")
    pod = scene.pod("1Gi").wait_pending("GPUsUnavailable")
    assert [card["state"] for card in gpulease.data("uncordon", node.name, "--gpu", "1")["gpus"]] == [
        "cordoned",
        "open",
    ]
    assert pod.wait_running().devices == {node.uuid(1): 1024}
    assert not staying.told_to_stop
    gpulease("uncordon", node.name)
    assert spec_of(node) == {}
    assert "was not cordoned" in gpulease("uncordon", node.name)


def test_admins_who_cordon_different_cards_at_once_all_get_theirs(scene, gpulease):
    node = scene.node("8Gi", "8Gi", "8Gi", "8Gi")
    cards = ["0", "1", node.uuid(2).lower()]
    at_once(*(lambda card=card: gpulease.shell("gpulease", "cordon", node.name, "--gpu", card) for card in cards))
    assert set(spec_of(node)["cordon"]["gpus"]) == {node.uuid(index) for index in range(3)}


def test_a_drain_of_one_card_shows_progress_and_spares_the_other(scene, gpulease):
    node = scene.node("8Gi", "8Gi")
    going, staying = (scene.running_pod("1Gi", uuids=node.uuid(index), stop_delay="1s") for index in range(2))
    assert f"{going.name} (1Gi)" in gpulease("drain", node.name, "--gpu", "0", "--dry-run")
    assert spec_of(node) == {}
    lines = gpulease("drain", node.name, "--gpu", "0", "--force").splitlines()
    assert node.holders == [staying.name] and not staying.told_to_stop
    assert lines[0] == f"Draining GPU 0 of {node.name}, which has 1 holder."
    assert lines[-2] == f"  {scene.namespace}/{going.name}: gone (1 of 1)"
    assert lines[-1] == f"Drained. It stays closed until `gpulease uncordon {node.name} --gpu 0`."


def test_a_blocked_drain_names_the_budget_can_be_cancelled_and_ends_at_its_deadline(scene, gpulease):
    node = scene.node("8Gi")
    pod = scene.running_pod("1Gi", labels={"app": "x"})
    budget = scene.budget({"app": "x"}, protects=1, minAvailable=1)
    with gpulease.started("drain", node.name, "--force") as drain:
        drain.expect(budget.name)
        assert "still waits for" in gpulease.error("drain", node.name, "--timeout", "1s")
        gpulease("uncordon", node.name)
        assert drain.wait() == 1
    assert "cancelled the drain" in drain.output and not pod.told_to_stop
    gpulease("drain", node.name, "--deadline", "1s", "--force")
    assert pod.told_to_stop and node.grants == []


def test_an_old_deadline_does_not_apply_to_a_new_drain(scene, gpulease):
    node = scene.node("8Gi", "8Gi")
    gpulease("drain", node.name, "--gpu", "0", "--deadline", "0")
    gpulease("drain", node.name, "--gpu", "1", "--no-wait")
    assert spec_of(node) == {"drain": {"gpus": [node.uuid(0), node.uuid(1)]}}


def test_mistakes_change_nothing(scene, gpulease, member):
    node = scene.node("8Gi", "8Gi")
    assert "has no GPU '2'; give a UUID or an index (it has 0 and 1)" in gpulease.error("drain", node.name, "--gpu=0,2")
    assert "has no GPU ''" in gpulease.error("drain", node.name, "--gpu", "")
    assert f"did you mean {node.name}?" in gpulease.error("cordon", node.name + "x")
    assert "forbidden" in member.error("cordon", node.name)
    assert spec_of(node) == {}
