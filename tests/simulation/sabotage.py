"""Takes one safeguard out of the real code, to show that the simulation notices."""

from msgspec.structs import replace

from gpulease.kube.errors import Conflict
from gpulease.model.ledger import Ledger
from gpulease.model.quota import Quota
from gpulease.model.team import Team
from gpulease.planner.standings import Standings
from gpulease.planner.victims import Standing
from gpulease.protocol import amend, undo
from gpulease.protocol.holders import PodState, ReservationState
from gpulease.rules.room import room_of
from gpulease_device_plugin.machine import Mode
from gpulease_device_plugin.parking.mover import Mover
from gpulease_device_plugin.selftest import schedule
from gpulease_operator.gangs import decide as gangs_decide
from gpulease_operator.leases.writer import LeaseWriter
from tests.simulation.host import Host


async def _nothing(*_, **__):
    return set()


async def _only_mark_parked(mover, grant, _when_locked):
    mover._checkpointer.set_mode(grant.id, Mode.PARKED)


async def _conflict(*_):
    raise Conflict(409, "the lease has changed")


def _unconditional(dump):
    def without_version(value):
        body = dump(value)
        del body["metadata"]["resourceVersion"]
        return body

    return without_version


SAFEGUARDS = {
    "fence": [(PodState, "fence", _nothing), (ReservationState, "fence", _nothing)],
    "ledger-version": [(Ledger, "to_json", _unconditional(Ledger.to_json))],
    "quota-version": [(Quota, "to_json", _unconditional(Quota.to_json))],
    "team-version": [(Team, "to_json", _unconditional(Team.to_json))],
    "guarantee": [(Standings, "standing", lambda *_: Standing.OWN)],
    "pod-version": [(PodState, "_preconditions", property(lambda state: {"uid": state._pod.uid}))],
    "rollback": [(undo, "roll_back", _nothing)],
    "growth-charge": [(amend, "_charge", _nothing)],
    "parked-check": [(Mover, "_park", _only_mark_parked)],
    "takedown": [(gangs_decide, "causes_against", lambda *_: ())],
    "test-room": [(schedule, "room_of", lambda ledger, _: room_of(replace(ledger, grants=())))],
    "past-owner": [(LeaseWriter, "_write_past_owner", _conflict)],
    "process-check": [(Host, "live_pods", _nothing)],
}


def remove(safeguard):
    for owner, name, replacement in SAFEGUARDS[safeguard]:
        if not hasattr(owner, name):
            raise LookupError(f"{owner.__name__}.{name} has moved; follow it in {__name__}")
        setattr(owner, name, replacement)
