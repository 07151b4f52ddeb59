"""What a task's queue, held at the gate, adds to each of the trainer's launches, isolated and under MPS.

Example: python bench/held_queue.py
"""

import argparse
import contextlib
import ctypes
import mmap
import signal
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent))  # a child starts with -P

from harness import common, mps

from freeride.errors import FreeRideError
from freeride.system import cuda, devices
from freeride.system.processes import Child

EMPTY_KERNEL = b".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry empty() { ret; }\n"
LAUNCHES, REPEATS, TASKS = 500, 9, 4
PORTABLE_AND_MAPPED, EQUAL = 3, 1


def serve() -> None:
    """Each order queues empty kernels behind a stream wait. The reply to `open` is the µs that each then took."""
    context, module, kernel, on_gpu = (ctypes.c_void_p() for _ in range(4))
    cuda.call("cuInit", 0)
    cuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    cuda.call("cuCtxSetCurrent", context)
    is_open = ctypes.c_uint32.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
    cuda.call("cuMemHostRegister_v2", ctypes.byref(is_open), ctypes.c_size_t(mmap.PAGESIZE), PORTABLE_AND_MAPPED)
    cuda.call("cuMemHostGetDevicePointer_v2", ctypes.byref(on_gpu), ctypes.byref(is_open), 0)
    cuda.call("cuModuleLoadData", ctypes.byref(module), EMPTY_KERNEL)
    cuda.call("cuModuleGetFunction", ctypes.byref(kernel), module, b"empty")
    launch = "cuLaunchKernel", kernel, 1, 1, 1, 32, 1, 1, 0, None, None, None
    cuda.call(*launch)
    cuda.call("cuCtxSynchronize")
    try:
        for order in sys.stdin:
            start_ns = time.monotonic_ns()
            if order.strip() == "hold":
                is_open.value = 0
                cuda.call("cuStreamWaitValue32_v2", None, on_gpu, 1, EQUAL)
                for _ in range(LAUNCHES):
                    cuda.call(*launch)
            else:
                is_open.value = 1
                cuda.call("cuCtxSynchronize")
            print((time.monotonic_ns() - start_ns) / LAUNCHES / 1000, flush=True)
    finally:
        is_open.value = 1
        cuda.call("cuCtxSynchronize")  # an MPS client must not end with work in flight


def _order(child: Child, order: str) -> float:
    print(order, file=child.process.stdin, flush=True)
    if not (reply := child.process.stdout.readline()):
        child.process.wait()
        child.require_alive("a process on the GPU")
    return float(reply)


def _launch_us(child: Child, repeats: int = REPEATS) -> float:
    times_us = []
    for _ in range(repeats):
        _order(child, "hold")
        times_us.append(_order(child, "open"))
    return round(statistics.median(times_us), 2)


def measure(environment: dict[str, str]) -> dict[str, float | list[float]]:
    with contextlib.ExitStack() as stack:

        def start(**more: str) -> Child:
            child = Child([__file__, "--serve"], environment | more, talks=True, end_signal=signal.SIGINT)
            _launch_us(stack.enter_context(child), 1)
            return child

        trainer = start()
        tasks = [start(CUDA_MPS_CLIENT_PRIORITY="1") for _ in range(TASKS)]
        alone_us, beside_us = _launch_us(trainer), []
        for task in tasks:
            _order(task, "hold")
            beside_us.append(_launch_us(trainer))
            _order(task, "open")
    return {"alone_us": alone_us, "beside_each_task_us": beside_us}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve()
        return
    if not (gpus := devices.visible_gpus()):
        raise FreeRideError("no GPU is visible")
    on_gpu = {"CUDA_VISIBLE_DEVICES": gpus[0]}
    report = {"isolated": measure(on_gpu)}
    with mps.daemon(gpus[0]) as variables:
        report["mps"] = measure(on_gpu | variables)
    if options.json:
        common.print_json(report)
        return
    rows = [[mode, *map(str, figures.values())] for mode, figures in report.items()]
    common.print_markdown(["Sharing", "A launch alone, µs", "Beside each held task, µs"], rows)


if __name__ == "__main__":
    common.run(main)
