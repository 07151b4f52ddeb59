"""A task or a trainer on the stand-in driver. It knows nothing of FreeRide, unless it trains."""

import ctypes
import itertools
import os
import select
import signal
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

driver = ctypes.CDLL("libcuda.so.1")
finished = c_uint()
values = (c_void_p * 1)(ctypes.addressof(argument := c_void_p(ctypes.addressof(finished))))


def launch(kernel_us, stream=None):
    return driver.cuLaunchKernel(byref(kernel_us), 1, 1, 1, 1, 1, 1, 0, stream, values, None)


def make_context():
    return driver.cuDevicePrimaryCtxRetain(byref(c_void_p()), 0)


def computes(kernel_us, depth, stream_count=1):
    """Keeps `depth` kernels queued."""
    make_context()
    kernel, streams = c_uint64(int(kernel_us)), [c_void_p() for _ in range(int(stream_count))]
    for stream in streams:
        driver.cuStreamCreate(byref(stream), 0)
    for queued in itertools.count():
        while queued - finished.value >= int(depth):
            time.sleep(0.0002)
        launch(kernel, streams[queued % len(streams)])


def computes_in_two_processes(first_kernel_us, second_kernel_us, depth):
    computes(first_kernel_us if os.fork() else second_kernel_us, depth)


def computes_until_sigint(*arguments):
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGINT, lambda *_: ctypes.CDLL(None).exit(0))
    computes(*arguments)


def holds(gib):
    make_context()
    result = driver.cuMemAlloc_v2(byref(c_uint64()), c_size_t(int(gib) << 30))
    os.write(1, b"%d\n" % result)  # in one piece, since tests read it as soon as anything is there
    time.sleep(1000)


def serves(path):
    """Computes for as long as the file exists."""
    make_context()
    take("plain", 1)
    kernel = c_uint64(500)
    while True:
        launch(kernel)
        driver.cuCtxSynchronize()
        while not os.path.exists(path):
            time.sleep(0.005)


def take(way, gib):
    address, size = byref(c_uint64()), c_size_t(int(gib) << 30)
    if way == "graph":
        driver.cuStreamBeginCapture_v2(None, 0)
        driver.cuStreamEndCapture(None, byref(graph := c_void_p()))
        return driver.cuGraphInstantiateWithFlags(byref(c_void_p()), graph, c_uint64())
    if way == "looked-up":
        driver.cuGetProcAddress_v2(b"cuMemAlloc", byref(found := c_void_p()), 12000, c_uint64(), None)
        return ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t)(found.value)(address, size)
    return {
        "plain": lambda: driver.cuMemAlloc_v2(address, size),
        "stream-ordered": lambda: driver.cuMemAllocAsync(address, size, None),
        "pool": lambda: driver.cuMemAllocFromPoolAsync(address, size, None, None),
        "virtual": lambda: driver.cuMemCreate(address, size, (c_int * 8)(1, 0, 1), c_uint64()),
        "context": make_context,
        "module": lambda: driver.cuModuleLoadData(address, b""),
        "launch": lambda: launch(c_uint64(1)),
    }[way]()


def free_gib():
    driver.cuMemGetInfo_v2(byref(free := c_size_t()), byref(c_size_t()))
    return free.value >> 30


def grows(way, *gibs):
    print(free_gib(), *(take(way, gib) for gib in gibs))


def trains(gpu):
    """Takes as many GiB as each line of its input says, and prints the driver's answer."""
    import freeride

    take("plain", 1)
    while True:
        freeride.step()
        with freeride.bubble(gpu):
            has_line = select.select([sys.stdin], [], [], 0.03)[0]
        if has_line:
            if not (line := sys.stdin.readline()):
                return
            print(take("plain", line), flush=True)


def obeys():
    """Evaluates each line of its input, and prints the result."""
    make_context()
    take("plain", 1)
    for line in sys.stdin:
        print(eval(line), flush=True)


def compute(seconds, stream=None):
    """Returns at once, as a host that runs ahead does."""
    return launch(c_uint64(int(seconds * 1e6)), stream)


def new_stream():
    driver.cuStreamCreate(byref(stream := c_void_p()), 0)
    return stream


def alternates(cycles, compute_s, wait_s):
    """As an RL trainer does, with no call that could be hooked."""
    make_context()
    take("plain", 1)
    for _ in range(int(cycles)):
        compute(float(compute_s))
        driver.cuCtxSynchronize()
        time.sleep(float(wait_s))


def caches(gpu, kept_gib, cached_gib):
    """Obeys, as a hooked PyTorch trainer whose allocator keeps what a step has freed."""
    import freeride

    def step():
        if not cache:
            cache.append(c_uint64())
            assert driver.cuMemAlloc_v2(byref(cache[0]), c_size_t(int(cached_gib) << 30)) == 0
        return compute(0.01)

    def empty_cache():
        while cache:
            driver.cuMemFree_v2(cache.pop())

    def stats(index):
        reserved_bytes = (int(kept_gib) + int(cached_gib) * len(cache)) << 30
        sizes = {"reserved_bytes": reserved_bytes, "active_bytes": int(kept_gib) << 30}
        return {name: {"all": {"current": size_bytes}} for name, size_bytes in sizes.items()}

    cache = []
    with freeride.bubble(gpu):
        take("plain", int(kept_gib) - 1)
    cuda = SimpleNamespace(empty_cache=empty_cache, memory_stats_as_nested_dict=stats, set_device=int)
    cuda.is_initialized, cuda.current_device, cuda.device_count = lambda: True, lambda: 0, lambda: 1
    cuda.get_device_properties = lambda index: SimpleNamespace(uuid=gpu.removeprefix("GPU-"))
    sys.modules["torch"] = SimpleNamespace(cuda=cuda)
    globals().update(step=step, cache=cache)
    obeys()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    sys.stdout.flush()
    os._exit(0)
