"""Swapping, against the stand-in driver and with no agent. tests/agents/test_idle_time_gpu.py uses a GPU."""

import contextlib
import fcntl
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from bench.harness.supervised import Supervised
from freeride.bus import native
from freeride.bus.page import Page
from freeride.system import binaries
from freeride.system.paths import make_private
from tests.helpers import PROGRAMS, eventually, is_gone, is_stopped

pytestmark = pytest.mark.lane("untimed")
needs_a_quick_swap = pytest.mark.lane("sleepy")  # after 5 s, the guard kills the task instead
M, G = 2**20, 2**30


class Rig:
    """One swappable task. The test plays the agent."""

    def __init__(self, page, live, stack):
        self.page, self._live, self._stack = page, live, stack
        page.fields.run_queue = 1

    def start(self, *arguments, first_line="ready"):
        command = [sys.executable, PROGRAMS / "swapped_task.py", *arguments]
        self.task = self._stack.enter_context(Supervised(self.page, 1, command, Path("log"), FREERIDE_SWAPS="1"))
        self.slot, self.user = self.task.slot, self.task.slot.gpu_users[0]
        self.slot.host, self.slot.swap_room_bytes = native.HOST_HELD, G
        self.lend()
        assert eventually(self.task.output).startswith(first_line)

    def lend(self):
        self.page.open(self.page.epoch, 10**12)
        self.page.announce()
        self.page.lend(self.page.epoch, 0)

    def move(self, earlier, later):
        assert self.page.swap(1, earlier, later)
        self.lend()

    def swap_out(self):
        self.move(native.SWAP_NONE, native.SWAP_LEAVING)
        eventually(lambda: self.slot.swap == native.SWAP_OUT)

    def swap_in(self):
        def is_back():
            if self.slot.swap == native.SWAP_OUT:  # a return gives way for a second after the guard has asked
                self.move(native.SWAP_OUT, native.SWAP_RETURNING)
            return self.slot.swap == native.SWAP_NONE

        eventually(is_back)

    def on_the_gpu_bytes(self):
        return int.from_bytes(Path(f"gpu/{self.task.pid}").read_bytes(), "little")

    def host_bytes(self):
        memory = psutil.Process(self.task.pid).memory_info()
        return memory.rss - memory.shared

    def finishes_rightly(self):
        Path("finish").touch()
        self.lend()
        eventually(lambda: self.task.has_ended() or self.task.output().endswith("right\n"))
        return self.task.output().endswith("right\n")

    def trainer_takes(self, mib):
        """The driver's answer to a guarded trainer."""
        source = f"""
import ctypes
print(ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t({mib * M})))"""
        guard = {"LD_PRELOAD": str(binaries.GUARD_LIBRARY), "FREERIDE_GUARD": str(self._live)}
        return int(subprocess.check_output([sys.executable, "-c", source], env=os.environ | guard))


@contextlib.contextmanager
def stranger_holding(size_bytes):
    with open("gpu/1", "wb") as stranger:
        stranger.write(size_bytes.to_bytes(8, "little"))
        stranger.flush()
        fcntl.flock(stranger, fcntl.LOCK_EX)
        yield stranger


@pytest.fixture
def rig(stand_in_gpu, paths):
    make_private(paths.live)
    with contextlib.ExitStack() as stack:
        yield Rig(Page.create(paths.page(stand_in_gpu)), paths.live, stack)


def test_memory_of_every_kind_goes_to_the_host_and_comes_back(rig, monkeypatch):
    monkeypatch.setenv("STAND_IN_PINNING_MS", "-1")
    rig.start("main", 32)
    rig.swap_out()
    assert (rig.on_the_gpu_bytes(), rig.user.bytes, rig.user.swappable_bytes) == (0, 0, 0)
    assert rig.user.swapped_bytes in (96 * M, 100 * M)  # with or without a temporary
    eventually(lambda: is_stopped(rig.task.pid))
    assert rig.page.owner == native.NOBODY
    while_out_bytes = rig.host_bytes()

    rig.swap_in()
    assert rig.on_the_gpu_bytes() >= 96 * M and rig.user.bytes >= 96 * M and rig.user.swapped_bytes == 0
    assert while_out_bytes - rig.host_bytes() > 80 * M
    assert rig.finishes_rightly()


