"""The gate on a real GPU, under unmodified frameworks."""

import ctypes
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from bench.harness.supervised import Supervised
from freeride.bus import native
from freeride.bus.iterations import MOST_LENT_PPM, is_control
from freeride.bus.page import Page
from freeride.demo.side_work import has_work_queued
from freeride.hooks.iterations import Iterations
from freeride.system import binaries
from tests.helpers import PROGRAMS, eventually, gate_environment

pytestmark = pytest.mark.gpu
CASES = ["cublas", "cudnn", "streams", "cupy_kernel", "cooperative", "copies", "fills", "compiled", "graph"]
CASES += ["updated_graph", "conditional_graph", "peer_copies"]
NEWER_CALLS = {
    13000: (
        "cuCtxSynchronize_v2",
        "cuMemcpyBatchAsync_v2",
        "cuMemcpy3DBatchAsync_v2",
        "cuMemPrefetchBatch",
        "cuMemDiscard",
    ),
    13010: ("cuMulticastBindMem_v2", "cuMulticastBindAddr_v2", "cuStreamBeginCaptureToCig", "cuStreamEndCaptureToCig"),
    13020: ("cuMemcpyWithAttributes", "cuMemcpy3DWithAttributes"),
    13030: ("cuLogicalEndpointBind", "cuStreamBeginRecaptureToGraph"),
    13040: ("cuGraphAddNode_v3", "cuGraphNodeSetParams_v2", "cuMemGetLocationInfo"),
    13050: ("cuFabricCpy",),
}


@pytest.fixture(scope="module")
def observed():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        page = Page.create(Path(directory, "page"))
        page.fields.run_queue = 1
        page.open(0, 10**12)
        runs = []
        for environment in ({}, gate_environment(page)):
            command = [sys.executable, PROGRAMS / "gpu_cases.py", *CASES]
            output = subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120)
            runs.append({name: seen for line in output.splitlines() for name, seen in json.loads(line).items()})
    return runs


@pytest.mark.parametrize("case", CASES)
def test_gate_stops_queued_work_midway_and_changes_no_result(observed, case):
    free, gated = (run[case] for run in observed)
    assert "error" not in gated, gated["error"]
    while_shut, after_a_short_lease, later = gated["finished"]
    assert while_shut == 0 or case in (
        "graph",
        "conditional_graph",
    )  # a graph's events still read as done from its last replay
    assert 0 < after_a_short_lease == later < gated["chunks"]
    assert gated["result"] == free["result"]


def test_products_of_any_size_and_a_kernel_with_no_argument_are_forecast_as_they_run(page):
    page.open(page.epoch, 10**12)
    page.announce()
    command = [sys.executable, PROGRAMS / "gpu_forecasts.py"]
    output = subprocess.check_output(command, env=os.environ | gate_environment(page), timeout=120)
    for forecast_ms, real_ms in json.loads(output):
        assert forecast_ms == pytest.approx(real_ms, rel=0.4)


@pytest.mark.parametrize("library", [binaries.GATE_LIBRARY, binaries.GUARD_LIBRARY])
def test_every_wrapper_has_a_twin_in_the_driver(library):
    exports = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).split()
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    later = tuple(name for since, names in NEWER_CALLS.items() if since > version.value for name in names)
    names = [name for name in exports if name.startswith("cu") and not name.startswith(later)]
    assert names
    assert [name for name in names if not hasattr(driver, name)] == []


def test_a_control_iteration_finds_nothing_queued_and_the_slice_is_the_tasks_own(page, tmp_path):
    page.fields.lent_ppm, page.fields.takes_turns, page.fields.slice_us = MOST_LENT_PPM, 1, 64000

    def lend(seconds):
        page.open(page.epoch, int(seconds * 1e9))
        page.announce()
        time.sleep(seconds)
        page.close()
        time.sleep(0.01)

    command = [sys.executable, PROGRAMS / "gpu_memory.py", "holds", 1]
    with Supervised(page, 1, command, tmp_path / "log") as task:
        eventually(lambda: lend(0.2) or task.output())
        task.slot.host = native.HOST_HELD
        for _ in range(10):
            lend(0.1)
        control = next(number for number in itertools.count(1) if is_control(number))
        iterations, had_work = Iterations(), {}
        for number in range(control - 20, control + 3):
            iterations.mark(page, number, time.monotonic_ns(), None)
            had_work[number - control] = has_work_queued(task.slot)
            lend(0.1)
    assert [had_work[number] for number in (-19, 0, 2)] == [True, False, True]
    assert page.fields.time_slices == native.SLICES_WORK
