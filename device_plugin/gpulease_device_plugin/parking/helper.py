"""The program that calls the driver, since a call can hang and only a process can be stopped then.

Its argument is libcuda. It first writes a line: why it cannot work, or nothing. Then it answers each line of
`CALL PID` with CUDA's error code and the process's state. It imports nothing of ours, so that it starts quickly.
"""

import ctypes
import sys

# That of driver 580. Older ones cannot restore a process whose container sees only some of the cards.
_OLDEST_CUDA = 13000
_LOCK_TIMEOUT_MS = 10_000


def main(library: str) -> None:
    version = ctypes.c_int()
    try:
        cuda = ctypes.CDLL(library)
    except OSError as error:
        print(f"the device plugin cannot load libcuda ({error})")
        return
    if cuda.cuDriverGetVersion(ctypes.byref(version)) or version.value < _OLDEST_CUDA:
        print("the node's driver is older than 580")
        return
    if code := cuda.cuInit(0):
        print(f"CUDA does not start in the device plugin (error {code})")
        return
    print(flush=True)
    for line in sys.stdin:
        call, pid = line.split()
        # Each call's argument has this size at most. GetState writes its answer there.
        argument = (ctypes.c_uint32 * 16)(_LOCK_TIMEOUT_MS if call == "Lock" else 0)
        code = getattr(cuda, f"cuCheckpointProcess{call}")(int(pid), argument)
        print(code, argument[0], flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
