"""The program of `doctor --run`. It writes the cards that it sees, and whether the cap is loaded, to a file."""

import json
import sys
from pathlib import Path

import pynvml


def observe() -> dict[str, object]:
    seen: dict[str, object] = {"library": "libgpulease.so" in Path("/proc/self/maps").read_text()}
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        cards = {
            pynvml.nvmlDeviceGetUUID(handle): pynvml.nvmlDeviceGetMemoryInfo(handle).total >> 20 for handle in handles
        }
    except pynvml.NVMLError as error:
        return seen | {"error": str(error)}
    return seen | {"cards": cards}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(observe()))
