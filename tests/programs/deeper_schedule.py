"""Prints how many micro-batches of 4 GiB a stage may hold on the stand-in driver, and then takes them all.

torch cannot use that driver, so its three calls for reading a GPU's memory are stood in for too.
"""

import ctypes
import importlib
import sys
from ctypes import byref, c_size_t, c_uint64
from types import SimpleNamespace

MICRO_BATCH_BYTES = 4 << 30
driver, held = ctypes.CDLL("libcuda.so.1"), {"current": 0, "peak": 0}


def mem_get_info(_device):
    driver.cuMemGetInfo_v2(byref(free := c_size_t()), byref(total := c_size_t()))
    return free.value, total.value


def forward():
    assert driver.cuMemAlloc_v2(byref(c_uint64()), c_size_t(MICRO_BATCH_BYTES)) == 0
    held["current"] = held["peak"] = held["peak"] + MICRO_BATCH_BYTES


cuda = SimpleNamespace(
    mem_get_info=mem_get_info,
    get_per_process_memory_fraction=lambda _: 1.0,
    memory_stats_as_nested_dict=lambda _: {"allocated_bytes": {"all": held}, "reserved_bytes": {"all": held}},
)
sys.modules["torch"] = SimpleNamespace(cuda=cuda, device=int)
memory = importlib.import_module("freeride.adapt.memory")
budget = memory.MemoryBudget(memory.GpuGauge(0))
budget.forward_begins()
forward()
budget.forward_ends()
budget.note_iteration(stock_in_flight=1)
cap, _ = budget.caps(stock_splits=False)
print(cap)
sys.stdin.readline()
for _ in range(cap - 1):
    forward()
