"""Posts a call late by stopping the stream in front of it. The host goes on, and keeps its head start on the GPU."""

import abc
import ctypes
import functools
from ctypes import c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from freeride.bus import native

_PORTABLE_AND_MAPPED = 3
_AT_LEAST = 0


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call_driver(name: str, *arguments: object) -> None:
    if result := getattr(_driver(), name)(*arguments):
        raise OSError(f"{name} gave CUDA error {result}")


class Latch(abc.ABC):
    """native/latch.c is its timer. A subclass has the stream."""

    def __init__(self) -> None:
        self._core = native.library()
        if not (address := self._core.fr_latch_make()):
            raise OSError("cannot start the latch's timer")
        self._address: int = address
        self.fields = native.LatchFields.from_address(address)
        self._stream = 0

    def draw(self, stream: int) -> "Stop | None":
        """None while another stream has stops ahead of it: they open in order, which two streams might not keep."""
        if stream != self._stream and self.fields.drawn != self.fields.opened:
            return None
        self._stream = stream
        return Stop(self, self._core.fr_latch_draw(self._address))

    @abc.abstractmethod
    def queue(self, number: int) -> None: ...

    def open_at(self, number: int, at_ns: int) -> None:
        self._core.fr_latch_open_at(self._address, number, max(0, at_ns))


class Stop(NamedTuple):
    latch: Latch
    number: int

    def queue(self) -> None:
        self.latch.queue(self.number)

    def open_at(self, at_ns: int) -> None:
        self.latch.open_at(self.number, at_ns)

    @property
    def opened_ns(self) -> int:
        """0 while it is shut."""
        fields = self.latch.fields
        return int(fields.opened_ns) if (fields.opened - self.number) % 2**32 < 2**31 else 0


class GpuLatch(Latch):
    def __init__(self, gpu_index: int) -> None:
        super().__init__()
        context, on_device = c_void_p(), c_uint64()
        call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu_index)
        call_driver("cuCtxSetCurrent", context)
        call_driver("cuMemHostRegister_v2", c_void_p(self._address), c_uint64(native.LATCH_BYTES), _PORTABLE_AND_MAPPED)
        call_driver("cuMemHostGetDevicePointer_v2", ctypes.byref(on_device), c_void_p(self._address), 0)
        self._reached = c_uint64(on_device.value + native.LatchFields.reached.offset)
        self._opened = c_uint64(on_device.value + native.LatchFields.opened.offset)

    def queue(self, number: int) -> None:
        # In this order: a wait with no write before it would be one that the timer does not know of.
        call_driver("cuStreamWriteValue32_v2", c_void_p(self._stream), self._reached, c_uint32(number), 0)
        call_driver("cuStreamWaitValue32_v2", c_void_p(self._stream), self._opened, c_uint32(number), _AT_LEAST)