def test_host_memory_is_pinned_ahead_and_given_back_as_its_room_shrinks(rig):
    def shrink_the_room(room_bytes, pinned_bytes):
        earlier_bytes, rig.slot.swap_room_bytes = rig.host_bytes(), room_bytes
        eventually(lambda: rig.user.pinned_bytes == pinned_bytes)
        assert earlier_bytes - rig.host_bytes() > 60 * M

    rig.start("main", 32)
    eventually(lambda: rig.user.pinned_bytes == 128 * M)
    rig.swap_out()
    rig.swap_in()
    assert rig.user.pinned_bytes == 128 * M

    shrink_the_room(150 * M, 64 * M)
    rig.swap_out()  # one part straight to pinned memory, and one through the buffers
    rig.swap_in()
    assert rig.user.pinned_bytes == 64 * M

    shrink_the_room(0, 0)
    assert rig.finishes_rightly()


def test_pinned_memory_does_not_count_against_the_tasks_own_limit(rig):
    rig.start("main", 32)
    rig.slot.swap_room_bytes = 0
    eventually(lambda: rig.user.pinned_bytes == 0)
    rig.slot.host_limit_bytes = psutil.Process(rig.task.pid).memory_info().rss + 50 * M
    rig.slot.swap_room_bytes = G
    eventually(lambda: rig.user.pinned_bytes == 128 * M)
    rig.slot.host_bytes = 0
    eventually(lambda: rig.slot.host_bytes)
    assert not rig.slot.host_refused_bytes and not is_gone(rig.task.pid)


@pytest.mark.slow
@pytest.mark.lane("alone")  # its task computes for seconds
def test_memory_that_moves_in_several_batches_comes_back_right(rig):
    """The pinned part ends inside a batch, and the first return runs out of room after one."""
    rig.start("main", 300)
    rig.slot.swap_room_bytes = 1400 * M
    eventually(lambda: rig.user.pinned_bytes == 672 * M)
    rig.swap_out()
    assert rig.on_the_gpu_bytes() == 0
    with stranger_holding(80 * G - 700 * M):
        rig.move(native.SWAP_OUT, native.SWAP_RETURNING)
        eventually(lambda: rig.slot.swap == native.SWAP_OUT)
        assert rig.on_the_gpu_bytes() == 0
    rig.swap_in()
    assert rig.finishes_rightly()


def test_a_task_is_right_whenever_its_swaps_begin_and_are_called_off(rig):
    rig.start("main", 4)
    chance = random.Random(0)
    for _ in range(25):
        time.sleep(chance.uniform(0, 0.02))
        rig.swap_out()
        if chance.random() < 0.5:
            rig.move(native.SWAP_OUT, native.SWAP_RETURNING)
            time.sleep(chance.uniform(0, 0.01))
            rig.page.swap(1, native.SWAP_RETURNING, native.SWAP_LEAVING)
        rig.swap_in()
    assert rig.finishes_rightly()


@needs_a_quick_swap
def test_the_guard_has_a_held_task_swapped_and_not_killed(rig):
    rig.start("main", 32)
    rig.page.close()
    eventually(lambda: is_stopped(rig.task.pid))
    assert rig.trainer_takes(80 * 1024 - 10) == 0
    assert (rig.slot.swap, rig.page.epoch % 2, rig.page.fields.bubble_count) == (native.SWAP_OUT, 0, 1)
    rig.swap_in()
    assert rig.finishes_rightly()


