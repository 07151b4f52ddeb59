"""Learns when a task's GPU work is done, whichever framework queued it."""

import ctypes
from ctypes import byref, c_void_p

from freeride.system import cuda

_EVENT_DISABLE_TIMING = 2


def _check(result: int) -> None:
    if result:
        name = ctypes.c_char_p()
        cuda.driver().cuGetErrorName(result, byref(name))
        raise RuntimeError(f"the task's GPU work failed: {(name.value or b'').decode()} ({result})")


def _context() -> c_void_p:
    """Returns the task's CUDA context, or null if it has not used the GPU yet. This never creates one."""
    driver, context = cuda.driver(), c_void_p()
    if driver.cuCtxGetCurrent(byref(context)) == 0 and not context:  # other threads may do all the GPU work
        flags, active = ctypes.c_uint(), ctypes.c_int()
        driver.cuDevicePrimaryCtxGetState(0, byref(flags), byref(active))
        if active and driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0:
            driver.cuCtxSetCurrent(context)
    return context


def synchronize() -> None:
    if _context():
        _check(cuda.driver().cuCtxSynchronize())


class StepFence:
    """Lets the host run one step ahead of the GPU, so that the GPU never waits for it between steps."""

    def __init__(self) -> None:
        self._previous = c_void_p()

    def step_queued(self) -> bool:
        """Waits for every earlier step. Before CUDA 12.5 it must wait for this one too, and then returns True."""
        driver, context, event = cuda.driver(), _context(), c_void_p()
        recorded = (
            context
            and hasattr(driver, "cuCtxRecordEvent")
            and driver.cuEventCreate(byref(event), _EVENT_DISABLE_TIMING) == 0
            and driver.cuCtxRecordEvent(context, event) == 0
        )
        previous, self._previous = self._previous, event
        if previous:
            _check(driver.cuEventSynchronize(previous))
            driver.cuEventDestroy_v2(previous)
        if not recorded:
            synchronize()
        return not recorded
