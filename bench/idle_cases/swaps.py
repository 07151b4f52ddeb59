"""How long a swap takes, and what being swappable costs. The task has only its supervisor, and this plays the agent."""

import contextlib
import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from harness import common
from harness.supervised import Supervised

from freeride.bus import native
from freeride.bus.page import Page
from freeride.errors import FreeRideError
from freeride.system import task_environment
from freeride.system.paths import make_private
from freeride.system.processes import Child
from idle_cases import fine_tuning, side_task

YARDSTICKS = str(Path(__file__).with_name("yardsticks.py"))
OWNER = 1
HOUR_NS = 3600 * 10**9
YARDSTICK_PATIENCE_S = 90


class Gated(side_task.Run):
    """In one bubble that never ends."""

    def __init__(self, page: Page, task: Supervised) -> None:
        self._page = page
        self._task = task
        task.slot.host = native.HOST_HELD
        page.fields.run_queue = OWNER
        self._lend()

    def _lend(self) -> None:
        self._page.open(self._page.epoch, HOUR_NS)
        self._page.announce()
        self._page.lend(self._page.epoch, 0)

    def output(self) -> str:
        if self._task.has_ended():
            common.say(self._task.output()[-2000:])
            raise FreeRideError("the task ended early")
        return self._task.output()

    def give_room_on_the_host(self) -> None:
        self._task.slot.swap_room_bytes = psutil.virtual_memory().available

    def wait_until_pinned(self) -> float:
        """Returns the seconds that it took."""
        users, start_s = self._task.slot.gpu_users, time.perf_counter()
        common.wait_until(
            lambda: all(user.pinned_bytes >= user.swappable_bytes for user in users),
            lambda: "the host's memory to be pinned, for which twice the task's size must be free",
        )
        return time.perf_counter() - start_s

    def swap(self) -> tuple[float, float, int]:
        """The seconds out and in, and the bytes."""
        out_s = self._move(native.SWAP_NONE, native.SWAP_LEAVING, native.SWAP_OUT)
        if not (swapped_bytes := sum(user.swapped_bytes for user in self._task.slot.gpu_users if user.pid)):
            raise FreeRideError("none of the task's memory is swappable")
        in_s = self._move(native.SWAP_OUT, native.SWAP_RETURNING, native.SWAP_NONE)
        common.say(f"{swapped_bytes / side_task.G:.1f} GiB out in {out_s:.3f} s, and back in {in_s:.3f} s")
        return out_s, in_s, swapped_bytes

    def _move(self, start: int, under_way: int, end: int) -> float:
        """Returns the seconds that it took. A swap out first finishes the work that the task has queued."""
        slot, start_s = self._task.slot, time.perf_counter()
        self._page.swap(OWNER, start, under_way)
        self._lend()
        common.wait_until(lambda: slot.swap != under_way or slot.swap_failure, lambda: "a swap", every_s=0.001)
        if slot.swap != end:
            raise FreeRideError(f"a swap failed, in state {slot.swap} with failure {slot.swap_failure}")
        return time.perf_counter() - start_s


@contextlib.contextmanager
def _gated(gpu: str, size_bytes: int, *, swappable: bool) -> Iterator[Gated]:
    variables = {"CUDA_VISIBLE_DEVICES": gpu, task_environment.SWAPS: str(int(swappable))}
    with side_task.leaving_it_empty(gpu), side_task.own_directory() as paths:
        make_private(paths.live)
        page = Page.create(paths.page(gpu))
        with Supervised(page, OWNER, side_task.command(size_bytes), paths.live / "log", **variables) as task:
            yield Gated(page, task)


def _yardstick(gpu: str, *arguments: object) -> dict[str, float]:
    with Child([YARDSTICKS, *arguments], {"CUDA_VISIBLE_DEVICES": gpu}) as child:
        try:
            has_failed = child.process.wait(YARDSTICK_PATIENCE_S)
        except subprocess.TimeoutExpired:
            raise FreeRideError(f"{arguments[0]} did not end in {YARDSTICK_PATIENCE_S} s") from None
        last_line = (child.output().splitlines() or ["no output"])[-1]
    if has_failed:
        raise FreeRideError(last_line)
    return json.loads(last_line)


def time_swaps(gpu: str, size_bytes: int, count: int) -> dict[str, Any]:
    out_s, in_s = [], []
    with _gated(gpu, size_bytes, swappable=True) as task:
        task.wait_for_step(side_task.WARM_STEPS)
        task.give_room_on_the_host()
        unpinned_out_s, unpinned_in_s, swapped_bytes = task.swap()
        pinning_s = task.wait_until_pinned()
        for _ in range(count):
            task.wait_for_step(len(task.steps()) + side_task.WARM_STEPS)
            one_out_s, one_in_s, swapped_bytes = task.swap()
            out_s.append(one_out_s)
            in_s.append(one_in_s)
        task.wait_for_step(len(task.steps()) + fine_tuning.CHECKSUM_EVERY)
        steps = task.steps()
    with side_task.leaving_it_empty(gpu):
        pinned = _yardstick(gpu, "pinned", swapped_bytes, 3)
    common.say(f"a pinned copy: {pinned}")
    row = {"swapped_bytes": swapped_bytes, "out_s": out_s, "in_s": in_s, "pinned": pinned}
    row |= {"before_pinning": {"out_s": unpinned_out_s, "in_s": unpinned_in_s}, "pinning_s": pinning_s}
    row["out_ratio"] = statistics.fmean(out_s) / pinned["out_s"]
    row["in_ratio"] = statistics.fmean(in_s) / pinned["in_s"]
    with side_task.free(gpu, size_bytes) as alone:
        alone.wait_for_step(len(steps))
        row |= side_task.compare([steps], alone.steps())
        try:
            row["driver_checkpoint"] = _yardstick(gpu, "checkpoint", alone.pid)
        except FreeRideError as error:
            row["driver_checkpoint"], row["driver_checkpoint_error"] = None, str(error)
    return row


def time_being_swappable(gpu: str, size_bytes: int, rounds: int, timing_s: float) -> dict[str, Any]:
    """Both are gated, and the pinning is over. Processes differ, so the interval is over pairs of them."""

    def step_s(*, swappable: bool) -> float:
        with _gated(gpu, size_bytes, swappable=swappable) as task:
            task.give_room_on_the_host()
            task.wait_for_step(side_task.WARM_STEPS)
            task.wait_until_pinned()
            found_s = task.time_steps(timing_s)
        common.say(f"a step takes {found_s * 1e3:.2f} ms when {'' if swappable else 'not '}swappable")
        return found_s

    plain_s, swappable_s = side_task.in_turns(
        rounds, lambda _: step_s(swappable=False), lambda _: step_s(swappable=True)
    )
    costs = [later / earlier - 1 for earlier, later in zip(plain_s, swappable_s, strict=True)]
    return side_task.with_interval("cost", costs) | {"plain_step_s": plain_s, "swappable_step_s": swappable_s}
