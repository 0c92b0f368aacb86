"""A reservation may have only a class that a pod of its namespace could."""

import pytest
from msgspec.structs import replace

from gpulease.model.priority_class import ClassQuota, PriorityClass
from gpulease.rules.asks import class_objection
from tests.unit.builders import lease

CLASSES = {name: PriorityClass(1, 10, False, True) for name in ("high", "low", "system-node-critical")}


def quota(hard, operator=None, *values, **spec):
    expressions = [{"scopeName": "PriorityClass", "operator": operator, "values": values}] if operator else []
    spec |= {"hard": hard, "scopeSelector": {"matchExpressions": expressions}}
    return ClassQuota.from_json({"metadata": {"namespace": "team", "name": "q", "resourceVersion": "1"}, "spec": spec})


NONE, SOME = {"pods": "0"}, {"pods": "5"}


@pytest.mark.parametrize(
    ("name", "quotas", "objection"),
    [
        ("high", [], ""),
        ("missing", [], "there is no PriorityClass"),
        ("high", [quota(NONE, "In", "high")], "ResourceQuota q allows"),
        ("high", [quota({"requests.cpu": "0"}, "In", "high")], "ResourceQuota q allows"),
        ("high", [quota({"count/pods": "0"}, "NotIn", "low")], "ResourceQuota q allows"),
        ("high", [quota(NONE, scopes=["PriorityClass"])], "ResourceQuota q allows"),
        ("high", [quota(SOME, "In", "high"), quota(NONE, "Exists")], "ResourceQuota q allows"),
        ("high", [quota(SOME, "In", "high")], ""),
        ("low", [quota(NONE, "In", "high")], ""),
        ("high", [quota(NONE, "DoesNotExist")], ""),
        ("high", [quota(NONE, "In", "high", scopes=["BestEffort"])], ""),
        ("", [quota(NONE, "Exists")], ""),
        ("system-node-critical", [], "PriorityClass system-node-critical is for"),
        ("system-node-critical", [quota(SOME)], "PriorityClass system-node-critical is for"),
        ("system-node-critical", [quota(SOME, "In", "system-node-critical")], ""),
    ],
)
def test_a_class(name, quotas, objection):
    found = class_objection(lease(of_pod=False, priorityClassName=name), CLASSES, quotas)
    assert found.startswith(objection) and bool(found) == bool(objection)


def test_the_default_class_counts_too():
    classes = CLASSES | {"high": replace(CLASSES["high"], default=True)}
    assert "PriorityClass high" in class_objection(lease(of_pod=False), classes, [quota(NONE, "In", "high")])
