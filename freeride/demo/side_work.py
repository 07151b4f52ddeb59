"""Side work whose finished steps can be counted: under the agent, or in a process that nothing controls."""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import psutil

from freeride.bus.native import HOST_PARKED, MARK_KIND_BITS, LaneFields, SlotFields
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
LONGEST_DRAIN_S = 10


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
        return ["-m", "freeride.demo.free_task", self._file.name, "cpu" if device.startswith("cpu") else "cuda", *task]

    def read(self, _output: Callable[[], str]) -> int:
        return int.from_bytes(os.pread(self._file.fileno(), 8, 0), "little")


StepCounter = Callable[[Callable[[], str]], int]


def _lanes(slot: SlotFields) -> list[LaneFields]:
    return list(slot.lanes[: slot.lane_count + 1])


def _marks(slot: SlotFields) -> list[int]:
    return [lane.reached for lane in _lanes(slot)]


def _has_work_queued(slot: SlotFields) -> bool:
    return any(lane.pid and lane.reached >> MARK_KIND_BITS != lane.marked_us % 2**29 for lane in _lanes(slot))


class Submitted:
    """A task under the agent. One that is a command needs `count`, which is given a way to read its output."""

    needs_hooks = True

    def __init__(self, *task: Any, count: StepCounter | None = None, **options: Any) -> None:
        self._paths = Paths.from_environment()
        self._client = Client()
        self._count = count
        self.id = self._client.submit(*task, **options)

    def status(self) -> dict[str, Any]:
        return dict(self._client.status(self.id)["tasks"][0])

    def steps(self) -> int:
        status = self.status()
        if status["state"] in FINAL_STATES:
            raise FreeRideError(f"the side task is {status['state']}: {status['reason']}")
        if status["attempts"] > 1:
            raise FreeRideError(f"the side task was started again, which spoils the count: {status['reason']}")
        return self._count(lambda: self._client.logs(self.id)) if self._count else int(status["steps"])

    def resume(self) -> None:
        """The next bubble does."""

    def hold(self) -> float:
        """A queue held at the gate might slow the trainer, and "alone" must not include that. So it is let through."""
        status = self.status()
        if not status["gated"]:
            return 0.0
        page = Page(self._paths.page(status["device"]))
        slot, shut_word = page.slot(OWNER), page.fields.word
        process, deadline_s = psutil.Process(status["pid"]), time.monotonic() + LONGEST_QUEUE_S
        while slot.host != HOST_PARKED and process.status() != psutil.STATUS_STOPPED and time.monotonic() < deadline_s:
            time.sleep(0.002)
        start_s = moved_s = time.monotonic()
        marks = _marks(slot)
        while (now_s := time.monotonic()) < moved_s + (LONGEST_KERNEL_S if _has_work_queued(slot) else QUIET_S):
            slot.lease_left = 0
            page.fields.word = shut_word | OWNER  # with no doorbell, the task's host stays stopped
            if (now := _marks(slot)) != marks:
                marks, moved_s = now, now_s
            if now_s > start_s + LONGEST_DRAIN_S:
                page.fields.word = shut_word
                raise FreeRideError(f"the side task's queue did not run empty; its process is {process.status()}")
        page.fields.word = shut_word
        page.resign()
        return moved_s - start_s

    def close(self) -> None:
        self._client.cancel(self.id)
        self._client.wait(self.id)


class Uncontrolled(Child):
    """It runs until it is warm, and from then on only between resume() and hold()."""

    needs_hooks = False

    def __init__(self, device: str, arguments: Sequence[str], count: StepCounter, **environment: str) -> None:
        core = core_of(device)
        environment |= {
            "CUDA_VISIBLE_DEVICES": device if core is None else "",
            "OMP_NUM_THREADS": "4" if core is None else "1",
        }
        super().__init__(arguments, environment, end_signal=signal.SIGINT if core is None else signal.SIGKILL)
        if core is not None:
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
        self._reach(WARM_STEPS)
        self.hold()

    def time_steps(self, seconds: float) -> None:
        """Adds to `step_s`. Nothing else may be using the device."""
        self.resume()
        first, start_s = self._reach(self.steps() + 2)
        time.sleep(seconds)
        last, end_s = self._reach(self.steps() + 1)
        self.hold()
        self._timed_steps += last - first
        self._timed_s += end_s - start_s

    @property
    def step_s(self) -> float:
        return self._timed_s / self._timed_steps

    def _reach(self, count: int) -> tuple[int, float]:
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
        draw = random.random(edges.shape[1], dtype=np.float32)  # quadrants of 57, 19, 19 and 5%
        edges[0] |= (draw >= 0.76).astype(np.int32) << bit
        edges[1] |= ((draw >= 0.57) & (draw < 0.76) | (draw >= 0.95)).astype(np.int32) << bit
    shuffled = arrays.asarray(np.random.default_rng(seed).permutation(1 << scale).astype(np.int32))
    return arrays.ascontiguousarray(shuffled[edges].T)
