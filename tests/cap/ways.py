"""Tries to take 8 GiB in the named way, through CUDA's driver API. It prints the error that stopped it, the result of a
call after that, and the card's size in MiB. Then it holds what it has until its input ends."""

import ctypes
import struct
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

STEP = 256 << 20
FLOAT, ON_DEVICE, PINNED, ATTACH_GLOBAL, STACK_SIZE, HEAP_SIZE = 0x20, 1, 1, 1, 0, 2
# The device's heap is set aside at the first launch of a kernel that calls malloc.
CALLS_MALLOC = b"""
.version 7.0
.target sm_70
.address_size 64
.extern .func (.param .b64 result) malloc (.param .b64 size);
.visible .entry take(.param .u64 out) {
    .reg .b64 %r<3>;
    .param .b64 size;
    .param .b64 result;
    st.param.b64 [size], 1048576;
    call.uni (result), malloc, (size);
    ld.param.b64 %r1, [result];
    ld.param.u64 %r2, [out];
    st.u64 [%r2], %r1;
    ret;
}
"""

cuda = ctypes.CDLL("libcuda.so.1")
pointer, handle, size = c_uint64(), c_void_p(), c_size_t(STEP)


def packed(layout, *values):
    """A struct that begins with these, and is zero from there on."""
    return ctypes.create_string_buffer(struct.pack(layout, *values), 256)


def plain():
    return cuda.cuMemAlloc_v2(byref(pointer), size)


def pitched():
    return cuda.cuMemAllocPitch_v2(byref(pointer), byref(c_size_t()), c_size_t(16384), c_size_t(16384), 4)


def from_pool():
    return cuda.cuMemAllocAsync(byref(pointer), size, None)


def array():
    return cuda.cuArrayCreate_v2(byref(handle), packed("NNII", 8192, 8192, FLOAT, 1))


def mipmap():
    return cuda.cuMipmappedArrayCreate(byref(handle), packed("NNNII", 8192, 8192, 0, FLOAT, 1), 1)


def virtual():
    return cuda.cuMemCreate(byref(pointer), size, packed("IIIi", PINNED, 0, ON_DEVICE, 0), c_uint64(0))


def graph():
    made, runnable = c_void_p(), c_void_p()
    parameters = packed("IIIi72xPNN", PINNED, 0, ON_DEVICE, 0, 0, 0, STEP)
    return (
        cuda.cuGraphCreate(byref(made), 0)
        or cuda.cuGraphAddMemAllocNode(byref(handle), made, None, c_size_t(0), parameters)
        or cuda.cuGraphInstantiateWithFlags(byref(runnable), made, c_uint64(0))
        or cuda.cuGraphLaunch(runnable, None)
    )


def stack():
    return cuda.cuCtxSetLimit(STACK_SIZE, c_size_t(256 << 10))


def heap():
    module, arguments = c_void_p(), (c_void_p * 1)(ctypes.addressof(pointer))
    assert plain() == 0
    if error := cuda.cuCtxSetLimit(HEAP_SIZE, c_size_t(32 * STEP)) or cuda.cuModuleLoadData(
        byref(module), CALLS_MALLOC
    ):
        assert error in (2, 701), f"the kernel does not load: {error}"
        return error
    return cuda.cuModuleGetFunction(byref(handle), module, b"take") or cuda.cuLaunchKernel(
        handle, *[1] * 6, 0, None, arguments, None
    )


def managed():
    return cuda.cuMemAllocManaged(byref(pointer), size, ATTACH_GLOBAL) or cuda.cuMemPrefetchAsync(
        pointer, size, 0, None
    )


def main(way):
    context, total = c_void_p(), c_size_t()
    take = from_pool if way == "async" else globals()[way]
    error = cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(byref(context), 0) or cuda.cuCtxSetCurrent(context)
    for _ in range(1 if way in ("stack", "heap") else 32):
        error = error or take()
    afterwards = cuda.cuCtxSynchronize() or cuda.cuMemGetInfo_v2(byref(c_size_t()), byref(total))
    print((error, afterwards, total.value >> 20), flush=True)
    sys.stdin.read()


main(sys.argv[1])
