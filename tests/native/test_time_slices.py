"""The supervisor's time slices and controls, against the stand-in driver. The test plays the trainer."""

import contextlib
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from bench.harness.supervised import Supervised
from freeride.bus import native
from freeride.bus.iterations import MOST_LENT_PPM, is_control
from freeride.demo import side_work
from freeride.hooks.iterations import Iterations
from freeride.system import binaries
from tests.helpers import PROGRAMS, eventually, is_stopped

MS = 10**6
LONG_US, DEFAULT_US, SILENCE_US, SHORTEST_US = 64000, 2048, 256, 1


@pytest.fixture
def start(page, driver_dir, tmp_path):
    def started(*arguments, program="computes", **variables):
        variables |= {"LD_LIBRARY_PATH": str(driver_dir), "STAND_IN_SLICES": "slices"}
        variables["LD_PRELOAD"] = f"{binaries.GATE_LIBRARY}:{driver_dir}/libkernel.so"
        command = [sys.executable, "-S", PROGRAMS / "stand_in_user.py", program, *arguments]
        task = stack.enter_context(Supervised(page, 1, command, tmp_path / "log", **variables))
        task.slot.margin_ns = 2 * MS
        while task.slot.lanes[1].queued_us < 50_000:
            lend(page, 0.02, slice_us=0)
        task.slot.host = native.HOST_HELD
        return task

    with contextlib.ExitStack() as stack:
        yield started


def open_bubble(page, seconds, slice_us=LONG_US):
    page.fields.takes_turns, page.fields.slice_us = 1, slice_us
    page.open(page.epoch, int(seconds * 1e9))
    page.announce()


def lend(page, seconds, slice_us=LONG_US):
    open_bubble(page, seconds, slice_us)
    time.sleep(seconds)
    page.close()
    time.sleep(0.01)


def lend_a_silence(page):
    """As a program's guard and the agent would."""
    page.fields.programs[0].idle_since_ns = 1
    assert page.open_silence()
    page.lend(page.epoch, time.monotonic_ns() + 60_000 * MS)


def slice_us():
    """As the driver was last told."""
    return int(Path("slices").read_text().split()[-1])


def test_a_task_has_a_long_slice_only_while_a_long_bubble_is_lent(page, start):
    task = start(200, 50)
    page.fields.longest_ns = 500 * MS
    open_bubble(page, 60)
    eventually(lambda: slice_us() == LONG_US)
    page.close()
    eventually(lambda: slice_us() <= DEFAULT_US and is_stopped(task.pid))


def test_between_short_bubbles_a_task_that_is_surely_held_keeps_its_slice_until_it_is_paused(page, start):
    start(200, 50)
    eventually(lambda: lend(page, 0.02) or slice_us() == LONG_US)
    page.freeze(1)
    eventually(lambda: slice_us() == DEFAULT_US)


def test_a_task_with_several_streams_has_the_shortest_slice_between_bubbles(page, start):
    start(200, 50, 2)
    for _ in range(12):
        lend(page, 0.01)
        eventually(lambda: slice_us() == SHORTEST_US, 5)


def test_a_benchmark_empties_a_queue_with_the_drivers_slice(page, start, monkeypatch):
    """With the shortest one, a GPU leaves the kernels unfinished, and they slow the trainer when it should be alone."""
    task = start(200, 50, 2)
    eventually(lambda: lend(page, 0.01) or (slice_us() == SHORTEST_US and side_work.has_work_queued(task.slot)))
    eventually(lambda: is_stopped(task.pid))
    verdict, slices_us, marks = page.fields.time_slices, set(), side_work._marks
    monkeypatch.setattr(side_work, "_marks", lambda slot: slices_us.add(task.slot.slice_us) or marks(slot))
    side_work._let_the_queue_run_empty(page, psutil.Process(task.pid))
    assert (slices_us, page.fields.time_slices) == ({0}, verdict)


@pytest.mark.parametrize(("kept_us", "then_us"), [(LONG_US, LONG_US), (SHORTEST_US, 0)])
def test_a_benchmark_empties_the_queue_of_a_task_that_keeps_its_slice(page, start, kept_us, then_us):
    task = start(200, 50)
    eventually(lambda: lend(page, 0.02) or (slice_us() == LONG_US and side_work.has_work_queued(task.slot)))
    eventually(lambda: is_stopped(task.pid))
    task.slot.slice_us = kept_us  # the shortest stays after a kernel that ran on
    side_work._let_the_queue_run_empty(page, psutil.Process(task.pid))
    assert task.slot.slice_us == then_us


