"""What a swap is compared with: python yardsticks.py pinned BYTES REPEATS, or checkpoint PID. It prints JSON."""

import ctypes
import json
import statistics
import sys
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

from freeride.system import cuda

CHECKPOINT_ARGUMENT_BYTES = 64  # all zeros ask for the defaults


def pinned(size_bytes: int, repeats: int) -> dict[str, float]:
    """One copy each way, between memory that is already allocated and pinned."""
    context, on_gpu, on_host, size = c_void_p(), c_uint64(), c_void_p(), c_size_t(size_bytes)
    cuda.call("cuDevicePrimaryCtxRetain", byref(context), 0)
    cuda.call("cuCtxSetCurrent", context)
    cuda.call("cuMemAlloc_v2", byref(on_gpu), size)
    cuda.call("cuMemAllocHost_v2", byref(on_host), size)

    def copy_s(function: str, to: object, source: object) -> float:
        start_s = time.perf_counter()
        cuda.call(function, to, source, size, None)
        cuda.call("cuCtxSynchronize")
        return time.perf_counter() - start_s

    return {
        "out_s": statistics.median(copy_s("cuMemcpyDtoHAsync_v2", on_host, on_gpu) for _ in range(repeats)),
        "in_s": statistics.median(copy_s("cuMemcpyHtoDAsync_v2", on_gpu, on_host) for _ in range(repeats)),
    }


def checkpoint(pid: int) -> dict[str, float]:
    if not hasattr(cuda.driver(), "cuCheckpointProcessLock"):
        sys.exit("this driver has no checkpoint API")

    def calls_s(*verbs: str) -> float:
        start_s = time.perf_counter()
        for verb in verbs:
            cuda.call(f"cuCheckpointProcess{verb}", pid, ctypes.create_string_buffer(CHECKPOINT_ARGUMENT_BYTES))
        return time.perf_counter() - start_s

    return {"out_s": calls_s("Lock", "Checkpoint"), "in_s": calls_s("Restore", "Unlock")}


if __name__ == "__main__":
    cuda.call("cuInit", 0)
    print(json.dumps({"pinned": pinned, "checkpoint": checkpoint}[sys.argv[1]](*map(int, sys.argv[2:]))))
