import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulease.kube.decoding import MAX_DEPTH, decode, pruned

TEXTS = st.text('[]{}"\\,a', max_size=6)
VALUES = st.recursive(TEXTS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3))


def cut_below(value, depth):
    if isinstance(value, list):
        return [cut_below(each, depth - 1) for each in value] if depth else None
    if isinstance(value, dict):
        return {key: cut_below(each, depth - 1) for key, each in value.items()} if depth else None
    return value


@settings(derandomize=True, deadline=None, max_examples=100)
@given(VALUES, st.integers(MAX_DEPTH - 3, MAX_DEPTH + 1))
def test_exactly_what_lies_too_deep_is_dropped(value, depth):
    for _ in range(depth - 1):
        value = [value]
    value = ["[before", value, {"after": "}"}]
    assert orjson.loads(pruned(orjson.dumps(value))) == cut_below(value, MAX_DEPTH)


def test_the_neighbours_of_a_deep_object_are_whole():
    deep = b'{"a":' * 9000 + b"1" + b"}" * 9000
    first, middle, last = decode(b'[{"name":"first"},{"deep":' + deep + b',"name":"middle"},{"name":"last"}]')
    assert (first, middle["name"], last) == ({"name": "first"}, "middle", {"name": "last"})


def test_what_is_no_json_stays_an_error():
    with pytest.raises(orjson.JSONDecodeError):
        decode(b"[" * 2000)
