"""A stop in the trainer's stream always opens, whatever the trainer's threads do."""

import ctypes
import subprocess
import sys
import time

import pytest

from freeride.hooks.latch import GpuLatch
from tests.helpers import eventually
from tests.programs.frameworks.host_latch import HostLatch

MS = 10**6
pytestmark = pytest.mark.lane("sleepy")


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 10**6))


def test_a_stop_opens_at_its_time_and_the_time_can_be_changed():
    stop, start_ns = HostLatch().draw(0), time.monotonic_ns()
    stop.open_at(start_ns + 60_000 * MS)
    stop.open_at(start_ns + 50 * MS)
    stop.queue()
    assert start_ns + 50 * MS <= stop.opened_ns < start_ns + 10_000 * MS


def test_a_stop_that_gets_no_time_opens_once_reached_even_with_the_gil_held():
    latch = HostLatch()
    first, second = latch.draw(0), latch.draw(0)
    time.sleep(0.05)
    assert not first.opened_ns
    latch.fields.reached = first.number
    hold_the_gil(0.5)
    assert first.opened_ns and not second.opened_ns


def test_a_time_that_comes_too_late_leaves_the_next_stop_alone():
    latch = HostLatch()
    first, second = latch.draw(0), latch.draw(0)
    first.open_at(0)
    second.open_at(time.monotonic_ns() + 20 * MS)
    first.open_at(time.monotonic_ns() + 60_000 * MS)
    eventually(lambda: second.opened_ns)


def test_a_second_stream_gets_no_stop_until_those_of_the_first_are_open():
    latch = HostLatch()
    stop = latch.draw(1)
    assert latch.draw(2) is None
    stop.open_at(0)
    assert latch.draw(2)


def test_the_count_of_stops_wraps():
    latch = HostLatch()
    latch.fields.drawn = latch.fields.opened = latch.fields.reached = latch.fields.timed = 2**32 - 1
    stop = latch.draw(0)
    assert (stop.number, stop.opened_ns) == (0, 0)
    stop.queue()
    assert stop.opened_ns


@pytest.mark.gpu
def test_the_gpu_waits_at_a_stop_while_the_host_goes_on():
    import torch

    count, stream = torch.zeros((), device="cuda").add_(1), torch.cuda.current_stream()
    latch = GpuLatch(0)
    timed, untimed = latch.draw(stream.cuda_stream), latch.draw(stream.cuda_stream)
    timed.open_at(open_ns := time.monotonic_ns() + 500 * MS)
    for stop in (timed, untimed):
        stop.queue()
        count.add_(1)
    assert not stream.query()
    assert count.item() == 3
    assert untimed.opened_ns > open_ns


@pytest.mark.gpu
def test_a_trainer_can_exit_with_stops_ahead_of_its_gpu():
    program = """if True:
        import time, torch
        from freeride.hooks.latch import GpuLatch
        count, latch = torch.zeros((), device="cuda").add_(1), GpuLatch(0)
        stops = [latch.draw(0) for _ in range(3)]
        stops[0].open_at(time.monotonic_ns() + 10**9)
        for stop in stops:
            stop.queue()
            count.add_(1)
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