def test_a_kernel_that_runs_on_gets_the_shortest_slice_while_its_host_is_stopped(page, start):
    task = start(3_000_000, 1000)
    open_bubble(page, 60)
    eventually(lambda: slice_us() == LONG_US)
    psutil.Process(task.pid).send_signal(signal.SIGSTOP)
    page.close()
    eventually(lambda: slice_us() == SHORTEST_US, 2)


def test_a_kernel_that_will_soon_end_is_not_made_to_crawl_through_a_long_computation(page, start):
    """With the shortest slice it would not end, and each of its turns would cost the trainer a context switch."""
    task = start(100_000, 1000)
    task.slot.released = 1  # this driver's GPU would stop with the host
    for _ in range(2):
        lend(page, 0.01)
        time.sleep(1.5)
    Path("slices").write_text("")
    lend(page, 0.02)
    time.sleep(0.4)
    assert Path("slices").read_text().split() == [str(LONG_US), str(DEFAULT_US)]


@pytest.mark.parametrize("is_paused", [True, False])
def test_with_no_bubble_in_sight_a_kernel_is_let_end(page, start, is_paused):
    start(60_000_000, 1000)
    lend(page, 0.02)
    eventually(lambda: slice_us() == SHORTEST_US, 2)
    page.freeze(1, is_paused)
    eventually(lambda: slice_us() == DEFAULT_US, 0.3 if is_paused else 5)


def start_two_processes(page, start, *arguments):
    task = start(*arguments, program="computes_in_two_processes")
    eventually(lambda: lend(page, 0.02) or all(lane.queued_us >= 50_000 for lane in task.slot.lanes[1:3]))
    return task


def start_with_one_process_stuck(page, start):
    task = start_two_processes(page, start, 200, 60_000_000, 1000)
    eventually(lambda: slice_us() == SHORTEST_US, 2)
    return task


def test_a_process_that_waits_at_the_gate_does_not_hide_anothers_kernel(page, start):
    task = start_with_one_process_stuck(page, start)
    page.freeze(1)
    eventually(lambda: slice_us() == DEFAULT_US, 2)
    time.sleep(0.15)
    page.freeze(1, False)
    eventually(lambda: lend(page, 0.02) or task.slot.overrun_ns > 100 * MS)


def test_a_lease_that_another_process_may_have_taken_is_no_overrun(page, start):
    """A kernel that waits for its context's turn looks like one that never ends."""
    task = start_with_one_process_stuck(page, start)
    lend(page, 0.02)
    before_ns = task.slot.overrun_ns
    lend(page, 0.5)
    assert task.slot.overrun_ns - before_ns < 250 * MS


def test_time_spent_with_the_shortest_slice_is_no_overrun(page, start):
    task = start(1_500_000, 1000)
    lend(page, 0.05)
    eventually(lambda: slice_us() == SHORTEST_US, 2)
    time.sleep(0.3)
    lend(page, 0.01)
    assert task.slot.overrun_ns < 200 * MS


def test_a_wait_that_nobody_will_end_has_a_slice_that_grows_with_it(page, start):
    start(200, 50)
    open_bubble(page, 0)
    for waited_s, expected_us in ((0, DEFAULT_US), (0.6, 8192)):
        time.sleep(waited_s)
        page.lend(page.epoch, time.monotonic_ns() + 200 * MS)
        eventually(lambda: slice_us() in (expected_us, 2 * expected_us), 5)  # noqa: B023


def test_in_a_silence_a_short_slice_lets_the_programs_first_kernel_in(page, start):
    start(200, 50)
    page.fields.longest_ns = 500 * MS
    lend_a_silence(page)
    eventually(lambda: slice_us() == SILENCE_US, 5)
    page.end_silence()
    eventually(lambda: slice_us() != SILENCE_US, 5)


@pytest.mark.parametrize("then", ["a bubble", "no trainer"])
def test_the_slice_of_a_silence_is_not_kept_for_other_idle_time(page, start, then):
    start(200, 50)
    lend_a_silence(page)
    eventually(lambda: slice_us() == SILENCE_US, 5)
    page.end_silence()
    if then == "a bubble":
        page.open(page.epoch, 60_000 * MS)
        page.announce()
    else:
        page.lend(page.open_if_free(), time.monotonic_ns() + 60_000 * MS)
    eventually(lambda: page.owner == 1 and slice_us() == DEFAULT_US, 5)


