"""The images of the local node, built with buildah and without a registry."""

import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from e2e.harness.cards import healthy_cards
from gpulease_sandbox.programs import cache_dir
from tests.cap.cuda.node import TENANT
from tests.cap.rig import build_program
from tests.support import nvml
from tests.support.libcuda import FAKE_DRIVER, copy_libcuda
from tools.build_image import build_with_buildah, debian_base, run

PRODUCT = "localhost/gpulease:e2e"
BUSYBOX = "localhost/busybox:e2e"
SCHEDULER = "localhost/kube-scheduler"

# The product's image with NVIDIA's libcuda, the fake kernel driver, and the programs that use those. It stays here.
GPU_WORKLOAD = "localhost/gpu-workload:e2e"
DOCTOR = "localhost/gpu-doctor:e2e"
STAND_INS = "/stand-ins"
# A store of our own, so that pruning it touches nobody's images.
_STORE = cache_dir() / "e2e"
_BUILDAH = ("buildah", f"--root={_STORE / 'images'}", f"--runroot={_STORE / 'run'}")


def build_archives(folder: Path, programs: Path, kubernetes_version: str) -> None:
    """Write one archive for each image into `folder`. The scheduler gets the tag that the chart asks for."""
    folder.mkdir(parents=True, exist_ok=True)
    busybox = {f"/bin/{name}": Path(shutil.which("busybox")) for name in ("sh", "sleep", "touch")}
    scheduler = f"{SCHEDULER}:{kubernetes_version}"
    debian = debian_base(_BUILDAH)
    build_with_buildah(PRODUCT, debian, _BUILDAH)
    _build_from_files(BUSYBOX, "scratch", busybox, "/bin/sleep 999999")
    # conda-forge's build needs glibc.
    _build_from_files(scheduler, debian, {"/usr/bin/kube-scheduler": programs / "kube-scheduler"}, "kube-scheduler")
    _build_gpu_workload(folder.with_name("stand-ins"))
    for index, image in enumerate((BUSYBOX, scheduler, PRODUCT, GPU_WORKLOAD, DOCTOR)):
        archive = folder / f"{index}.tar"
        archive.unlink(missing_ok=True)
        run(*_BUILDAH, "push", "--quiet", image, f"docker-archive:{archive}:{image}")
    subprocess.run([*_BUILDAH, "rmi", "--prune"], capture_output=True)


def _build_gpu_workload(folder: Path) -> None:
    """It has libraries of its own, since no NVIDIA runtime is here to mount them under `delivery: env`."""
    nvml.Driver(nvml.build(folder / "nvml"), healthy_cards())
    build_program(folder)
    copy_libcuda(folder / "nvml")
    _link_python_to_fake_driver(folder / "python")
    files = {f"{STAND_INS}/{name}": folder / name for name in ("program", "python", FAKE_DRIVER)}
    files |= {f"{STAND_INS}/{TENANT.name}": TENANT, "/usr/lib/": folder / "nvml"}
    _build_from_files(
        GPU_WORKLOAD, PRODUCT, files, "sh", "--env=PATH=/opt/gpulease/bin:/usr/bin:/bin", "--entrypoint=[]"
    )
    # For doctor's program, which is not linked to the fake driver. That must come after the cap.
    preload = f"--env=LD_PRELOAD=/run/gpulease/libgpulease.so {STAND_INS}/{FAKE_DRIVER}"
    _build_from_files(DOCTOR, GPU_WORKLOAD, {}, "sh", "--env=PATH=/opt/gpulease/bin:/usr/bin:/bin", preload)


def _link_python_to_fake_driver(copy: Path) -> None:
    """LD_PRELOAD would put the fake before the cap, which comes by /etc/ld.so.preload as in any pod."""
    container = subprocess.check_output([*_BUILDAH, "from", "--pull-never", PRODUCT], text=True).strip()
    root = Path(subprocess.check_output([*_BUILDAH, "mount", container], text=True).strip())
    shutil.copy(root / "usr/bin/python3", copy)
    run(*_BUILDAH, "rm", container)
    run("patchelf", "--add-needed", f"{STAND_INS}/{FAKE_DRIVER}", copy)


def _build_from_files(image: str, base: str, files: Mapping[str, Path], command: str, *options: str) -> None:
    container = subprocess.check_output([*_BUILDAH, "from", "--pull-never", base], text=True).strip()
    for target, source in files.items():
        run(*_BUILDAH, "copy", "--quiet", container, source.resolve(), target)
    run(*_BUILDAH, "config", "--env=PATH=/bin", f"--cmd={command}", *options, container)
    run(*_BUILDAH, "commit", "--quiet", "--rm", "--format=docker", container, image)
