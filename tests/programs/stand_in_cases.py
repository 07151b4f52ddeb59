"""Drives the stand-in driver as a side task would, while playing the trainer too. Prints what it saw."""

import ctypes
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

from freeride.bus import native
from freeride.bus.page import Page
from freeride.worker.context import Context
from freeride.worker.pacing import Pacer

KERNELS = 200
driver = ctypes.CDLL("libcuda.so.1")
page = Page(Path(os.environ["FREERIDE_PAGE"]))
finished, kernel_us = c_uint(), c_uint64(1000)
Launch = ctypes.CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
Lookup = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, c_void_p, c_int, c_uint64, c_void_p)


def address(function):
    return ctypes.cast(function, c_void_p).value


def look_up(lookup, name, flags=0, version=12000):
    found = c_void_p()
    assert Lookup(lookup)(name, byref(found), version, flags, None) == 0
    return found.value


def queue(count=KERNELS, through=None, stream=None):
    launch, values = Launch(through or address(driver.cuLaunchKernel)), (c_void_p * 1)()
    values[0] = ctypes.addressof(argument := c_void_p(ctypes.addressof(finished)))  # noqa: F841
    for _ in range(count):
        assert launch(ctypes.addressof(kernel_us), 1, 1, 1, 1, 1, 1, 0, stream, values, None) == 0


def new_stream():
    driver.cuStreamCreate(byref(stream := c_void_p()), 0)
    return stream


def open_gate():
    page.open(page.epoch, 10**12)
    page.announce()


def settled():
    time.sleep(0.1)
    return finished.value


def stop_midway():
    while_shut = settled()
    open_gate()
    while finished.value < 10:
        time.sleep(0.0005)
    page.close()
    at_close, after_close = finished.value, settled()
    open_gate()
    driver.cuCtxSynchronize()
    return {"while_shut": while_shut, "at_close": at_close, "after_close": after_close, "in_the_end": finished.value}


def by_dlsym():
    queue()
    return stop_midway()


def by_linking():
    queue(through=address(ctypes.CDLL("liblinked.so").launch))
    return stop_midway()


def by_proc_address(flags=0):
    lookup = look_up(address(driver.cuGetProcAddress_v2), b"cuGetProcAddress")
    queue(through=look_up(lookup, b"cuLaunchKernel", flags))
    return stop_midway()


def per_thread_stream():
    return by_proc_address(flags=2)


def two_streams():
    streams = [new_stream(), new_stream()]
    for index in range(KERNELS):
        queue(1, stream=streams[index % 2])
    return stop_midway()


def capture(count=KERNELS):
    stream, graph = new_stream(), c_void_p()
    driver.cuStreamBeginCapture_v2(stream, 0)
    queue(count, stream=stream)
    driver.cuStreamEndCapture(stream, byref(graph))
    return graph


def instantiate(graph):
    executable = c_void_p()
    assert driver.cuGraphInstantiateWithFlags(byref(executable), graph, c_uint64()) == 0
    return executable


def captured_graph():
    driver.cuGraphLaunch(instantiate(capture()), None)
    return stop_midway()


def updated_graph():
    """Between the two captures the gate learns the kernel's length, which would space its waits otherwise."""
    executable = instantiate(capture())
    open_gate()
    for _ in range(3):
        queue(8)
        driver.cuCtxSynchronize()
    page.close()
    finished.value, again = 0, capture()
    assert driver.cuGraphExecUpdate_v2(executable, again, None) == 0
    driver.cuGraphGetNodes(again, None, byref(count := c_size_t()))
    assert count.value == KERNELS
    driver.cuGraphLaunch(executable, None)
    return stop_midway()


def conditional_graph():
    graph = capture(0)
    for _ in range(4):
        driver.stand_in_add_conditional(graph, capture(2))
    driver.stand_in_append(graph, capture(KERNELS - 8))
    driver.cuGraphLaunch(instantiate(graph), None)
    return stop_midway()