def test_the_end_of_a_silence_does_not_count_for_the_safety_margin(page, start):
    """The task's last kernel then runs in turns with the trainer, and takes longer than at a bubble's forecast end."""
    task = start(200, 50)
    lend_a_silence(page)
    eventually(lambda: slice_us() == SILENCE_US, 5)
    page.end_silence()
    eventually(lambda: is_stopped(task.pid))
    eventually(lambda: lend(page, 0.02) or page.last_preemptions(1))
    assert page.fields.silent_epoch not in [each.epoch for each in page.last_preemptions(1)]


def test_in_a_silence_processes_that_share_the_gpu_keep_the_drivers_slice(page, start):
    """With a short one, the switches between them would take much of their time."""
    task = start_two_processes(page, start, 200, 200, 50)
    lend_a_silence(page)
    queued_us = task.slot.lanes[1].queued_us
    eventually(lambda: task.slot.lanes[1].queued_us > queued_us + 50_000)
    assert slice_us() == DEFAULT_US


@pytest.mark.parametrize(
    ("variables", "verdict"),
    [
        ({}, native.SLICES_WORK),
        ({"STAND_IN_TAKES_TURNS": "1"}, native.SLICES_IGNORED),
        ({"STAND_IN_REFUSES_SLICES_TO": "supervisor"}, native.SLICES_REFUSED),
        ({"STAND_IN_REFUSES_SLICES_TO": "python"}, native.SLICES_REFUSED),
    ],
)
def test_it_is_found_out_whether_slices_work(page, start, variables, verdict):
    start(200, 100, **variables)
    eventually(lambda: lend(page, 0.2) or page.fields.time_slices)
    assert page.fields.time_slices == verdict


@pytest.mark.parametrize("cause", ["guard", "sigterm", "exit", "agent gone"])
def test_a_task_that_is_about_to_die_is_the_last_to_hold_its_context(page, start, cause):
    """Or the real driver may take seconds over its end, and hold up the trainer's calls meanwhile."""
    task = start(200, 50, program="computes_until_sigint" if cause == "exit" else "computes")
    open_bubble(page, 60)
    eventually(lambda: slice_us() == LONG_US)
    if cause == "guard":
        task.slot.memory_request = native.MEMORY_WANTED
        page.ring(1)
    elif cause == "sigterm":
        os.write(task.supervisor.stdin.fileno(), b"T")
    elif cause == "exit":
        os.kill(task.pid, signal.SIGINT)
    else:
        task.supervisor.communicate()
    eventually(lambda: task.supervisor.poll() is not None)
    assert set(Path("ends").read_text().split()) == {"closed"}
    assert slice_us() == DEFAULT_US


def test_a_task_that_handles_sigterm_keeps_its_slices_while_it_saves(page, start):
    task = start(200, 50, program="computes_until_sigint")
    os.write(task.supervisor.stdin.fileno(), b"T")
    eventually(Path("ends").exists)
    open_bubble(page, 60, slice_us=2 * LONG_US)
    eventually(lambda: slice_us() == 2 * LONG_US)


def test_a_long_kernel_starts_only_where_it_fits(page, start):
    task = start(30_000, 4)
    page.fields.longest_ns = 200 * MS
    for _ in range(5):
        lend(page, 0.2)  # so that every launch in its queue has a known length
    time.sleep(0.1)
    before = task.slot.lanes[1].reached
    for _ in range(3):
        lend(page, 0.02)
    assert task.slot.lanes[1].reached == before
    lend(page, 0.1)
    assert task.slot.lanes[1].reached != before


def test_ahead_of_a_control_iteration_the_gate_opens_and_the_host_queues_nothing(page, start):
    """This driver's GPU stops with the host, so test_gate_gpu.py shows that the queue does run empty."""
    task = start(1000, 40)
    page.fields.lent_ppm = MOST_LENT_PPM
    control = next(number for number in itertools.count(1) if is_control(number))
    iterations, seen = Iterations(), {}
    for number in range(control - 12, control + 3):
        iterations.mark(page, number, time.monotonic_ns(), None)
        open_bubble(page, 0.05, slice_us=0)
        time.sleep(0.03)
        seen[number - control] = page.owner, is_stopped(task.pid)
        time.sleep(0.02)
        page.close()
    assert [seen[number] for number in (-8, -1, 0, 2)] == [(1, False), (1, True), (0, True), (1, False)]
