"""The gate against a stand-in driver. test_gate_gpu.py covers the same ground on a GPU."""

import json
import os
import re
import subprocess
import sys

import pytest

from freeride.system import binaries
from tests.helpers import PROGRAMS, ROOT, gate_environment, trainer


@pytest.fixture
def run_case(page, driver_dir):
    def run(*arguments, **variables):
        environment = os.environ | gate_environment(page) | {"LD_LIBRARY_PATH": str(driver_dir)} | variables
        command = [sys.executable, PROGRAMS / "stand_in_cases.py", *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, check=True, timeout=60)
        run.stderr = result.stderr.decode()
        return json.loads(result.stdout)

    return run


@pytest.mark.parametrize(
    ("case", "most_after_close"),
    [
        ("by_dlsym", 1),
        ("by_linking", 1),
        ("by_proc_address", 1),
        ("per_thread_stream", 1),
        ("two_streams", 2),
        ("captured_graph", 4),
        ("updated_graph", 4),
        ("conditional_graph", 4),
    ],
)
def test_a_close_stops_a_deep_queue(run_case, case, most_after_close):
    seen = run_case(case)
    assert seen["while_shut"] == 0
    assert seen["after_close"] - seen["at_close"] <= most_after_close
    assert seen["after_close"] < seen["in_the_end"] == 200


def test_without_the_library_nothing_is_stopped(run_case):
    assert run_case("by_dlsym", LD_PRELOAD="")["while_shut"] > 0


@pytest.mark.parametrize(
    ("kernel_us", "bubble_ms", "fewest", "most"), [(10, 20, 6, 9), (400, 20, 200, 200), (400, 500, 100, 101)]
)
def test_waits_are_spaced_by_learned_gpu_time(run_case, kernel_us, bubble_ms, fewest, most):
    seen = run_case("waits_by_kernel_length", str(kernel_us), str(bubble_ms))
    assert fewest <= seen["learned"] <= most
    assert seen["slipped_through"] == 0


def test_first_samples_that_were_too_long_are_soon_replaced(run_case):
    assert run_case("slow_start") <= 9


def test_a_long_launch_starts_only_if_it_fits_in_what_is_left_of_the_lease(run_case):
    assert run_case("long_launch_near_a_close") == {"100": 5, "1000": 5, "5000": 0}


def test_launches_that_differ_only_in_a_size_have_forecasts_of_their_own(run_case):
    assert run_case("one_kernel_of_two_sizes") == 3


def test_no_kind_of_copy_goes_round_the_gate(run_case):
    names = re.findall(r"RARE\((cu\w+)\)", (ROOT / "tests/stand_in/driver.c").read_text())
    assert len(names) > 20
    assert run_case("rare_copies", *names) == []


def test_a_context_of_the_programs_own_is_made_in_a_bubble(run_case):
    assert run_case("made_context") == [False, True]


def test_a_newer_driver_gets_a_warning_and_keeps_the_wrappers_that_still_fit(run_case):
    assert run_case("newer_cuda", STAND_IN_VERSION="14010") == [True, False]
    assert "the driver is for CUDA 14.1" in run_case.stderr
    assert "a newer cuMemAlloc" in run_case.stderr
    run_case("made_context")
    assert run_case.stderr == ""


def test_memory_counts_for_as_long_as_it_is_mapped(run_case):
    assert run_case("mapped_memory") == [100] * 6 + [0]


def test_a_child_with_an_environment_of_its_own_is_gated_too(run_case):
    assert run_case("child_with_its_own_environment") == [f"{binaries.GATE_LIBRARY} 1 1\n"] * 3


def test_a_large_copy_is_held_and_split(run_case):
    assert run_case("large_copy") == {"held": True, "pieces": 3, "whole": True}


def test_rtld_next_still_means_the_callers_next(run_case):
    assert run_case("rtld_next") == 1


def test_a_step_counts_only_when_its_gpu_work_is_done(run_case):
    reports = run_case("counted_steps")
    assert all(kernels_done >= 10 * steps for steps, kernels_done in reports)
    assert reports[-1] == [5, 50]


def test_a_task_that_cannot_be_gated_does_not_run(run_case):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_case("by_dlsym", STAND_IN_NO_MEMORY_OPERATIONS="1")
    assert b"--no-gate" in failure.value.stderr


@pytest.mark.parametrize("kind", ["plain", "stream-ordered", "virtual"])
def test_a_tasks_processes_are_held_to_one_memory_cap_and_shown_it(run_case, kind):
    refused = 2
    expected = [[900, 1000], 0, [300, 1000], refused, 1001, [900, 1000], 0, 10 * refused]
    assert run_case("capped_memory", kind, FREERIDE_GATED="0") == expected


@pytest.mark.parametrize(("kernel_s", "state"), [(0.06, "done"), (60, "failed")])
@pytest.mark.lane("sleepy")
def test_a_kernel_that_outlasts_its_bubbles_is_evicted_and_then_fails(client, driver_dir, kernel_s, state):
    gated = [f"LD_PRELOAD={binaries.GATE_LIBRARY}", f"LD_LIBRARY_PATH={driver_dir}", "FREERIDE_GATED=1"]
    program = [sys.executable, PROGRAMS / "stand_in_cases.py", "long_kernels", kernel_s]
    with trainer(compute_s=0.05):
        (status,) = client.wait(client.submit(["env", *gated, *program]), timeout=50)
    assert (status["state"], status["attempts"]) == (state, 1 + (state == "failed"))
    assert state == "done" or "one kernel ran on" in status["reason"]
