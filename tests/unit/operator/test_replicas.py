"""Which of a controller's pods get traffic, which is woken for its busy siblings, and which a scale-down takes."""

import pytest
from msgspec.structs import replace

from gpulease.model.grant import Parking, ParkState
from gpulease_operator.parking.replicas import Outlook, Replica, deletion_cost, reinforcement, should_serve, soonest
from tests.unit.builders import GI, grant, pod

AWAKE, RESTORING, HAS_ROOM, AFTER_OTHERS, UNCERTAIN, HELD, NEVER = Outlook


def replica(name, outlook, *, labelled=True, on=None, workload="Deployment/app", cost=None, **parking):
    is_off_card = HAS_ROOM <= outlook <= HELD
    state = ParkState.PARKED if AWAKE < outlook < NEVER else ParkState.AWAKE
    own = grant(
        name, 0 if is_off_card else 4, on or name, parking=Parking(state, sizes=(4 * GI,), since=1.0, **parking)
    )
    body = pod(name, labels={"gpulease.io/serving": "true"} if labelled else {})
    return Replica(replace(body, workload=workload, deletion_cost=cost), "node", own, outlook)


@pytest.mark.parametrize(
    ("outlooks", "expected"),
    [
        ((AWAKE, AWAKE, HAS_ROOM), "ab"),
        ((AWAKE, RESTORING), "ab"),
        ((UNCERTAIN, HAS_ROOM, AFTER_OTHERS), "b"),
        ((HELD, UNCERTAIN), "b"),
        ((HELD, HELD), "a"),
        ((NEVER, UNCERTAIN), "ab"),
        ((UNCERTAIN,), "a"),
    ],
)
def test_who_has_the_label(outlooks, expected):
    replicas = [replica(name, outlook) for name, outlook in zip("abc", outlooks, strict=False)]
    assert "".join(one.pod.name for one in replicas if should_serve(one, soonest(replicas))) == expected


def test_among_equals_the_label_stays_where_it_is():
    assert soonest([replica("a", HAS_ROOM, labelled=False), replica("b", HAS_ROOM)]).pod.name == "b"


def test_a_scale_down_takes_the_parked_first_and_an_owners_cost_stays():
    asleep, standing_in = (int(deletion_cost(replica("a", HAS_ROOM), serves=serves)) for serves in (False, True))
    assert asleep < standing_in < 0
    assert deletion_cost(replica("a", AWAKE, cost=str(asleep)), serves=True) is None
    assert deletion_cost(replica("a", HAS_ROOM, cost="7"), serves=False) == "7"
    assert deletion_cost(replica("a", HAS_ROOM, workload="StatefulSet/app"), serves=False) is None


BUSY = replica("a", AWAKE, busy_since=100.0)
WOKEN = {
    "all that are awake are busy": ([BUSY, replica("b", UNCERTAIN), replica("c", HAS_ROOM)], "c"),
    "one of them pauses": ([BUSY, replica("b", AWAKE), replica("c", HAS_ROOM)], None),
    "none is awake": ([replica("c", HAS_ROOM)], None),
    "one is on its way": ([BUSY, replica("b", RESTORING, wake_at=1.0), replica("c", HAS_ROOM)], None),
    "it is held": ([BUSY, replica("b", HELD, held=True)], None),
    "it could only take its sibling's turn": ([BUSY, replica("b", UNCERTAIN, on="a")], None),
    "it went idle while they were busy": ([BUSY, replica("b", HAS_ROOM, worked_at=150.0)], None),
    "they are a Job's": ([BUSY, replica("b", HAS_ROOM, workload="Job/train")], None),
}


@pytest.mark.parametrize(("replicas", "expected"), WOKEN.values(), ids=WOKEN)
def test_who_is_woken_for_busy_siblings(replicas, expected):
    assert ((sleeper := reinforcement(replicas)) and sleeper.pod.name) == expected
