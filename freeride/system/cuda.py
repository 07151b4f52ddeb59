"""The CUDA driver, for the few calls that FreeRide makes from Python."""

import ctypes
import functools


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    """Calls a function of the driver, and raises OSError if it fails."""
    if result := getattr(driver(), name)(*arguments):
        raise OSError(f"{name} gave CUDA error {result}")
