"""A command on the stand-in driver whose kernels count in GPU memory. It knows nothing of FreeRide.

It prints "ready" once it has its memory, works until the file `finish` exists, and then says whether all is right.
"""

import ctypes
import os
import random
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

MIB = 2**20
driver = ctypes.CDLL("libcuda.so.1")
kernel_us = c_uint64(200)
READ_AND_WRITE = (c_int * 3)(1, 0, 3)


def call(name, *arguments):
    result = getattr(driver, name)(*arguments)
    assert result == 0, f"{name} gave {result}"


def plain(size_bytes):
    call("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(size_bytes))
    return address.value


def stream_ordered(size_bytes):
    call("cuMemAllocAsync", byref(address := c_uint64()), c_size_t(size_bytes), None)
    return address.value


def create(size_bytes):
    call("cuMemCreate", byref(handle := c_uint64()), c_size_t(size_bytes), (c_int * 8)(1, 0, 1), c_uint64())
    return handle


def expandable(size_bytes):
    """As PyTorch's expandable segments are: pieces in one range. One handle is kept, and one released at once."""
    call("cuMemAddressReserve", byref(address := c_uint64()), c_size_t(size_bytes))
    half = c_size_t(size_bytes // 2)
    for offset in (0, half.value):
        call("cuMemMap", c_uint64(address.value + offset), half, c_size_t(), handle := create(half.value), c_uint64())
        if offset:
            call("cuMemRelease", handle)
        else:
            kept_handles.append((handle, address.value, half))
    call("cuMemSetAccess", address, c_size_t(size_bytes), READ_AND_WRITE, c_size_t(1))
    return address.value


def add_one(address, stream=None):
    values = (c_void_p * 1)(ctypes.addressof(argument := c_void_p(address)))  # noqa: F841
    call("cuLaunchKernel", byref(kernel_us), 1, 1, 1, 1, 1, 1, 0, stream, values, None)


def upload(address, data):
    call("cuMemcpyHtoDAsync_v2", c_uint64(address), data, c_size_t(len(data)), None)
    call("cuCtxSynchronize")


def download(address, size_bytes):
    data = ctypes.create_string_buffer(size_bytes)
    call("cuMemcpyDtoHAsync_v2", data, c_uint64(address), c_size_t(size_bytes), None)
    call("cuCtxSynchronize")
    return data.raw


def blocks(noise, size_bytes, count):
    """What an allocation should hold: the count, and then noise. A whole copy would take seconds to fault in."""
    yield 0, count.to_bytes(4, "little")
    for offset in range(4, size_bytes, len(noise)):
        yield offset, noise[: size_bytes - offset]


def capture(address):
    call("cuStreamCreate", byref(stream := c_void_p()), 0)
    call("cuStreamBeginCapture_v2", stream, 0)
    add_one(address, stream)
    while os.path.exists("keep-capturing"):
        print("capturing", flush=True)
        time.sleep(0.05)
    call("cuStreamEndCapture", stream, byref(graph := c_void_p()))
    call("cuGraphInstantiateWithFlags", byref(executable := c_void_p()), graph, c_uint64())
    return executable


def main(mib, *extras):
    call("cuDevicePrimaryCtxRetain", byref(c_void_p()), 0)
    size_bytes = int(mib) * MIB
    # The period is odd, so a part that comes back to another place does not match.
    noises = {allocate(size_bytes): random.randbytes(MIB + 1) for allocate in (plain, stream_ordered, expandable)}
    for address, noise in noises.items():
        for offset, data in blocks(noise, size_bytes, 0):
            upload(address + offset, data)
    first, second, third = noises
    if "exports" in extras:
        call("cuMemExportToShareableHandle", byref(c_int()), kept_handles[0][0])
    graph = capture(first)
    call("cuStreamCreate", byref(other_stream := c_void_p()), 0)
    print("ready", flush=True)

    steps = 0
    while not os.path.exists("finish"):
        call("cuGraphLaunch", graph, None)
        add_one(second)
        add_one(third, other_stream)
        add_one(temporary := stream_ordered(4 * MIB))
        call("cuMemFreeAsync", c_uint64(temporary), None)
        call("cuPointerGetAttribute", byref(c_uint()), 2, c_uint64(first))
        if (steps := steps + 1) % 20 == 0:
            call("cuCtxSynchronize")
    call("cuCtxSynchronize")

    for address, noise in noises.items():
        assert all(download(address + offset, len(data)) == data for offset, data in blocks(noise, size_bytes, steps))
    assert c_int.in_dll(driver, "stand_in_creations").value < 200, "freed blocks were not used again"
    for handle, address, mapped in kept_handles:
        call("cuMemUnmap", c_uint64(address), mapped)
        call("cuMemRelease", handle)
    call("cuMemFree_v2", c_uint64(first))
    print("right", flush=True)


def shares_a_plain_allocation():
    call("cuDevicePrimaryCtxRetain", byref(c_void_p()), 0)
    call("cuIpcGetMemHandle", ctypes.create_string_buffer(64), c_uint64(plain(8 * MIB)))
    print("shared", flush=True)


def resets_its_context(after_s=0):
    call("cuDevicePrimaryCtxRetain", byref(c_void_p()), 0)
    plain(64 * MIB)
    time.sleep(float(after_s))
    call("cuDevicePrimaryCtxReset_v2", 0)
    print("ready", flush=True)
    time.sleep(1000)


kept_handles = []
globals()[sys.argv[1]](*sys.argv[2:])
os._exit(0)
