"""A CUDA client that finds out what MPS does to it.

It prints whether it is a client and whether it is held to LIMIT_BYTES. Given a line, it then keeps the GPU full for a
moment, and prints how many kernels it got through.
"""

import signal
import sys
import time
from ctypes import byref, c_int, c_size_t, c_void_p

from freeride.system import cuda

LIMIT_BYTES = 2**30
START_TIMEOUT_S = 30
RACE_S = 0.4
_MPS_ENABLED = 133
# Many waves of short blocks, since priority only decides whose block goes next.
_BLOCKS, _THREADS, _KERNELS_IN_FLIGHT = 8192, 1024, 8
_SPIN = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry spin() {
    .reg .u32 start, spent;
    .reg .pred goes_on;
    mov.u32 start, %clock;
again:
    mov.u32 spent, %clock;
    sub.u32 spent, spent, start;
    setp.lt.u32 goes_on, spent, 40000;
    @goes_on bra again;
}
"""


def main() -> None:
    signal.alarm(START_TIMEOUT_S)  # a client hangs while the daemon serves another user
    driver, handle, kernel, enabled = cuda.driver(), c_void_p(), c_void_p(), c_int(1)
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(byref(handle), 0) or driver.cuCtxSetCurrent(handle):
        return
    signal.alarm(0)
    driver.cuDeviceGetAttribute(byref(enabled), _MPS_ENABLED, 0)
    is_limited = driver.cuMemAlloc_v2(byref(handle), c_size_t(LIMIT_BYTES + 2**21)) != 0
    if not is_limited:
        driver.cuMemFree_v2(handle)
    driver.cuModuleLoadData(byref(handle), _SPIN)
    driver.cuModuleGetFunction(byref(kernel), handle, b"spin")
    print("client" if enabled else "outside", "limited" if is_limited else "unlimited", flush=True)
    if not sys.stdin.readline():
        return
    count, end_s = 0, time.monotonic() + RACE_S
    while time.monotonic() < end_s:
        for _ in range(_KERNELS_IN_FLIGHT):
            count += driver.cuLaunchKernel(kernel, _BLOCKS, 1, 1, _THREADS, 1, 1, 0, None, None, None) == 0
        driver.cuCtxSynchronize()
    print(count, flush=True)


if __name__ == "__main__":
    main()