@needs_a_quick_swap
def test_a_swap_comes_to_its_end_when_the_trainer_needs_only_its_first_bytes(rig, monkeypatch):
    monkeypatch.setenv("STAND_IN_RELEASE_MS", "60")
    rig.start("main", 32)
    rig.page.close()
    assert rig.trainer_takes(80 * 1024 - 90) == 0
    eventually(lambda: rig.slot.swap == native.SWAP_OUT or is_gone(rig.task.pid))
    assert not is_gone(rig.task.pid)
    rig.swap_in()
    assert rig.finishes_rightly()


@needs_a_quick_swap
def test_a_slow_swap_is_not_killed_once_the_trainer_has_found_its_memory_elsewhere(rig):
    Path("keep-capturing").touch()
    rig.start("main", 32, first_line="capturing")
    rig.page.close()
    with stranger_holding(G) as stranger, ThreadPoolExecutor() as threads:
        answer = threads.submit(rig.trainer_takes, 79 * 1024)
        eventually(lambda: rig.slot.swap == native.SWAP_LEAVING)
        stranger.close()
        assert answer.result() == 0
    eventually(lambda: rig.slot.memory_request != native.MEMORY_SWAP_WANTED)
    assert rig.slot.memory_request == native.MEMORY_NOT_WANTED
    Path("keep-capturing").unlink()
    rig.lend()
    rig.swap_in()
    assert rig.finishes_rightly()


@needs_a_quick_swap
def test_a_swap_that_keeps_the_trainer_waiting_ends_in_a_kill(rig):
    Path("keep-capturing").touch()
    rig.start("main", 32, first_line="capturing")
    assert rig.trainer_takes(80 * 1024 - 10) == 0
    eventually(lambda: is_gone(rig.task.pid))


@needs_a_quick_swap
def test_shared_memory_stays_and_the_guard_kills_for_it_only_if_it_must(rig):
    rig.start("main", 32, "exports")
    assert rig.trainer_takes(80 * 1024 - 20) == 0
    assert rig.on_the_gpu_bytes() == 16 * M
    assert rig.trainer_takes(80 * 1024 - 10) == 0
    eventually(lambda: is_gone(rig.task.pid))


@pytest.mark.parametrize("obstacle", ["no room", "too little room", "paused"])
def test_a_task_that_cannot_be_swapped_is_killed_for_the_trainer(rig, obstacle):
    rig.start("main", 32)
    rig.slot.swap_room_bytes = {"no room": 0, "too little room": 50 * M}.get(obstacle, G)
    rig.page.freeze(1, obstacle == "paused")
    assert rig.trainer_takes(80 * 1024 - 10) == 0
    eventually(lambda: is_gone(rig.task.pid))


def test_a_return_that_finds_no_room_loses_nothing(rig):
    rig.start("main", 32)
    rig.swap_out()
    with stranger_holding(80 * G - 50 * M):
        rig.move(native.SWAP_OUT, native.SWAP_RETURNING)
        eventually(lambda: rig.slot.swap == native.SWAP_OUT)
        assert rig.on_the_gpu_bytes() == 0
    rig.swap_in()
    assert rig.finishes_rightly()


def test_a_swap_waits_for_the_end_of_a_capture(rig):
    Path("keep-capturing").touch()
    rig.start("main", 4, first_line="capturing")
    rig.move(native.SWAP_NONE, native.SWAP_LEAVING)
    time.sleep(0.3)
    assert rig.slot.swap == native.SWAP_LEAVING
    Path("keep-capturing").unlink()
    eventually(lambda: rig.slot.swap == native.SWAP_OUT)
    rig.swap_in()
    assert rig.finishes_rightly()


def test_plain_allocations_go_with_their_context(rig):
    rig.start("resets_its_context")
    assert (rig.on_the_gpu_bytes(), rig.user.swappable_bytes) == (0, 0)


def test_a_context_ends_only_between_two_pinnings_and_what_was_pinned_is_given_back(rig, monkeypatch):
    monkeypatch.setenv("STAND_IN_PINNING_MS", "1000")
    rig.start("resets_its_context", 0.5)
    assert rig.user.pinned_bytes == 32 * M
    eventually(lambda: rig.user.pinned_bytes == 0)
    assert not is_gone(rig.task.pid)
