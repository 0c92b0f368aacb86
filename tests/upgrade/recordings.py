"""The objects that `record` has kept, of every release."""

import json

from tests.upgrade.release import RECORDED


def recorded(resource):
    files = sorted(RECORDED.glob(f"*/{resource.plural}.jsonl"))
    assert files
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def with_unknown_fields(value):
    """A status as a later build might write it: with one more field in each of its objects, at every depth."""
    if isinstance(value, list):
        return [with_unknown_fields(each) for each in value]
    if not isinstance(value, dict):
        return value
    known = {key: each if key == "charges" else with_unknown_fields(each) for key, each in value.items()}
    return known | {"later": {"of": sorted(value), "list": [1, {"deep": True}]}}
