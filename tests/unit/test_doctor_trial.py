import json

import pytest

from gpulease_cli.doctor.trial import findings
from tests.unit.builders import pod_body


def ended(**seen):
    return {"terminated": {"message": json.dumps(seen)}}


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (ended(library=True, cards={"a": 256}), ["ok saw its card", "ok saw its cap"]),
        (ended(library=True, cards={"a": 256, "b": 9}), ["warning and 1 more", "ok saw its cap"]),
        (ended(library=True, cards={"a": 81920}), ["ok saw its card", "fault saw 81920Mi under a cap"]),
        (ended(library=False, cards={"a": 81920}), ["ok saw its card", "fault did not load"]),
        (ended(library=True, cards={"b": 256}), ["fault did not see its card"]),
        (ended(library=True, error="NVML Shared Library Not Found"), ["fault Library Not Found"]),
        ({"waiting": {"reason": "ImagePullBackOff"}}, ["fault did not run on node: ImagePullBackOff"]),
    ],
)
def test_what_the_trial_pod_reports(state, expected):
    body = pod_body("trial", annotations={"grant.gpulease.io/devices": "a"})
    body["status"]["containerStatuses"] = [{"name": "main", "state": state}]
    for finding, (status, _, text) in zip(findings(body), (each.partition(" ") for each in expected), strict=True):
        assert finding.status == status and text in finding.message
