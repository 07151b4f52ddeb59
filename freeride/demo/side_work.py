"""Side work whose finished steps can be counted: under the agent, or in a process that nothing controls."""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import psutil

from freeride.bus.native import HOST_PARKED, MARK_KIND_BITS, SLICES_IGNORED, LaneFields, SlotFields
from freeride.bus.page import Page
from freeride.client import Client
from freeride.errors import FreeRideError
from freeride.store.records import FINAL_STATES
from freeride.system.devices import core_of
from freeride.system.paths import Paths
from freeride.system.processes import Child

OWNER = 1  # each task here has its device to itself
ENDLESS = str(10**12)
WARM_STEPS = 6
START_TIMEOUT_S = 600
LONGEST_QUEUE_S = 0.08
QUIET_S = 0.005
LONGEST_KERNEL_S = 0.1
EMPTYING_TIMEOUT_S = 10
SHORTEST_SLICE_US = 1
MARK_PLACES = 2 ** (32 - MARK_KIND_BITS)  # a mark is a place in the stream, which wraps around, and a kind


class SideWork(Protocol):
    needs_hooks: bool

    def steps(self) -> int: ...

    def resume(self) -> None: ...

    def hold(self) -> float:
        """Leaves the device wholly to the trainer. Returns the seconds of work that it finished to do so."""


class StepFile:
    """For a task that runs through free_task."""

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="freeride-", buffering=0)  # noqa: SIM115
        self._file.write(bytes(8))

    def arguments(self, device: str, task: Sequence[str]) -> list[str]:
        backend = "cuda" if core_of(device) is None else "cpu"
        return ["-m", "freeride.demo.free_task", self._file.name, backend, *task]

    def read(self, _output: Callable[[], str]) -> int:
        return int.from_bytes(os.pread(self._file.fileno(), 8, 0), "little")


StepCounter = Callable[[Callable[[], str]], int]  # it is given a way to read the program's output


def _lanes(slot: SlotFields) -> list[LaneFields]:
    return list(slot.lanes[: slot.lane_count + 1])


def _marks(slot: SlotFields) -> list[int]:
    return [lane.reached for lane in _lanes(slot)]


def has_work_queued(slot: SlotFields) -> bool:
    """Whether the GPU has yet to reach the last mark in one of the task's streams."""
    live_lanes = [lane for lane in _lanes(slot) if lane.pid]
    return any(lane.reached >> MARK_KIND_BITS != lane.marked_us % MARK_PLACES for lane in live_lanes)


def _wait_until_its_host_stops(slot: SlotFields, process: psutil.Process) -> None:
    deadline_s = time.monotonic() + LONGEST_QUEUE_S
    while slot.host != HOST_PARKED and process.status() != psutil.STATUS_STOPPED and time.monotonic() < deadline_s:
        time.sleep(0.002)


@contextlib.contextmanager
def _without_the_shortest_slice(page: Page) -> Iterator[None]:
    """With the shortest time slice, a kernel that is let through may never end, and it slows the trainer meanwhile."""
    verdict, page.fields.time_slices = page.fields.time_slices, SLICES_IGNORED
    try:
        deadline_s = time.monotonic() + EMPTYING_TIMEOUT_S
        while page.slot(OWNER).slice_us == SHORTEST_SLICE_US:
            page.ring(OWNER)
            if time.monotonic() > deadline_s:
                raise FreeRideError("the side task's supervisor does not answer")
            time.sleep(0.001)
        time.sleep(QUIET_S)  # the GPU takes a moment to follow
        yield
    finally:
        page.fields.time_slices = verdict


def _let_the_queue_run_empty(page: Page, process: psutil.Process) -> float:
    """Opens the gate until the task's marks stand still. Returns for how many seconds they moved."""
    slot, closed_word = page.slot(OWNER), page.fields.word
    with _without_the_shortest_slice(page):
        start_s = moved_s = time.monotonic()
        marks = _marks(slot)
        try:
            while True:
                now_s = time.monotonic()
                patience_s = LONGEST_KERNEL_S if has_work_queued(slot) else QUIET_S
                if now_s >= moved_s + patience_s:
                    return moved_s - start_s
                slot.lease_left = 0  # which lets any launch start
                page.fields.word = closed_word | OWNER  # with no doorbell, the task's host stays stopped
                if (latest_marks := _marks(slot)) != marks:
                    marks, moved_s = latest_marks, now_s
                if now_s > start_s + EMPTYING_TIMEOUT_S:
                    raise FreeRideError(f"the side task's queue did not run empty; its process is {process.status()}")
        finally:
            page.fields.word = closed_word


