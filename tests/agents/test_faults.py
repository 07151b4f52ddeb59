"""The fault matrix: one round of bench/soak.py, beside a real DeepSpeed pipeline."""

import json
import subprocess
import sys

import pytest

from tests.helpers import ROOT

FAULTS = [
    *(f"{how}-{whom}" for how in ("kill", "stop") for whom in ("agent", "task", "supervisor", "trainer")),
    *("evict", "task-hangs", "task-forks", "task-floods-its-log", "task-eats-memory"),
    *("warn-every-process", "terminate-supervisor", "kill-supervisor-of-a-family", "remove-runtime-folder"),
    *("full-disk", "full-shared-memory"),
    *(f"{kind}-messages" for kind in ("malformed", "oversized", "lost", "wrong-version")),
]


@pytest.fixture(scope="module")
def report():
    command = [sys.executable, ROOT / "bench/soak.py", f"--faults={len(FAULTS)}", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_losses_are_identical_and_nothing_is_lost_or_left_over(report, fault):
    if fault in report["left_out"]:
        pytest.skip("no mount namespace to be had")
    assert {row["complaint"] for row in report["rows"] if row["fault"] == fault} == {None}