def rare_copies():
    """The calls that did their work with the gate shut, or never did it."""
    done, unheld = c_uint.in_dll(driver, "stand_in_rare_copies"), []
    for name in sys.argv[2:]:
        before = done.value
        assert getattr(driver, name)(*[c_uint64()] * 10) == 0
        time.sleep(0.01)
        while_shut = done.value - before
        open_gate()
        driver.cuCtxSynchronize()
        page.close()
        unheld += [name] * ((while_shut, done.value - before) != (0, 1))
    return unheld


def made_context():
    """Whether it was made with the gate shut, and whether it was once that opened."""
    maker = threading.Thread(target=lambda: driver.cuCtxCreate_v2(byref(c_void_p()), 0, 0))
    maker.start()
    maker.join(0.2)
    while_shut = not maker.is_alive()
    open_gate()
    maker.join(10)
    return [while_shut, not maker.is_alive()]


def newer_cuda():
    open_gate()
    driver.cuDevicePrimaryCtxRetain(byref(c_void_p()), 0)
    lookup = address(driver.cuGetProcAddress_v2)
    names = {b"cuLaunchKernel": driver.cuLaunchKernel, b"cuMemAlloc": driver.cuMemAlloc_v2}
    return [look_up(lookup, name, version=14000) == address(wrapper) for name, wrapper in names.items()]


def long_launch_near_a_close():
    """How many kernels of each length run once the supervisor has said that 2 ms of the lease are left."""
    global kernel_us
    open_gate()
    ran, kernels = {}, [c_uint64(100), c_uint64(1000), c_uint64(5000)]
    for kernel_us in kernels:
        queue(40)  # so that the gate learns their length
        driver.cuCtxSynchronize()
        queue(1)
        driver.cuCtxSynchronize()
        before, page.slot(1).lease_left = finished.value, 2000 - native.ANY_LENGTH_US
        queue(5)
        ran[kernel_us.value] = settled() - before
        page.slot(1).lease_left = 0
        driver.cuCtxSynchronize()
    return ran


def one_kernel_of_two_sizes():
    """How many of a step's launches run with 2 ms of the lease left. Only an argument tells that the last is long."""
    kernel, counter, addresses = c_uint64(2**64 - 1), c_void_p(ctypes.addressof(finished)), itertools.count(0, 4096)

    def step():
        for length_us in (1000, 1000, 1000, 5000):
            arguments = [counter, c_uint64(length_us), c_void_p(0x7F00_4000_0000 + next(addresses))]
            values = (c_void_p * 3)(*map(ctypes.addressof, arguments))
            assert driver.cuLaunchKernel(byref(kernel), 1, 1, 1, 1, 1, 1, 0, None, values, None) == 0

    open_gate()
    for _ in range(8):
        step()
        driver.cuCtxSynchronize()
    before, page.slot(1).lease_left = finished.value, 2000 - native.ANY_LENGTH_US
    step()
    return settled() - before


def slow_start():
    """How many waits 200 short kernels get, once 40 more have followed three that seemed long."""
    open_gate()
    for kernel_us.value, count in [(20000, 1)] * 4 + [(10, 1)] * 40 + [(10, KERNELS)]:
        before = c_int.in_dll(driver, "stand_in_waits").value
        queue(count)
        driver.cuCtxSynchronize()
    return c_int.in_dll(driver, "stand_in_waits").value - before


def waits_by_kernel_length():
    waits, counts = c_int.in_dll(driver, "stand_in_waits"), {}
    kernel_us.value, page.fields.usual_ns = int(sys.argv[2]), int(sys.argv[3]) * 10**6
    page.fields.time_slices = native.SLICES_WORK
    open_gate()
    for phase in ("learning", "learned"):
        before = waits.value
        queue()
        driver.cuCtxSynchronize()
        counts[phase] = waits.value - before
    page.close()
    queue(1)
    return counts | {"slipped_through": settled() - 2 * KERNELS}