class Submitted:
    """A task under the agent."""

    needs_hooks = True

    def __init__(self, *task: Any, **options: Any) -> None:
        self._paths = Paths.from_environment()
        self._client = Client()
        self.id = self._client.submit(*task, **options)

    def status(self) -> dict[str, Any]:
        return dict(self._client.status(self.id)["tasks"][0])

    def steps(self) -> int:
        status = self.status()
        if status["state"] in FINAL_STATES:
            raise FreeRideError(f"the side task is {status['state']}: {status['reason']}")
        if status["attempts"] > 1:
            raise FreeRideError(f"the side task was started again, which spoils the count: {status['reason']}")
        return int(status["steps"])

    def resume(self) -> None:
        """There is nothing to do: the next bubble resumes it."""

    def hold(self) -> float:
        """A queue held at the gate might slow the trainer, and "alone" must not include that. So it is let through."""
        status = self.status()
        if not status["gated"]:
            return 0.0
        page = Page(self._paths.page(status["device"]))
        process = psutil.Process(status["pid"])
        _wait_until_its_host_stops(page.slot(OWNER), process)
        worked_s = _let_the_queue_run_empty(page, process)
        page.resign()
        return worked_s

    def close(self) -> None:
        self._client.cancel(self.id)
        self._client.wait(self.id)


class Uncontrolled(Child):
    """It runs until it is warm, and from then on only between resume() and hold()."""

    needs_hooks = False

    def __init__(self, device: str, arguments: Sequence[str], count: StepCounter, **environment: str) -> None:
        core = core_of(device)
        if core is None:
            environment |= {"CUDA_VISIBLE_DEVICES": device, "OMP_NUM_THREADS": "4"}
            super().__init__(arguments, environment, end_signal=signal.SIGINT)
        else:
            environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            super().__init__(arguments, environment, end_signal=signal.SIGKILL)
            os.sched_setaffinity(self.process.pid, {core})
        self._count = count
        self._timed_steps, self._timed_s = 0, 0.0

    def steps(self) -> int:
        self.require_alive("the side task")
        return self._count(self.output)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def hold(self) -> float:
        self.process.send_signal(signal.SIGSTOP)
        time.sleep(LONGEST_QUEUE_S)
        return 0.0

    def warm_up(self) -> None:
        self.reach(WARM_STEPS)
        self.hold()

    def time_steps(self, seconds: float) -> None:
        """Adds to `step_s`. Nothing else may be using the device."""
        self.resume()
        first, start_s = self.reach(self.steps() + 2)
        time.sleep(seconds)
        last, end_s = self.reach(self.steps() + 1)
        self.hold()
        self._timed_steps += last - first
        self._timed_s += end_s - start_s

    @property
    def step_s(self) -> float:
        return self._timed_s / self._timed_steps

    def reach(self, count: int) -> tuple[int, float]:
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while (steps := self.steps()) < count:
            if time.monotonic() > deadline_s:
                raise FreeRideError(f"the side task took no step in {START_TIMEOUT_S} s")
            time.sleep(0.0005 if steps else 0.05)
        return steps, time.perf_counter()


def rmat_edges(scale: int, arrays: Any = np, edge_factor: int = 16, seed: int = 1) -> Any:
    """Graph500's generator, with shuffled ids. `arrays` is NumPy or CuPy."""
    random = arrays.random.default_rng(seed)
    edges = arrays.zeros((2, edge_factor << scale), np.int32)
    for bit in range(scale):
        # Each edge falls into one quadrant of the adjacency matrix, with chances of 57, 19, 19 and 5%.
        draw = random.random(edges.shape[1], dtype=np.float32)
        is_lower = draw >= 0.76
        is_right = ((draw >= 0.57) & (draw < 0.76)) | (draw >= 0.95)
        edges[0] |= is_lower.astype(np.int32) << bit
        edges[1] |= is_right.astype(np.int32) << bit
    shuffled = arrays.asarray(np.random.default_rng(seed).permutation(1 << scale).astype(np.int32))
    return arrays.ascontiguousarray(shuffled[edges].T)
