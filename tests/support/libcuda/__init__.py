"""NVIDIA's real libcuda without a card: it is fetched from conda-forge, and runs on a fake of the kernel driver.

fake.h says what the fake can do. Nothing of NVIDIA's is kept in the repository, or goes into the product's image.
"""

import shutil
import subprocess
from pathlib import Path

from gpulease_sandbox.programs import fetch

VERSIONS = ("590.48.01", "595.45.04")
TOO_OLD_TO_PARK = "575.57.08"
LIBCUDA, FAKE_DRIVER = "libcuda.so.1", "libfakedriver.so"


def fetch_libcuda(version=VERSIONS[-1]):
    """Returns the folder that holds it, with its compiler of PTX."""
    return fetch(f"libcuda-{version}", [f"cuda-compat-impl =={version}"]).with_name("cuda-compat")


def copy_libcuda(folder):
    """The newest, with the links that a driver's installer makes."""
    for pattern in ("libcuda.so.*", "libnvidia-ptxjitcompiler.so.*"):
        for file in fetch_libcuda().glob(pattern):
            shutil.copy(file, folder, follow_symlinks=False)


def build_fake_driver(folder, *flags):
    options = "-std=c11", "-O2", "-g", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-pthread"
    sources = Path(__file__).parent.glob("*.c")
    subprocess.run(["cc", *options, *flags, "-o", folder / FAKE_DRIVER, *sources, "-ldl"], check=True)
    return folder / FAKE_DRIVER
