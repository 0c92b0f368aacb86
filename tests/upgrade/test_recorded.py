"""Objects as each release really wrote them open whole in this build, and so do those of a later one."""

import pytest
from msgspec.structs import replace

from gpulease.kube.api import LEASES, LEDGERS, PODS, QUOTAS, TEAMS
from gpulease.model import lease_status
from gpulease.model.card import Card
from gpulease.model.grant import Parking, ParkState
from gpulease.model.grant_annotations import from_annotations, to_annotations
from gpulease.model.lease import Lease
from gpulease.model.lease_fields import Phase
from gpulease.model.ledger import Ledger
from gpulease.model.names import GRANT_MEMORY_FRACTION, GRANT_PREFIX
from gpulease.model.pod import Pod
from gpulease.model.quota import Quota
from gpulease.model.reasons import Reason
from gpulease.model.stored import encode
from gpulease.model.team import Team
from tests.upgrade.record import shape
from tests.upgrade.recordings import recorded, with_unknown_fields

as_stored_or_later = pytest.mark.parametrize(
    "age", [lambda status: status, with_unknown_fields], ids=["as stored", "later"]
)


def with_status(resource, age):
    return [body | {"status": age(body["status"])} for body in recorded(resource) if "status" in body]


def test_the_recordings_have_every_state():
    ledgers, leases, quotas = (shape(recorded(resource)) for resource in (LEDGERS, LEASES, QUOTAS))
    grant_fields = ("reservation", "expiresAt", "idleSince", "overBudgetSince", "stranded", "closing=Expired")
    endings = ("Expired", "Preempted", "Yielded", "Drained", "NodeLost", "GPUFailed", "OverBudget", "GrantLost")
    assert ledgers >= {f".status.grants.{field}" for field in grant_fields}
    assert ledgers >= {".status.nominations.reason=Preemption", ".status.nominations.reason=Starvation"}
    assert ledgers >= {".status.refusals.message", ".status.closed", ".status.gpus.health=Failed"}
    assert ledgers >= {".spec.cordon.gpus", ".spec.drain.deadline"}
    assert leases >= {f".status.phase={phase}" for phase in Phase}
    assert leases >= {f".status.reason={each}" for each in endings}
    assert leases >= {f".status.conditions.type={kind}" for kind in ("Expiring", "OverBudget", "EvictionBlocked")} | {
        ".spec.renewTime"
    }
    assert ledgers >= {
        f".status.grants.{field}" for field in ("parking.wakeAt", "parking.held", "amendment.inUse", "gang")
    }
    assert leases >= {".status.gang.places", ".status.borrowed"}
    assert quotas >= {".status.charges.id", ".status.swept=True"}
    pods = [Pod.from_json(body) for body in recorded(PODS)]
    assert {pod.phase for pod in pods} == {"Pending", "Running", "Succeeded", "Failed"}
    assert any(pod.deleting for pod in pods) and any(pod.grant_id and not pod.node for pod in pods)
    assert any(GRANT_PREFIX + "fence" in body["metadata"]["annotations"] for body in recorded(PODS))


@as_stored_or_later
def test_a_ledger_is_written_back_as_it_was(age):
    for body in with_status(LEDGERS, age):
        assert Ledger.to_json(Ledger.from_json(body))["status"] == body["status"]


@as_stored_or_later
def test_a_quota_is_written_back_as_it_was(age):
    for body in with_status(QUOTAS, age):
        assert Quota.from_json(body).to_json()["status"] == body["status"]


@as_stored_or_later
def test_a_team_is_written_back_as_it_was(age):
    bodies = with_status(TEAMS, age)
    assert bodies and [Team.from_json(body).to_json()["status"] for body in bodies] == [
        body["status"] for body in bodies
    ]


def test_a_ledgers_spec_and_a_quotas_limits_are_read():
    ledgers = [Ledger.from_json(body) for body in recorded(LEDGERS)]
    assert any(each.drain.node and each.drain.deadline and len(each.cordon.gpus) == 1 for each in ledgers)
    assert {(each.memory_mib, each.leases) for each in map(Quota.from_json, recorded(QUOTAS))} >= {(8192, 2)}


def rewritten(lease):
    """The status that this build would write for a lease that is as it says."""
    stored, now = lease.status, 0.0
    status, reason, message = stored, Reason(stored.reason), stored.message
    if lease.phase is Phase.PENDING:
        pin = stored.nomination and replace(stored.nomination, unknown=None)
        return encode(lease_status.pending_status(lease, reason, message, now, stored.priority, pin))
    if lease.phase is Phase.ENDED:
        return encode(lease_status.ended_status(lease, reason, message, now))
    if lease.grant_id:
        status = lease_status.granted_status(lease, lease_status.recorded_grant(lease), lease.node, now)
    if lease.phase is Phase.PARKED:
        pinned = replace(status, nomination=stored.nomination)
        parking = Parking(ParkState.PARKED, since=stored.parked_at)
        status = lease_status.parked_status(lease, pinned, parking, reason, message, now)
    if lease.phase is Phase.REVOKING:
        status = lease_status.revoking_status(lease, status, reason, message, now)
    return encode(status)


@as_stored_or_later
def test_a_lease_is_written_back_as_it_was(age):
    for body in with_status(LEASES, age):
        lease = Lease.from_json(body)
        assert encode(lease.status) == body["status"]
        if lease.gang:
            continue
        assert (
            lease.request is not None
            and Lease.from_json(body | {"status": rewritten(lease)}).peak_mib == lease.peak_mib
        )
        # These come from the pod, the ledger and the teams. A renewal that the operator had not seen yet is taken in.
        expected, written = (
            {key: value for key, value in status.items() if key not in ("reservation", "peakMiB", "team", "borrowed")}
            for status in (body["status"], rewritten(lease))
        )
        if lease.spec.renew_time and lease.has_grant:
            assert Lease.from_json(body | {"status": written}).status.expires_at == pytest.approx(
                lease.deadline, abs=0.001
            )
            expected["expiresAt"] = written["expiresAt"]
        if lease.has_grant:
            expected["conditions"] = [
                each | {"observedGeneration": lease.generation} if each["type"] == "Granted" else each
                for each in expected["conditions"]
            ]
        assert written == expected


def test_a_bound_pod_names_the_grant_that_its_ledger_had():
    ledgers = [Ledger.from_json(body) for body in recorded(LEDGERS)]
    stored = {grant.id: grant for ledger in ledgers for grant in ledger.grants}
    compared = 0
    for body in recorded(PODS):
        pod, grant = Pod.from_json(body), from_annotations(body)
        assert pod.request is not None and pod.managed
        assert (grant is not None) == bool(pod.node and pod.grant_id)
        if grant is None:
            continue
        cards = tuple(Card(share.uuid, 0, "", share.memory_mib) for share in grant.devices)
        written = to_annotations(grant, Ledger(pod.node, cards=cards), "", 0, False)["annotations"]
        del written[GRANT_MEMORY_FRACTION]  # it depends on the cards
        assert written == {key: body["metadata"]["annotations"].get(key) for key in written}
        if known := stored.get(grant.id):
            is_resized = known.amendment or pod.amendment_id  # the two were not recorded at the same moment
            devices = grant.devices if is_resized else tuple(replace(share, used_mib=None) for share in known.entitled)
            terms = replace(known, devices=devices, parking=known.parking and Parking(), amendment=None)
            assert grant == replace(terms, idle_since=None, over_since=None, stranded=False)
            compared += 1
    assert compared
