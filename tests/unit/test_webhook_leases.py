import copy

import pytest

from gpulease.model.request import InvalidRequest
from gpulease.model.times import format_time
from gpulease.settings import Settings
from gpulease_webhook.leases import admit_reservation, admit_update

NOW = 1_800_000_000.0
OWN, ADDED = {"key": "own", "operator": "Exists"}, {"key": "gpu", "operator": "Exists"}


def stored(phase="Active", expires_in=10, ttl="1m", **spec):
    return {
        "metadata": {"namespace": "team", "name": "mine"},
        "spec": {"memory": "8Gi", **({"ttl": ttl} if ttl else {}), **spec},
        "status": {"phase": phase, "expiresAt": format_time(NOW + expires_in)},
    }


def updated(old, **changes):
    new = copy.deepcopy(old)
    new["spec"] = {key: value for key, value in (new["spec"] | changes).items() if value is not None}
    admit_update(new, old, NOW)
    return new["spec"]


def test_a_new_reservation_gets_tolerations_and_no_head_start():
    lease = {"spec": {"memory": "8G", "renewTime": "2999-01-01T00:00:00Z", "tolerations": [OWN]}}
    [warning] = admit_reservation(lease, Settings(tolerations=[ADDED]))
    assert lease["spec"] == {"memory": "8G", "tolerations": [OWN, ADDED]}
    assert "7630 MiB" in warning


@pytest.mark.parametrize("sent", ["2999-01-01T00:00:00Z", "1970-01-01T00:00:00Z", "now"])
def test_a_renewal_gets_the_webhooks_time(sent):
    assert updated(stored(), renewTime=sent)["renewTime"] == format_time(NOW)


def test_a_renewal_that_the_operator_has_not_seen_counts():
    old = stored(expires_in=-5, renewTime=format_time(NOW - 20))
    assert updated(old, renewTime="now")["renewTime"] == format_time(NOW)


def test_a_slower_clock_cannot_shorten_the_lease():
    old = stored(renewTime=format_time(NOW + 2))
    assert updated(old, renewTime="now") == old["spec"]


@pytest.mark.parametrize(
    ("old", "advice"),
    [
        (stored(expires_in=0), "expired 0s ago"),
        (stored(expires_in=-30, renewTime=format_time(NOW - 61)), "expired 1s ago"),
        (stored("Pending"), "once it is Active"),
        (stored("Revoking"), "is Revoking .* reserve again"),
        (stored("Ended", podRef={"name": "p", "uid": "u"}), "is Ended .* create the pod again"),
        (stored(ttl=None), "no ttl"),
    ],
)
def test_refused_renewals(old, advice):
    with pytest.raises(InvalidRequest, match=advice):
        updated(old, renewTime="now")


def test_sending_the_first_manifest_again_changes_nothing():
    old = stored("Ended", renewTime=format_time(NOW - 20), tolerations=[OWN, ADDED])
    assert updated(old, renewTime=None, tolerations=[OWN]) == old["spec"]
    assert updated(old, tolerations=[ADDED])["tolerations"] == [ADDED]  # left for the CRD to refuse
