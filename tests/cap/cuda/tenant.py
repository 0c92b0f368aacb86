"""A CUDA program. It answers each line, a Python expression, with its value. CUDA's calls give 0 for success.

It imports only what Python brings, since it also runs in the pods of the end-to-end tests.
"""

import ctypes
import hashlib
import sys
import threading
from ctypes import byref, c_float, c_size_t, c_uint32, c_uint64, c_void_p, create_string_buffer

cuda = ctypes.CDLL("libcuda.so.1")
context, stream, began, ended, module, kernel, pinned, pool = (c_void_p() for _ in range(8))
memory, handle = c_uint64(), c_uint64()
PTX = b".version 8.0\n.target sm_70\n.address_size 64\n.visible .entry nothing() { ret; }"
ON_CARD, ON_HOST, ON_NUMA_NODE = 1, 2, 3
WRITE_COMBINED = 4


def start(card=0):
    return cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(byref(context), card) or cuda.cuCtxSetCurrent(context)


def allocate(mib):
    return cuda.cuMemAlloc_v2(byref(memory), c_size_t(mib << 20))


def allocate_managed(mib):
    return cuda.cuMemAllocManaged(byref(memory), c_size_t(mib << 20), 1)


def allocate_from_pool(mib):
    return cuda.cuMemAllocAsync(byref(memory), c_size_t(mib << 20), stream)


def keep_pool_memory():
    """As PyTorch has it: the pool gives nothing back by itself."""
    release_threshold = 4
    return cuda.cuDeviceGetDefaultMemPool(byref(pool), 0) or cuda.cuMemPoolSetAttribute(
        pool, release_threshold, byref(c_uint64(-1))
    )


def pin(mib, flags=0):
    return cuda.cuMemHostAlloc(byref(pinned), c_size_t(mib << 20), flags)


def create(mib, where=ON_CARD, exportable=False):
    return cuda.cuMemCreate(byref(handle), c_size_t(mib << 20), (c_uint32 * 8)(1, exportable, where), c_uint64(0))


def map_created(mib, where=ON_CARD):
    size, zero, read_and_write = c_size_t(mib << 20), c_uint64(0), 3
    return (
        cuda.cuMemAddressReserve(byref(memory), size, zero, zero, zero)
        or cuda.cuMemMap(memory, size, zero, handle, zero)
        or cuda.cuMemSetAccess(memory, size, (c_uint32 * 3)(where, 0, read_and_write), c_size_t(1))
    )


def free():
    return cuda.cuMemFree_v2(memory)


def fill():
    while not (code := allocate(2)):
        pass
    return code


def free_and_total():
    left, total = c_size_t(), c_size_t()
    return cuda.cuMemGetInfo_v2(byref(left), byref(total)) or (left.value >> 20, total.value >> 20)


def write(text, mib=4):
    """Fills the start of the last allocation with a pattern that depends on the text."""
    return cuda.cuMemcpyHtoD_v2(memory, hashlib.shake_128(text.encode()).digest(mib << 20), c_size_t(mib << 20))


def holds(text, mib=4):
    found = create_string_buffer(mib << 20)
    code = cuda.cuMemcpyDtoH_v2(found, memory, c_size_t(mib << 20))
    return code or found.raw == hashlib.shake_128(text.encode()).digest(mib << 20)


def launch():
    return cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, None, None)


def synchronize():
    return cuda.cuCtxSynchronize()


def work():
    """Leaves work that nobody has waited for."""
    return (
        allocate(8)
        or cuda.cuStreamCreate(byref(stream), 1)
        or cuda.cuEventCreate(byref(began), 0)
        or cuda.cuEventCreate(byref(ended), 0)
        or pin(1)
        or cuda.cuModuleLoadData(byref(module), PTX)
        or cuda.cuModuleGetFunction(byref(kernel), module, b"nothing")
        or cuda.cuEventRecord(began, stream)
        or launch()
        or cuda.cuEventRecord(ended, stream)
        or cuda.cuMemcpyDtoHAsync_v2(pinned, memory, c_size_t(8), stream)
    )


def synchronize_and_query():
    """Returns the calls' codes, and the time between the events."""
    elapsed = c_float()
    codes = {
        cuda.cuStreamSynchronize(stream),
        cuda.cuStreamQuery(stream),
        cuda.cuEventQuery(ended),
        cuda.cuEventSynchronize(ended),
        cuda.cuEventElapsedTime_v2(byref(elapsed), began, ended),
        cuda.cuStreamSynchronize(None),
        synchronize(),
    }
    return tuple(codes), elapsed.value


class Pollers:
    """Threads that synchronize and query without a pause."""

    def start(self, count):
        self._answers, self._stop = set(), threading.Event()
        self._threads = [threading.Thread(target=self._poll) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def stop(self):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        return self._answers

    def _poll(self):
        cuda.cuCtxSetCurrent(context)
        while not self._stop.is_set():
            self._answers.add(synchronize_and_query())


pollers = Pollers()

if __name__ == "__main__":
    for line in sys.stdin:
        print(repr(eval(line)), flush=True)
