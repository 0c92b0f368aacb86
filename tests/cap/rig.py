"""Building the library and the stand-in driver, and running programs under them as one pod."""

import os
import subprocess
from pathlib import Path

from gpulease_device_plugin import cap_files

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "device_plugin/cap"
UUIDS = [f"GPU-{index:08x}-0000-4000-8000-5eed00000000" for index in range(3)]
LIBCUDA = "libcuda.so.1"
MIB = 1 << 20
OK, NO_MEMORY = 0, 0x51

_CC = ("cc", "-std=c11", "-O2", "-g", "-fPIC", "-fno-strict-aliasing", f"-I{SOURCE}")


def build_library(folder, *flags, pod_folder="pod"):
    """The product's source, but with the pod's folder where a test can write."""
    options = "-shared", "-fvisibility=hidden", f'-DFOLDER="{pod_folder}"', *flags
    subprocess.run([*_CC, *options, "-o", folder / "libgpulease.so", *SOURCE.glob("*.c"), "-ldl"], check=True)
    return folder / "libgpulease.so"


def build_program(folder, *flags, linked=()):
    subprocess.run([*_CC, *flags, "-shared", "-o", folder / "libstandin.so", HERE / "stand_in.c"], check=True)
    cuda = "-shared", f"-Wl,-soname,{LIBCUDA}", "-o", folder / LIBCUDA, HERE / "stand_in_cuda.c"
    subprocess.run([*_CC, *flags, *cuda], check=True)
    libraries = f"-L{folder}", "-Wl,-rpath,$ORIGIN,--no-as-needed", *linked, "-lstandin", f"-l:{LIBCUDA}", "-pthread"
    subprocess.run([*_CC, *flags, "-o", folder / "program", HERE / "program.c", *libraries], check=True)
    return folder / "program"


class Program:
    def __init__(self, argv, folder, env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(argv, cwd=folder, env=os.environ | env, text=True, **pipes)

    def send(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def receive(self):
        line = self.process.stdout.readline()
        assert line, f"it ended with {self.process.wait()}: {self.process.stderr.read()}"
        return [int(word) for word in line.split()]

    def __call__(self, *words):
        self.send(*words)
        return self.receive()

    def alloc(self, handle, mib, card=0):
        return self("alloc", card, handle, int(mib * MIB))[0]

    def end(self):
        """Returns what it wrote to stderr."""
        _, complaints = self.process.communicate()
        assert self.process.returncode == 0, complaints
        return complaints

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Pod:
    def __init__(self, folder, argv, env):
        self.folder, self._argv, self._env, self._programs = folder / "pod", argv, env, []
        (folder / "nvidia-uvm").touch()

    def grant(self, *limits_mib, uuids=UUIDS):
        limits = dict(zip(uuids, limits_mib, strict=False))
        cap_files.create(self.folder, "id", "pod/demo -n team", limits)
        cap_files.set_limits(self.folder, limits)

    def start(self, cards=UUIDS, **env):
        env = self._env | {"STAND_IN_CARDS": ",".join(cards)} | env
        self._programs.append(Program(self._argv, self.folder.parent, env))
        return self._programs[-1]

    @property
    def counted(self):
        return list(cap_files.counted_mib(self.folder).values())

    def close(self):
        for program in self._programs:
            if program.process.poll() is None:
                program.kill()
