"""Record tests/cap/layouts.json from a clone of NVIDIA/open-gpu-kernel-modules, by compiling against its headers."""

import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

LAYOUTS = Path(__file__).parents[1] / "tests/cap/layouts.json"

_FOLDERS = (
    "src/common/sdk/nvidia/inc",
    "src/nvidia/arch/nvalloc/unix/include",
    "kernel-open/nvidia-uvm",
    "kernel-open/common/inc",
)
_HEADERS = (
    *("nvos.h", "nv_escape.h", "uvm_ioctl.h", "nvmisc.h", "ctrl/ctrl2080/ctrl2080fb.h", "ctrl/ctrl2080/ctrl2080gpu.h"),
    *("ctrl/ctrl0000/ctrl0000unix.h", "nv-unix-nvos-params-wrappers.h"),
    *(f"class/cl{number}.h" for number in ("0000", "0001", "003e", "0040", "0080", "2080", "83de", "a06c")),
)
_FIELDS = {
    "NVOS00_PARAMETERS": "sizeof hRoot hObjectOld status",
    "NVOS21_PARAMETERS": "sizeof hRoot hObjectParent hObjectNew hClass pAllocParms status",
    "NVOS64_PARAMETERS": "sizeof hRoot hObjectParent hObjectNew hClass pAllocParms status",
    "NVOS54_PARAMETERS": "sizeof hClient hObject cmd flags params paramsSize status",
    "NVOS55_PARAMETERS": "sizeof hClient hParent hObject hClientSrc hObjectSrc status",
    "NVOS57_PARAMETERS": "sizeof",
    "nv_ioctl_nvos02_parameters_with_fd": "sizeof "
    + " ".join(f"params.{field}" for field in ("hRoot", "hObjectParent", "hObjectNew", "hClass", "limit", "status")),
    "nv_ioctl_nvos33_parameters_with_fd": "sizeof params.hClient params.hMemory",
    "NV_MEMORY_ALLOCATION_PARAMS": "attr size",
    "NVOS32_PARAMETERS": "sizeof hRoot hObjectParent function status total free data.Free.hMemory "
    + " ".join(
        f"data.{way}.{field}"
        for way in ("AllocSize", "AllocTiledPitchHeight", "AllocSizeRange")
        for field in ("hMemory", "flags", "attr", "size")
    ),
    "NV2080_CTRL_GPU_GET_GID_INFO_PARAMS": "sizeof index flags data",
    "NV2080_CTRL_FB_INFO": "sizeof index data",
    "NV2080_CTRL_FB_GET_INFO_PARAMS": "sizeof fbInfoListSize fbInfoList",
    "NV2080_CTRL_FB_GET_INFO_V2_PARAMS": "fbInfoListSize fbInfoList",
    "UVM_ALLOC_SEMAPHORE_POOL_PARAMS": "base",
    "UVM_MAP_EXTERNAL_ALLOCATION_PARAMS": "hClient hMemory",
}
OUR_HEADER = LAYOUTS.parents[2] / "device_plugin/cap/driver.h"


def measure(preamble: str, include: Sequence[Path] = ()) -> dict[str, int]:
    """The value of each size, offset and constant that the library relies on, after this preamble."""
    expressions = [
        f"sizeof({struct})" if field == "sizeof" else f"offsetof({struct}, {field})"
        for struct, fields in _FIELDS.items()
        for field in fields.split()
    ]
    expressions += re.findall(r"(\w+) = (?:0x)?[0-9a-f]+\b", OUR_HEADER.read_text())
    prints = "".join(f'printf("%ld ", (long)({expression}));' for expression in expressions)
    source = f"#include <stddef.h>\n#include <stdio.h>\n{preamble}\nint main(void) {{ {prints} }}"
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", *(f"-I{header}" for header in include), "-xc", "-", "-o", f"{folder}/measure"]
        subprocess.run(command, input=source, text=True, check=True)
        return dict(zip(expressions, map(int, subprocess.check_output(f"{folder}/measure").split()), strict=True))


@click.command(help=__doc__)
@click.argument("clone", type=click.Path(exists=True, file_okay=False))
@click.argument("tags", nargs=-1, required=True)
def command(clone: str, tags: tuple[str, ...]) -> None:
    versions: dict[str, list[str]] = {}  # by layout
    for tag in tags:
        with tempfile.TemporaryDirectory() as folder:
            archive = subprocess.check_output(["git", "-C", clone, "archive", tag, *_FOLDERS])
            subprocess.run(["tar", "-xC", folder], input=archive, check=True)
            present = [
                name for name in _HEADERS if any(Path(folder, subfolder, name).exists() for subfolder in _FOLDERS)
            ]
            preamble = "".join(f'#include "{name}"\n' for name in present)
            for name in ("LOCATION", "COHERENCY"):
                preamble += f"#define ATTR_{name}_SHIFT DRF_SHIFT(NVOS32_ATTR_{name})\n"
            layout = measure(preamble, [Path(folder, subfolder) for subfolder in _FOLDERS])
        versions.setdefault(json.dumps(layout), []).append(tag)
    groups = [{"versions": same, "layout": json.loads(layout)} for layout, same in versions.items()]
    LAYOUTS.write_text(json.dumps(groups, indent=1) + "\n")


if __name__ == "__main__":
    command()
