import re
import signal

import pytest
import yaml

from tests.support.waiting import eventually, eventually_equal


@pytest.fixture
def busy(scene):
    """16Gi: a pod of 8Gi that uses 4Gi, and another team's pod of 4Gi. 8Gi: a reservation of 6Gi with a pod in it."""
    node = scene.node("16Gi", "8Gi")
    scene.quota("40Gi", name="team")
    pods = [
        scene.running_pod("8Gi", name="chat", uses="4Gi", uuids=node.uuid(0)),
        scene.running_pod("4Gi", name="theirs", uuids=node.uuid(0), namespace=scene.new_namespace()),
    ]
    scene.reservation("6Gi", name="desk", ttl="2h").wait_active()
    pods.append(scene.running_pod("2Gi", name="notebook", lease="desk"))
    for pod in pods:
        eventually(lambda pod=pod: pod.lease.status.get("usedMiB"))
    scene.pod("12Gi", name="first").wait_pending("WaitingForMemory")
    scene.pod("32Gi", name="urgent", priority=5).wait_pending("NeverFits")
    eventually_equal(lambda: [card.get("usedMiB") for card in node.cards], [8192, 2048])
    return node


def rows(text):
    return [" ".join(row.split()) for row in text.splitlines()]


def names(card):
    return [holder["name"] for holder in card["holders"]]


def test_it_shows_cards_holders_quotas_and_the_queue(scene, gpulease, busy):
    text = gpulease("top")
    ageless = [re.sub(r" \d+[ms](\d+s)?( |$)", r"\2", row) for row in rows(text)]
    ours, theirs = scene.namespace, f"{scene.id}-2"
    assert ageless[:4] == [
        "2 GPUs on 1 node, 18Gi of 24Gi booked, 10Gi used, 2 waiting",
        "",
        "GPU / HOLDER BOOKED USED FREE AGE",
        f"{busy.name} A100",
    ]
    assert ageless[4:8] == [
        f"0 {'█' * 16}{'▒' * 8}{'·' * 8} 12Gi/16Gi 8Gi 4Gi",
        f"{ours}/chat 8Gi 4Gi",
        f"{theirs}/theirs 4Gi 4Gi",
        f"1 {'█' * 8}{'▒' * 16}{'·' * 8} 6Gi/8Gi 2Gi 2Gi",
    ]
    assert ageless[8].startswith(f"{ours}/desk 6Gi 2Gi reservation, expires in ")
    assert ageless[9] == f"{ours}/notebook 2Gi 2Gi"
    assert f"{ours}/team {'▒' * 6}{'·' * 10} 14Gi/40Gi 2" in ageless
    assert ageless[-2:] == [f"{ours}/urgent 32Gi 5 NeverFits", f"{ours}/first 12Gi 0 WaitingForMemory"]

    data = gpulease.data("top", "-A")
    assert yaml.safe_load(gpulease("top", "-o", "yaml")) == data
    assert [(card["bookedMiB"], card["freeMiB"]) for card in data["nodes"][0]["gpus"]] == [(12288, 4096), (6144, 2048)]

    narrow = gpulease.data("-n", theirs, "top")
    assert [(card["bookedMiB"], names(card)) for card in narrow["nodes"][0]["gpus"]] == [
        (12288, ["theirs"]),
        (6144, []),
    ]
    assert narrow["queue"] == narrow["quotas"] == []


def test_a_member_of_one_namespace_sees_their_own_part(member, busy):
    data = member.data("top")
    cards = {card["uuid"]: (card["bookedMiB"], names(card)) for card in data["nodes"][0]["gpus"]}
    assert cards == {busy.uuid(0): (8192, ["chat"]), busy.uuid(1): (6144, ["desk", "notebook"])}
    assert [waiter["name"] for waiter in data["queue"]] == ["urgent", "first"]
    assert "14Gi/40Gi" in member("top") and "theirs" not in member("top")
    assert "forbidden" in member.error("top", "-A")


def test_trouble_is_named_and_leaves_no_free_memory(scene, gpulease):
    node = scene.node("8Gi", "8Gi", "8Gi", host_uses="2=2Gi")
    node.cordon(0)
    node.play(failed_cards=[1])
    eventually(lambda: node.cards[1]["health"] == "Failed" and node.cards[2]["unaccountedMiB"])
    cordoned, failed, shared = rows(gpulease("top", node.name))[4:7]
    assert cordoned.endswith(" 0 cordoned") and " 0 failed: " in failed
    assert shared == f"2 {'▓' * 8}{'·' * 24} 0/8Gi 2Gi 6Gi 2Gi used without a grant"
    assert f"did you mean {node.name}?" in gpulease.error("top", node.name + "x")


def test_markup_and_control_characters_stay_text(scene, gpulease):
    scene.node(("[bold red]A[/x] :smile: \x1b]0;title\x07\u202e\n", "8Gi"))
    with gpulease.started("top", terminal=True) as top:
        assert top.wait() == 0
    assert r"[bold red]A[/x] :smile: \x1b]0;title\x07\u202e\n" in top.output
    assert "\x1b[" in top.output and "\x1b]" not in top.output
    for flags in ([], ["-ojson"], ["-oyaml"]):
        assert all(row.isprintable() for row in gpulease("top", *flags).split("\n"))


def test_a_pipe_gets_no_colour_and_an_ascii_locale_gets_ascii(scene, gpulease):
    scene.node(("Modèle", "8Gi"))
    result = gpulease.shell("gpulease", "top", PYTHONIOENCODING="ascii")
    assert "." * 32 in result.stdout and "\x1b" not in result.stdout and result.stdout.isascii()


@pytest.mark.parametrize("terminal", [True, False])
def test_watch_follows_changes_until_interrupted(scene, member, terminal):
    scene.node("8Gi")
    with member.started("top", "--watch", terminal=terminal) as top:
        top.expect("It holds no GPU memory")
        scene.pod("6Gi", name="newcomer")
        top.expect("6Gi booked")
        top.process.send_signal(signal.SIGINT)
        assert top.wait() == 130
    assert "Traceback" not in top.output
    assert ("\x1b[?1049l" in top.output) == terminal, "only a terminal is taken over, and it is given back"


def test_watch_says_when_it_is_out_of_date(scene, gpulease):
    node = scene.node("8Gi")
    with gpulease.started("top", "-w", terminal=True) as top:
        top.expect(node.name)
        scene.cluster.stop("apiserver")
        top.expect("Out of date: no answer from")
        scene.cluster.start("apiserver")
        node.cordon()
        top.expect("cordoned")
