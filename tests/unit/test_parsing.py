import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulease.model.parsing import (
    KEYS,
    check_new_annotations,
    check_new_size,
    has_request,
    request_from_annotations,
    request_from_spec,
    spec_of,
)
from gpulease.model.request import InvalidRequest, Policy, Request

quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def annotations(**keys):
    return {f"gpulease.io/{key.replace('_', '-')}": value for key, value in keys.items()}


def test_every_key():
    written = annotations(
        memory="8Gi",
        gpus=" 2",
        compute="50%",
        models="A100, RTX  4090,A100,",
        uuids="GPU-a,GPU-b",
        exclude_models="T4",
        exclude_uuids="GPU-c",
        policy="Spread",
        containers="load,serve",
        ttl="2h",
        yield_when_idle="90s",
        serial_start="True",
        lease="team.a",
    )
    assert request_from_annotations(written | {"other.io/memory": "x"}) == Request(
        memory_mib=8192,
        gpus=2,
        compute=50,
        models=("A100", "RTX 4090"),
        uuids=("GPU-a", "GPU-b"),
        exclude_models=("T4",),
        exclude_uuids=("GPU-c",),
        policy=Policy.SPREAD,
        containers=("load", "serve"),
        ttl=7200,
        yield_when_idle=90,
        serial_start=True,
        lease="team.a",
    )


def test_only_our_own_prefix_is_a_request():
    assert has_request(annotations(memroy="8Gi"))
    assert not has_request({"grant.gpulease.io/id": "x", "sandbox.gpulease.io/uses": "1Gi"})


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"memory": "8"}, "gpulease.io/memory: '8' has no unit"),
        ({"memroy": "8Gi"}, "did you mean gpulease.io/memory?"),
        ({"Memory": "8Gi"}, "did you mean gpulease.io/memory?"),
        ({"vram": "8Gi"}, "did you mean gpulease.io/memory?"),
        ({"gpu": "1"}, "did you mean gpulease.io/gpus?"),
        ({"yieldWhenIdle": "1h"}, "did you mean gpulease.io/yield-when-idle?"),
        ({"zzz": "1"}, "the keys are memory, max-memory, gpus"),
        ({"ttl": "1h"}, "add gpulease.io/memory"),
        ({"gpus": "0"}, "from 1 to 64"),
        ({"gpus": "65"}, "from 1 to 64"),
        ({"gpus": "0.5"}, "set memory, such as 50%"),
        ({"gpus": "\u0662"}, "not a whole number"),
        ({"gpus": "1", "compute": "101"}, "from 0 to 100"),
        ({"gpus": "1", "models": " , "}, "empty"),
        ({"gpus": "1", "models": "A100|H100"}, "such as A100,H100"),
        ({"gpus": "1", "models": ",".join(f"m{n}" for n in range(65))}, "keep it to 64"),
        ({"gpus": "1", "models": "x" * 200_000}, "200000 characters"),
        ({"gpus": "1", "uuids": "0,1"}, "nvidia-smi -L"),
        ({"gpus": "2", "uuids": "GPU-a"}, "allows 1 of the 2 cards"),
        ({"gpus": "1", "policy": "binpack"}, "pack or spread"),
        ({"gpus": "1", "containers": "a b"}, "not a container name"),
        ({"gpus": "1", "ttl": "0s"}, "or none for no limit"),
        ({"gpus": "1", "serial_start": "yes"}, '"true" or "false"'),
        ({"lease": "other/name"}, "own namespace"),
    ],
)
def test_slips_name_the_fix(keys, advice):
    with pytest.raises(InvalidRequest) as refusal:
        request_from_annotations(annotations(**keys))
    assert advice in str(refusal.value)


def test_a_spec_is_parsed_like_annotations():
    spec = {"memory": 8192, "gpus": 2, "excludeModels": ["T4"], "uuids": [], "nodeSelector": {"a": "b"}}
    assert request_from_spec(spec) == Request(memory_mib=8192, gpus=2, exclude_models=("T4",))
    with pytest.raises(InvalidRequest, match=r"spec\.memory: '8' .* 8Gi"):
        request_from_spec({"memory": 8})


def test_only_a_pods_lease_may_have_no_size():
    assert spec_of(request_from_annotations(annotations(lease="mine"))) == {}
    assert request_from_spec({"podRef": {"name": "p", "uid": "u"}}) == Request()
    with pytest.raises(InvalidRequest, match=r"set spec\.memory"):
        request_from_spec({"ttl": "1h"})


def test_decimal_sizes_warn():
    assert "7630 MiB" in check_new_annotations(annotations(memory="8G"))[0]
    assert check_new_size("spec.memory", "8G")[0].startswith("spec.memory: ")
    assert check_new_annotations(annotations(gpus="1")) == check_new_size("spec.memory", 8192) == []


@pytest.mark.parametrize(
    ("written", "stored_mib", "fix"),
    [
        ({"memory": "80"}, 80, "did you mean 80Gi?"),
        ({"memory": " 511 "}, 511, "did you mean 511Gi?"),
        ({"memory": "+4Gi"}, 4096, "write the whole size"),
        ({"memory": "8Gi", "split": "a=1x80"}, 8192, "split: '80' has no unit"),
    ],
)
def test_a_size_that_would_be_misread_is_refused_when_new_and_opens_when_stored(written, stored_mib, fix):
    assert request_from_annotations(annotations(**written)).memory_mib == stored_mib
    with pytest.raises(InvalidRequest) as refusal:
        check_new_annotations(annotations(**written))
    assert fix in str(refusal.value)


def test_none_declines_a_time_limit():
    request = request_from_annotations(annotations(memory="512", ttl="None") | {"gpulease.io/yield-when-idle": "none"})
    assert request == Request(memory_mib=512) == request_from_spec({"memory": 512, "ttl": "none"})


@quick
@given(
    memory=st.integers(64, 1 << 20).map(str) | st.integers(1, 100_000).map(lambda share: f"{share / 1000}%"),
    gpus=st.integers(1, 64).map(str),
    compute=st.integers(0, 100).map(str),
    exclude_models=st.sampled_from(["A100", "T4,RTX 4090"]),
    policy=st.sampled_from(["pack", "spread"]),
    ttl=st.integers(1, 10**8).map("{}s".format),
)
def test_a_request_survives_its_spec(**keys):
    request = request_from_annotations(annotations(**keys))
    assert request_from_spec(spec_of(request)) == request


@quick
@given(st.sampled_from([key.name for key in KEYS]) | st.text(), st.text())
def test_any_annotation_is_parsed_or_refused_in_printable_text(key, value):
    try:
        request_from_annotations({"gpulease.io/gpus": "1", f"gpulease.io/{key}": value})
    except InvalidRequest as refusal:
        assert str(refusal).isprintable()
