"""The gate on a real GPU, under unmodified frameworks."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from freeride.bus import native
from freeride.bus.page import Page
from tests.helpers import PROGRAMS, gate_environment

pytestmark = pytest.mark.gpu
CASES = ["cublas", "cudnn", "streams", "cupy_kernel", "cooperative", "copies", "fills", "compiled", "graph"]


@pytest.fixture(scope="module")
def observed():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        page = Page.create(Path(directory, "page"))
        page.fields.heirs = 1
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
    assert while_shut == 0 or case == "graph"  # a graph's events still read as done from its last replay
    assert 0 < after_a_short_lease == later < gated["chunks"]
    assert gated["result"] == free["result"]


def test_every_wrapper_has_a_twin_in_the_driver():
    exports = subprocess.check_output(["nm", "-D", "--defined-only", native.GATE_LIBRARY], text=True).split()
    names = [name for name in exports if name.startswith("cu") and name != "cuCtxSynchronize_v2"]  # CUDA 13
    driver = ctypes.CDLL("libcuda.so.1")
    assert names
    assert [name for name in names if not hasattr(driver, name)] == []
