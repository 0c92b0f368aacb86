import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulease.model.quantities import (
    MAX_DURATION,
    MAX_MEMORY_MIB,
    Memory,
    format_duration,
    format_mib,
    parse_duration,
    parse_memory,
)
from gpulease.model.request import InvalidRequest

quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)

SIZES = [
    ("8Gi", 8192),
    ("8192Mi", 8192),
    ("1.5Gi", 1536),
    (".5Gi", 512),
    ("8 gib", 8192),
    (" 8\u00a0GiB\n", 8192),
    ("8192", 8192),
    ("64", 64),
    ("0.1Gi", 103),
    ("1Ki", 1),
    ("1Ti", 1048576),
    ("1.00000000000000000001Gi", 1025),
    ("8G", 7630),
    ("8gb", 7630),
    ("500M", 477),
    ("500mb", 477),
]

SLIPS = [
    ("8", "did you mean 8Gi?"),
    ("63", "did you mean 63Gi?"),
    ("0.5", "did you mean 0.5Gi or 50%?"),
    ("500m", "did you mean 500Mi?"),
    ("1,5Gi", "did you mean 1.5Gi?"),
    ("8,192Mi", "did you mean 8192Mi?"),
    ("0", "is zero"),
    ("0Gi", "is zero"),
    ("0%", "is zero"),
    ("-8Gi", "did you mean 8Gi?"),
    ("8192Gi", "more than 1 TiB for each GPU; did you mean 8192Mi?"),
    ("2Ti", "did you mean 2Gi?"),
    ("1048577", "more than 1 TiB"),
    ("8589934592", "did you mean 8Gi?"),
    ("8589934592B", "did you mean 8Gi?"),
    ("150%", "more than a card"),
    ("8 gigs", "unknown unit"),
    ("1 5Gi", "not an amount"),
    ("1e999999999", "not an amount"),
    ("NaN", "not an amount"),
    ("", "empty"),
    ("9" * 5000, "too long"),
    ("\uff18Gi", "U+FF18 (fullwidth digit eight)"),
    ("8\u200bGi", "U+200B (zero width space)"),
    ("8\u212ai", "U+212A"),
    ("8Gi\x1b[2J", "U+001B"),
]


@pytest.mark.parametrize(("text", "mib"), SIZES)
def test_memory_is_whole_mib_rounded_up(text, mib):
    assert parse_memory(text)[:2] == (mib, None)


@pytest.mark.parametrize(("text", "percent"), [("50%", 50), ("100 %", 100), ("12.5%", 12.5), ("0.00001%", 0.001)])
def test_percentages(text, percent):
    assert parse_memory(text) == Memory(percent=percent)


def test_only_decimal_units_warn():
    assert parse_memory("8G").warning == "'8G' is a decimal size, 7630 MiB; write 8Gi for the binary one"
    assert parse_memory("8Gi").warning is None


@pytest.mark.parametrize(("text", "advice"), SLIPS, ids=lambda value: ascii(value[:20]))
def test_memory_slips_name_the_fix(text, advice):
    with pytest.raises(InvalidRequest) as refusal:
        parse_memory(text)
    message = str(refusal.value)
    assert advice in message
    assert message.isprintable() and len(message) < 200


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("2h", 7200),
        ("1d", 86400),
        ("1h30m", 5400),
        ("1H 30M", 5400),
        ("1.5h", 5400),
        ("0.2s", 1),
        ("0", 0),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("90", "did you mean 90s, 90m or 90h?"),
        ("2 hours", "did you mean 2h?"),
        ("1hr30mins", "did you mean 1h30m?"),
        ("1M", "minutes or months"),
        ("500ms", "unknown unit; write it like"),
        ("-1h", "not a duration"),
        ("1h30", "not a duration"),
        ("99999d", "ten years"),
        ("\u0663h", "U+0663"),
    ],
)
def test_duration_slips_name_the_fix(text, advice):
    with pytest.raises(InvalidRequest) as refusal:
        parse_duration(text)
    assert advice in str(refusal.value)


def test_formats():
    assert [format_mib(mib) for mib in (8192, 1536, 0)] == ["8Gi", "1536Mi", "0Mi"]
    assert [format_duration(seconds) for seconds in (90, 7200, 90061, 0, -5)] == ["1m30s", "2h", "1d1h1m1s", "0s", "0s"]


@quick
@given(st.integers(1, MAX_MEMORY_MIB), st.integers(0, MAX_DURATION))
def test_what_is_printed_parses_back(mib, seconds):
    assert parse_memory(format_mib(mib)).mib == mib
    assert parse_duration(format_duration(seconds)) == seconds


@quick
@given(st.text() | st.text("0123456789.,-+ %GMKTiBmbdhse"))
def test_any_text_is_parsed_or_refused(text):
    with contextlib.suppress(InvalidRequest):
        memory = parse_memory(text)
        assert 0 < memory.percent <= 100 if memory.mib is None else 0 < memory.mib <= MAX_MEMORY_MIB
    with contextlib.suppress(InvalidRequest):
        assert 0 <= parse_duration(text) <= MAX_DURATION
