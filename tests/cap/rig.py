"""Building the library and the fake driver, and running programs under them as one pod."""

import os
import shutil
import subprocess
from pathlib import Path

from gpulease_device_plugin.capping import cap_files
from tests.support.libcuda import build_fake_driver

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "device_plugin/cap"
UUIDS = [f"GPU-{index:08x}-0000-4000-8000-5eed00000000" for index in range(3)]
MIB = 1 << 20
OK, NO_MEMORY = 0, 0x51

_CC = ("cc", "-std=c11", "-O2", "-g", "-fPIC", "-fno-strict-aliasing", "-pthread")


def build_library(folder, *flags, source=SOURCE):
    library = folder / cap_files.LIBRARY
    options = "-shared", "-fvisibility=hidden", *flags
    subprocess.run([*_CC, *options, "-o", library, *source.glob("*.c"), "-ldl"], check=True)
    return library


def build_program(folder, *flags):
    """program.c, which is linked to the fake driver and needs no libcuda."""
    build_fake_driver(folder, *flags)
    libraries = f"-L{folder}", "-Wl,-rpath,$ORIGIN", "-lfakedriver"
    subprocess.run([*_CC, *flags, "-o", folder / "program", HERE / "program.c", *libraries], check=True)
    return folder / "program"


class Process:
    """One that answers each line with a line."""

    def __init__(self, argv, folder, env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(argv, cwd=folder, env=os.environ | env, text=True, **pipes)

    def send(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def receive_line(self):
        line = self.process.stdout.readline()
        assert line, f"it ended with {self.process.wait()}: {self.process.stderr.read()}"
        return line

    def end(self):
        """Returns what it wrote to stderr."""
        _, complaints = self.process.communicate()
        assert self.process.returncode == 0, complaints
        return complaints

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Program(Process):
    """program.c"""

    def receive(self):
        return [int(word) for word in self.receive_line().split()]

    def __call__(self, *words):
        self.send(*words)
        return self.receive()

    def alloc(self, handle, mib, card=0):
        return self("alloc", card, handle, int(mib * MIB))[0]


class Pod:
    """The files that the plugin makes for a pod, with the library beside them, and the pod's processes."""

    def __init__(self, folder, library, argv, uuids=UUIDS):
        self.folder, self.uuids, self._argv, self._processes = folder / "pod", uuids, argv, []
        self.folder.mkdir()
        self.library = shutil.copy(library, self.folder)

    def grant(self, *limits_mib):
        limits = dict(zip(self.uuids, limits_mib, strict=False))
        cap_files.create(self.folder, "id", "pod/demo -n team", limits)
        cap_files.set_limits(self.folder, limits)

    def start(self, cards=None, **env):
        return self.run(Program, self._argv, FAKE_CARDS=",".join(cards or self.uuids), **env)

    def run(self, kind, argv, **env):
        self._processes.append(kind(argv, self.folder.parent, {"LD_PRELOAD": self.library} | env))
        return self._processes[-1]

    @property
    def counted(self):
        return list(cap_files.counted_mib(self.folder).values())

    def close(self):
        for process in self._processes:
            if process.process.poll() is None:
                process.kill()
