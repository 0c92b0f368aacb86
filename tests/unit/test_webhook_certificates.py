from datetime import UTC, datetime, timedelta

import pytest

from gpulease_webhook.certificates import (
    LIFETIME,
    OVERLAP,
    RENEW_BEFORE,
    from_secret_data,
    make_identity,
    renewed,
    to_secret_data,
)

NOW = datetime(2030, 1, 1, tzinfo=UTC)
NAMES = frozenset({"gpulease-webhook.gpulease-system.svc", "127.0.0.1"})
FIRST = make_identity(NAMES, NOW)


def test_a_certificate_is_replaced_early_and_dropped_after_the_overlap():
    due = NOW + LIFETIME - RENEW_BEFORE
    assert renewed([FIRST], FIRST, NAMES, due - timedelta(seconds=1)) == [FIRST]
    second, outgoing = renewed([FIRST], None, NAMES, due)
    assert (outgoing, second.expires) == (FIRST, due + LIFETIME)
    assert renewed([second, FIRST], FIRST, NAMES, due + OVERLAP / 2) == [second, FIRST]
    assert renewed([second, FIRST], second, NAMES, due + OVERLAP) == [second]


def test_an_expired_certificate_is_not_kept():
    [fresh] = renewed([FIRST], FIRST, NAMES, NOW + LIFETIME)
    assert fresh != FIRST


def test_what_is_being_served_outlives_a_deleted_secret():
    assert renewed([], FIRST, NAMES, NOW)[1:] == [FIRST]


def test_replicas_with_different_names_come_to_agree():
    stored = renewed([FIRST], None, frozenset({"other"}), NOW)
    assert stored[0].names == NAMES | {"other"}
    assert renewed(stored, FIRST, NAMES, NOW) == stored


@pytest.mark.parametrize(
    "key",
    ["", "bm90IGEga2V5", to_secret_data([make_identity(NAMES, NOW)])["tls.key"]],
    ids=["empty", "garbage", "another key"],
)
def test_damaged_entries_are_left_out(key):
    second = make_identity(NAMES, NOW)
    data = to_secret_data([second, FIRST])
    assert from_secret_data(data) == [second, FIRST]
    assert from_secret_data(data | {"tls.key": key}) == [FIRST]
