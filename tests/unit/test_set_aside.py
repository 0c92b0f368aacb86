"""Objects that a later build wrote: what is carried along, and what is set aside."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from gpulease.kube.api import LEASES, LEDGERS, QUOTAS, Listing
from gpulease.kube.cache import Cache
from gpulease.kube.cas import StatusWriter
from gpulease.kube.errors import SetAside
from gpulease.model import lease_status
from gpulease.model.account import Cost, headroom_of
from gpulease.model.lease import Lease
from gpulease.model.ledger import Ledger, Refusal
from gpulease.model.quota import Quota
from gpulease.model.reasons import Reason
from gpulease.model.stored import UnknownFields, encode
from gpulease.rules.booking import book
from gpulease_device_plugin.cards.inventory import with_cards
from gpulease_device_plugin.grants.adoption import Claims, with_adopted
from gpulease_device_plugin.machine import CardReading, PodUse
from gpulease_device_plugin.usage.accounting import with_figures, with_verdicts
from tests.unit.builders import GI, ask, grant, holder, lease, ledger, nomination, reservation
from tests.upgrade.recordings import with_unknown_fields

BOOKS = ledger(
    [16],
    grant("x", 4),
    reservation("r", 4, closing="Expired"),
    nominations=(nomination("n", 2),),
    refusals=(Refusal(holder("stray"), "earlier"),),
)
STATUS = Ledger.to_json(BOOKS)["status"]
PARSERS = {LEDGERS: Ledger.from_json, LEASES: Lease.from_json, QUOTAS: Quota.from_json}


def body(status, version=1, name="odd"):
    metadata = {"namespace": "team", "name": name, "uid": f"uid-{name}", "resourceVersion": str(version)}
    return {"metadata": metadata, "spec": {"memory": "8Gi"}, "status": status}


def first(key, **fields):
    return STATUS | {key: [STATUS[key][0] | fields]}


def unknown_in(value, path=""):
    """Each field that `with_unknown_fields` added, by its path."""
    if isinstance(value, list):
        return {
            key: found for index, each in enumerate(value) for key, found in unknown_in(each, f"{path}/{index}").items()
        }
    if not isinstance(value, dict):
        return {}
    inner = (unknown_in(each, f"{path}/{key}") for key, each in value.items() if key != "later")
    return {key: found for each in inner for key, found in each.items()} | (
        {path: value["later"]} if "later" in value else {}
    )


READINGS = {"a": CardReading("a", 0, "A100", 16 * GI, 15 * GI, used_mib=9 * GI, pods={"uid-x": PodUse(5 * GI, True)})}
LEDGER_EDITS = {
    "a new grant": lambda books: book(books, ask(1), "new", 0.0),
    "a renewal": lambda books: books.changed("x", expires_at=9.0),
    "a probe": lambda books: with_cards(books, list(READINGS.values())),
    "overuse": lambda books: with_verdicts(books, READINGS, 0.0),
    "usage": lambda books: with_figures(books, READINGS),
    "an adoption": lambda books: with_adopted(books, Claims(pods=[(holder("stray"), None)]), 0),
}


@pytest.mark.parametrize("edit", LEDGER_EDITS.values(), ids=LEDGER_EDITS)
def test_an_edit_of_a_ledger_keeps_the_unknown_fields_where_they_were(edit):
    later = with_unknown_fields(STATUS)
    written = Ledger.to_json(edit(Ledger.from_json(body(later))))["status"]
    assert written != later
    assert unknown_in(written) == unknown_in(later)
    assert len(unknown_in(later)) == 13


def test_a_charge_keeps_a_quotas_unknown_fields():
    stored = Quota.from_json(body({"swept": True, "later": [1]}))
    assert stored.charged("x", Cost(1, 1)).refunded({"x"}).to_json()["status"]["later"] == [1]


def test_a_lease_keeps_unknown_fields_and_conditions_through_its_life():
    foreign = {"type": "Later", "status": "True"}
    own = grant("p", 4)
    stored = with_unknown_fields(encode(lease_status.granted_status(lease(), own, "node", 0)))
    current = lease(status=stored | {"conditions": [*stored["conditions"], foreign]})
    from_ledger = replace(own, devices=(replace(own.devices[0], unknown=UnknownFields({"ledgerOnly": 1})),))
    steps = (
        lambda: lease_status.granted_status(current, from_ledger, "node", 1),
        lambda: lease_status.revoking_status(current, current.status, Reason.NODE_LOST, "", 2),
        lambda: lease_status.ended_status(current, Reason.NODE_LOST, "", 3),
    )
    for step in steps:
        current = replace(current, status=step())
        written = encode(current.status)
        assert unknown_in(written) == unknown_in(stored)
        assert foreign in written["conditions"] and "ledgerOnly" not in str(written)
    pending = encode(lease_status.pending_status(current, Reason.NODE_LOST, "", 4))
    assert (pending["later"], foreign in pending["conditions"]) == (stored["later"], True)


UNREADABLE = {
    "a ledger's feature": (LEDGERS, STATUS | {"requires": ["later"]}, "requires the feature 'later'"),
    "a nomination's reason": (LEDGERS, first("nominations", reason="Later"), "'Later' - at `$.nominations[0].reason`"),
    "a card's health": (LEDGERS, first("gpus", health="Later"), "'Later' - at `$.gpus[0].health`"),
    "a reason to close": (LEDGERS, first("grants", closing="Later"), "'Later' - at `$.grants[0].closing`"),
    "a kind of holder": (LEDGERS, first("grants", holder={"kind": "Later"}), "'Later' - at `$.grants[0].holder.kind`"),
    "a time": (LEDGERS, first("grants", grantedAt="later\n"), "at `$.grants[0].grantedAt`"),
    "a missing field": (LEDGERS, {"grants": [{}]}, "missing required field `id`"),
    "a lease's feature": (LEASES, {"requires": ["later"]}, "requires the feature 'later'"),
    "a phase": (LEASES, {"phase": "Later"}, "'Later' - at `$.phase`"),
    "a lease's reason": (LEASES, {"phase": "Pending", "reason": "Later\x1b"}, "at `$.reason`"),
    "a quota's feature": (QUOTAS, {"requires": ["later"]}, "requires the feature 'later'"),
}


@pytest.mark.parametrize(("resource", "status", "why"), UNREADABLE.values(), ids=UNREADABLE)
async def test_an_unreadable_object_costs_only_itself(caplog, resource, status, why):
    def set_aside():
        return REGISTRY.get_sample_value("gpulease_set_aside_objects", {"resource": resource.plural})

    async def listing(*_, **__):
        return Listing([body(status), body({}, name="plain")], "2")

    cache = Cache(SimpleNamespace(list=listing), resource, PARSERS[resource])
    await cache.relist()
    cache.take_event("MODIFIED", body(status, 3))
    (line,) = caplog.messages
    assert line.startswith(f"set aside: {resource.plural} team/odd ") and why in line and line.isprintable()
    assert (list(cache.items), set_aside(), "uid-odd" in cache.set_aside.mentioned) == (["team/plain"], 1, True)

    cache.take_event("MODIFIED", body({}, 2))  # an older version
    with pytest.raises(SetAside):
        cache.observe(body(status, 3))
    assert list(cache.items) == ["team/plain"]

    cache.take_event("MODIFIED", body({}, 4))
    assert (sorted(cache.items), set_aside(), cache.set_aside.mentioned) == (["team/odd", "team/plain"], 0, {})


def test_a_known_feature_is_no_obstacle_and_is_required_only_while_it_is_in_use():
    assert "requires" not in Ledger.to_json(Ledger.from_json(body(STATUS | {"requires": ["park"]})))["status"]


async def test_an_unreadable_quota_admits_nothing_and_is_never_written():
    stored, seen = body({"swept": True, "requires": ["later"]}), []

    async def get(*_):
        return stored

    cache = Cache(SimpleNamespace(get=get), QUOTAS, Quota.from_json, stand_in=Quota.stand_in)
    cache.listen(lambda old, new: seen.append(new))
    cache.take_event("ADDED", stored)
    assert headroom_of(cache.values()).refusal(Cost(1, 1)) is Reason.WAITING_FOR_QUOTA
    with pytest.raises(SetAside):
        await StatusWriter(cache, Quota.to_json).change("odd", "team", lambda quota: quota.with_status(swept=True))
    cache.take_event("DELETED", stored)
    assert (seen[-1], cache.set_aside.by_key) == (None, {})
