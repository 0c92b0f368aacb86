"""Coverage-guided fuzzing of the texts that users write. Each must parse, or be refused in printable words."""

import sys

import atheris

with atheris.instrument_imports(include=["gpulease", "gpulease_webhook"]):
    from gpulease.model import parsing, quantities
    from gpulease.model.request import InvalidRequest
    from gpulease_webhook import claims, dialects


def size(text):
    memory = quantities.parse_memory(text)
    assert 0 < memory.percent <= 100 if memory.mib is None else 0 < memory.mib <= quantities.MAX_MEMORY_MIB


def duration(text):
    seconds = quantities.parse_duration(text)
    assert quantities.parse_duration(quantities.format_duration(seconds)) == seconds


def annotation(key):
    return lambda text: parsing.request_from_annotations({"gpulease.io/memory": "8Gi", key.annotation: text})


def selector(text):
    claims._read_condition("device.capacity['gpu.nvidia.com']." + text)


PARSERS = [
    size,
    duration,
    selector,
    quantities.parse_total,
    lambda text: dialects.read_limits({"gpulease.io/memory": text}),
    *map(annotation, parsing.KEYS),
]


def try_one(data):
    try:
        PARSERS[sum(data[:1]) % len(PARSERS)](data[1:].decode(errors="replace"))
    except InvalidRequest as refusal:
        assert str(refusal).isprintable()


if __name__ == "__main__":
    atheris.Setup(sys.argv, try_one)
    atheris.Fuzz()