def large_copy():
    source = os.urandom(20 * 2**20 + 3)
    target = ctypes.create_string_buffer(len(source))
    driver.cuMemcpyHtoDAsync_v2(target, source, c_size_t(len(source)), None)
    settled()
    held = not any(target.raw[:64])
    open_gate()
    driver.cuCtxSynchronize()
    return {"held": held, "pieces": c_int.in_dll(driver, "stand_in_copies").value, "whole": target.raw == source}


def capped_memory():
    """In MiB, under a limit of 1000 of which the context takes 100."""
    slot, held = page.slot(1), c_uint64()
    slot.gpu_limit_bytes, slot.gpu_unseen_bytes = 1000 << 20, 100 << 20
    allocate, free, *rest = {
        "plain": (driver.cuMemAlloc_v2, driver.cuMemFree_v2),
        "stream-ordered": (driver.cuMemAllocAsync, driver.cuMemFreeAsync, None),
        "virtual": (driver.cuMemCreate, driver.cuMemRelease, (c_int * 8)(1, 0, 1), c_uint64()),
    }[sys.argv[2]]

    def take(mib):
        return allocate(byref(held), c_size_t(mib << 20), *rest)

    def shown():
        driver.cuMemGetInfo_v2(byref(left := c_size_t()), byref(total := c_size_t()))
        return [left.value >> 20, total.value >> 20]

    seen = [shown(), take(600), shown(), take(301), slot.gpu_refused_bytes >> 20]
    free(held, None)
    seen += [shown(), take(500)]
    if os.fork() == 0:
        os._exit(10 * take(301) + take(300))
    return [*seen, os.waitstatus_to_exitcode(os.wait()[1])]


def mapped_memory():
    """In MiB: what counts against the cap after each call."""
    handle, seen = c_uint64(), []
    size, first, second = c_size_t(100 << 20), c_uint64(1 << 40), c_uint64((1 << 40) + (100 << 20))
    calls = [
        (driver.cuMemCreate, byref(handle), size, (c_int * 8)(1, 0, 1), c_uint64()),
        (driver.cuMemMap, first, size, c_size_t(), handle, c_uint64()),
        (driver.cuMemMap, second, size, c_size_t(), handle, c_uint64()),
        (driver.cuMemRelease, handle),
        (driver.cuMemRetainAllocationHandle, byref(handle), c_uint64(first.value + 4096)),
        (driver.cuMemUnmap, first, c_size_t(200 << 20)),
        (driver.cuMemRelease, handle),
    ]
    for function, *arguments in calls:
        assert function(*arguments) == 0
        seen.append(page.slot(1).gpu_users[0].bytes >> 20)
    return seen


def child_with_its_own_environment():
    """What a child that is started in each way knows of the task."""
    shown = ["/bin/sh", "-c", 'echo "$LD_PRELOAD $FREERIDE_OWNER $MINE"']
    ways = [{}, {"close_fds": False}]  # by vfork and exec, and by posix_spawn
    lines = [subprocess.check_output(shown, env={"MINE": "1"}, text=True, **way) for way in ways]
    return [*lines, subprocess.check_output(["env", "-i", "MINE=1", *shown], text=True)]


def long_kernels():
    kernel_us.value = int(float(sys.argv[2]) * 1e6)
    queue(4)
    driver.cuCtxSynchronize()
    time.sleep(0.6)  # an idle GPU is no overrun


def rtld_next():
    return ctypes.CDLL("liblinked.so").next_has_the_driver()


def counted_steps():
    seen = []
    open_gate()
    for _ in Context("cuda", Pacer(lambda steps, _: seen.append([steps, finished.value]))).steps(range(5)):
        queue(10)
    return seen


print(json.dumps(globals()[sys.argv[1]]()), flush=True)
os._exit(0)
