"""A tenant for the rows of calls.txt. `prepare` makes what a row needs, and `make` returns what its call gave."""

import sys
from ctypes import byref, c_size_t, c_uint32, c_uint64, create_string_buffer
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
import tenant

_PREPARATIONS = {
    "POOL_WILL_RELEASE": "cuMemPoolSetAttribute pool, 4, words(); POOL_IS_FREED",
    "POOL_HAS_SPARE": "cuMemPoolSetAttribute pool, 4, words(-1, -1); POOL_IS_FREED; cuCtxSynchronize",
    "POOL_IS_FREED": "cuMemAllocAsync new, size(64 << 20), stream; cuMemFreeAsync made, stream",
    "CREATE": "cuMemCreate new, page, words(1, 0, 1), zero",
    "RESERVE": "cuMemAddressReserve new, page, zero, zero, zero",
    "MAP": "CREATE; RESERVE; cuMemMap made, page, zero, made_before, zero",
    "ALLOW": "cuMemSetAccess made, page, words(1, 0, 3), size(1)",
    "LAUNCH": "cuLaunchKernel kernel, 1, 1, 1, 1, 1, 1, 0, stream, None, None",
    "LIBRARY": "cuLibraryLoadData new, PTX, None, None, 0, None, None, 0",
    "KERNEL": 'LIBRARY; cuLibraryGetKernel new, made, b"nothing"',
    "GRAPH": "cuStreamBeginCapture_v2 stream, RELAXED; LAUNCH; cuStreamEndCapture stream, new",
    "RUNNABLE": "GRAPH; cuGraphInstantiateWithFlags new, made, zero",
}
BLOCKING, RELAXED = 1, 2
size, zero, page = c_size_t, c_uint64(0), c_size_t(2 << 20)
made, made_before, host_memories = c_uint64(), c_uint64(), []


def words(*first):
    """A struct that begins with these, and is zero from there on."""
    return (c_uint32 * 64)(*first)


def host_memory():
    host_memories.append(create_string_buffer(1 << 18))
    return host_memories[-1]


def rows():
    """A copy of two rows, from the pinned memory to the card."""
    host, card = 1, 2
    return (c_uint64 * 16)(0, 0, host, tenant.pinned.value, 0, 0, 8, 0, 1, card, 0, tenant.memory.value, 0, 8, 8, 2)


def make(row):
    global made, made_before
    name, _, arguments = row.partition("<-")[0].strip().partition(" ")
    out, new = create_string_buffer(128), c_uint64()
    values = eval(f"[{arguments}]", vars(tenant) | globals() | {"out": out, "new": byref(new)})
    code = getattr(tenant.cuda, name)(*values)
    if new.value:
        made, made_before = new, made
    return code, out.raw.rstrip(b"\0")


def prepare(row):
    """Returns the first error, or 0."""
    for step in filter(None, map(str.strip, row.partition("<-")[2].split(";"))):
        if code := prepare(f"<- {_PREPARATIONS[step]}") if step in _PREPARATIONS else make(step)[0]:
            return code
    return 0


if __name__ == "__main__":
    for line in sys.stdin:
        print(repr(eval(line, vars(tenant) | globals())), flush=True)
