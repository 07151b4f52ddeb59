"""`freeride profile` and `report` give no figure that their data cannot support, and say what they did not see."""

import json
import sys
from collections import Counter

import pytest

from freeride.report import accounts, gain_estimate, wording
from freeride.store import history_reader
from tests.helpers import CORE, cli, write

pytestmark = pytest.mark.lane("untimed")

DDP_TRAINER = """
    import os, sys, time, torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self): return 12
        def __getitem__(self, index): return time.sleep(0.01) or torch.ones(4)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in torch.utils.data.DataLoader(Rows(), num_workers=1):
        model(rows).sum().backward()
        optimizer.step()
"""
CRASHING_TRAINER = f"""
    import time, freeride
    for _ in range(16):
        with freeride.bubble({CORE!r}):
            time.sleep(0.01)
    raise MemoryError
"""


def profile(script, *arguments, options=()):
    command = sys.executable, write("train.py", script), *arguments
    return cli("profile", "--devices", CORE, *options, "--", *command, timeout=200)


def test_a_trainer_that_crashes_in_its_first_step_gets_no_figures():
    result = profile(CRASHING_TRAINER, options=["--json", "--price=2"])
    report = json.loads(result.stdout)
    (device,) = report["devices"]
    assert (result.returncode, device["bubbles"] > 10, device["kinds"]) == (1, True, [])
    for figures in (report, device):
        assert [figures[key] for key in ("bubble_share", "most_hours_a_day", "most_dollars_a_day")] == [None] * 3
    assert "Too little training" in result.stderr and "failed with status 1" in result.stderr


def test_a_mistyped_flag_is_not_blamed_on_the_framework():
    result = profile("import argparse; argparse.ArgumentParser().parse_args()", "--epoch=3")
    assert result.returncode == 2 and "failed with status 2" in result.stderr
    assert "framework" not in result.stderr and "pipeline" not in result.stderr


@pytest.mark.slow
def test_a_ddp_job_is_told_that_it_has_no_pipeline_and_what_is_not_watched(monkeypatch):
    monkeypatch.setenv("FREERIDE_DEVICE", CORE)
    first_lines, _ = profile(DDP_TRAINER).stdout.split("\n\n", 1)
    assert first_lines.startswith("No pipeline was found")
    assert "Idle: at least" in first_lines and "all-reduce" in first_lines


def run_of(*devices):
    return history_reader.Run("run", "node", 0, 0, list(devices))


def device_of(stage, unhooked=None, **totals):
    counts = Counter({"trained_ns": 10**10, "bubble_ns": 4 * 10**9, "usable_ns": 4 * 10**9, "bubbles": 64} | totals)
    memory = {"room_bytes": 1, "long_wait_room_bytes": None, "host_room_bytes": 1, "trainer_peak_bytes": 1}
    empty = {"warm_up": Counter(), "kinds": {}, "silences": Counter(), "tasks": [], "bubbles": [], "slices": []}
    return history_reader.Device(f"GPU-{stage}", None, stage, unhooked, totals=counts, sorted_ns=0, **memory, **empty)


def profile_text(*devices, failure=None):
    assessed = gain_estimate.assess([run_of(*devices)], gain_estimate.Size(), 2.0, has_failed=failure is not None)
    summary = wording.of_gain_estimate(assessed, False, failure)
    return "\n".join(summary.headline), str(summary.tables)


@pytest.mark.parametrize("failure", [None, 1])
@pytest.mark.parametrize("iterations", [0, 1, 4])
def test_a_pipeline_needs_a_few_whole_steps(iterations, failure):
    headline, tables = profile_text(device_of(0, iterations=iterations), failure=failure)
    assert "Too little training" in headline and "%" not in headline + tables and "a day" not in headline


def test_a_later_crash_keeps_the_figures_and_is_named():
    headline, _ = profile_text(device_of(0, iterations=50), failure=137)
    assert "Idle: 40.0%" in headline and "failed with status 137" in headline and "No pipeline" not in headline


def test_a_stage_with_too_few_steps_stays_out_of_the_nodes_figures():
    headline, _ = profile_text(device_of(0, iterations=50), device_of(1, iterations=1, bubble_ns=10**10))
    assert "Idle: 40.0%" in headline and "9.6 GPU hours" in headline and "leave out 1 of the 2" in headline


def test_a_pipeline_that_could_not_be_hooked_is_not_called_absent():
    headline, _ = profile_text(device_of(None, "DualPipeV is not known", iterations=50))
    assert "DualPipeV is not known" in headline and "No pipeline was found" not in headline


@pytest.mark.parametrize(("variance_ns2", "is_shown"), [(10**14, True), (10**20, False)])
def test_the_report_calls_a_wide_interval_too_noisy(variance_ns2, is_shown):
    device = device_of(0, shared_ns=10**10, alone_ns=10**10, extra_ns=17 * 10**7, variance_ns2=variance_ns2)
    summary = wording.of_accounts(accounts.settle([run_of(device)], accounts.Terms(2.0, 1.0, 1.0, {})))
    for text in ("\n".join(summary.headline), str(summary.tables)):
        assert ("1.7%" in text, "too noisy" in text) == (is_shown, not is_shown)
    assert ("saving" in str(summary.headline), "Net gain:" in str(summary.headline)) == (is_shown, is_shown)
