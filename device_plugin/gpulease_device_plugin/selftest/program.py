"""The CUDA program of the self-test. It runs under the cap, and imports nothing of ours, so that it starts quickly.

Its argument is libcuda. It answers each line of `COMMAND [MIB]` with a line: 0, or else CUDA's error code.
"""

import ctypes
import hashlib
import sys

# No code of CUDA's: the pattern has come back changed, or libcuda could not be loaded.
PATTERN_DIFFERS, NO_LIBCUDA = -1, -2
_ATTACH_GLOBAL = 1


class Program:
    """Each public method is a command."""

    def __init__(self, cuda: ctypes.CDLL) -> None:
        self._cuda = cuda
        self._latest = ctypes.c_uint64()  # the address of the last allocation
        self._pattern, self._pattern_at = b"", ctypes.c_uint64()

    def start(self) -> int:
        context = ctypes.c_void_p()
        return int(
            self._cuda.cuInit(0)
            or self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
            or self._cuda.cuCtxSetCurrent(context)
        )

    def allocate(self, mib: int) -> int:
        return self._allocated("cuMemAlloc_v2", mib)

    def allocate_managed(self, mib: int) -> int:
        return self._allocated("cuMemAllocManaged", mib, _ATTACH_GLOBAL)

    def free(self) -> int:
        return int(self._cuda.cuMemFree_v2(self._latest))

    def write(self, mib: int) -> int:
        """Into the last allocation. No two parts of the pattern are alike, so that a shifted copy differs too."""
        self._pattern, self._pattern_at = hashlib.shake_128(b"gpulease").digest(mib << 20), self._latest
        size = ctypes.c_size_t(len(self._pattern))
        return int(self._cuda.cuMemcpyHtoD_v2(self._pattern_at, self._pattern, size)) or self.synchronize()

    def compare(self) -> int:
        found = ctypes.create_string_buffer(len(self._pattern))
        code = int(self._cuda.cuMemcpyDtoH_v2(found, self._pattern_at, ctypes.c_size_t(len(found))))
        return code or (0 if found.raw == self._pattern else PATTERN_DIFFERS)

    def synchronize(self) -> int:
        return int(self._cuda.cuCtxSynchronize() or self._cuda.cuStreamQuery(None))

    def ask_free_memory(self) -> int:
        return int(self._cuda.cuMemGetInfo_v2(ctypes.byref(ctypes.c_size_t()), ctypes.byref(ctypes.c_size_t())))

    def _allocated(self, function: str, mib: int, *flags: int) -> int:
        address = ctypes.c_uint64()
        if not (code := int(getattr(self._cuda, function)(ctypes.byref(address), ctypes.c_size_t(mib << 20), *flags))):
            self._latest = address
        return code


def main(library: str) -> None:
    try:
        program = Program(ctypes.CDLL(library))
    except OSError:
        print(NO_LIBCUDA)
        return
    for line in sys.stdin:
        command, *sizes = line.split()
        print(getattr(program, command)(*map(int, sizes)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
