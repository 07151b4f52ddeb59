"""Decides when a task's state is written: for a checkpoint, and for the code that a resume runs on its way there."""

import contextlib
import sys
from collections.abc import Iterator

from freeride.errors import FreeRideError
from freeride.worker import state
from freeride.worker.checkpoint_format import Checkpoint, SavedOutput
from freeride.worker.checkpoints import Checkpoints
from freeride.worker.pacing import Pacer
from freeride.worker.progress import OpenLoop, Progress, Route
from freeride.worker.refilling import Originals

# The time between two checkpoints is this many times what one costs, within a least and a most interval.
SAVE_COST_FACTOR = 200
SAVE_INTERVAL_NS = (250_000_000, 1_800_000_000_000)
# Cheap checkpoints come sooner at first: the interval is at most so many times what the task has run so far.
CHEAP_SAVE_NS = 50_000_000
YOUTH_FACTOR = 3
# This estimates the cost of the first checkpoint, before any has been timed.
SAVE_NS_PER_BYTE = 2
# The snapshots that let an inner loop be saved may take this long, and then one part in so many of the task's time.
INNER_FREE_NS = 500_000_000
INNER_COST_FACTOR = 20
# A resume needs the state at the end of each loop before its own. Together they may take this much of the disk.
MOST_KEPT_BYTES = 16 * 2**30
_DISK_ERRORS = (OSError, RuntimeError)  # torch reports a full disk as the latter


class Saver:
    def __init__(self, checkpoints: Checkpoints, progress: Progress, pacer: Pacer) -> None:
        self._checkpoints = checkpoints
        self._progress = progress
        self._pacer = pacer
        self._first_step_ns: int | None = None
        self._save_at_ns = 0
        self._has_sized_its_state = False
        self._inner_cost_ns = 0
        self._start_ns = pacer.granted_ns()
        self._uncommitted: tuple[Route, list[SavedOutput]] | None = None  # the last snapshot, as a checkpoint

    @property
    def is_active(self) -> bool:
        checkpoints = self._checkpoints
        if checkpoints.is_resuming or checkpoints.signals.is_leaving or checkpoints.header.finished:
            return False
        return checkpoints.directory is not None and checkpoints.is_wanted

    def is_due(self) -> bool:
        now_ns = self._pacer.granted_ns()
        if self._first_step_ns is None:
            self._first_step_ns = now_ns
            self._save_at_ns = now_ns + SAVE_INTERVAL_NS[0]
        return now_ns >= self._save_at_ns

    def can_afford_an_inner_snapshot(self) -> bool:
        run_ns = self._pacer.granted_ns() - self._start_ns
        return self._inner_cost_ns <= INNER_FREE_NS + run_ns // INNER_COST_FACTOR

    def has_room_after(self, route: Route) -> bool:
        return route.kept_bytes <= min(MOST_KEPT_BYTES, self._checkpoints.free_bytes())

    def originals(self) -> Originals:
        start_ns = self._pacer.running_ns()
        originals = Originals(self._checkpoints.objects)
        self._inner_cost_ns += self._pacer.running_ns() - start_ns
        return originals

    @contextlib.contextmanager
    def _writing(self, survived: tuple[type[Exception], ...] = _DISK_ERRORS) -> Iterator[None]:
        with self._checkpoints.signals.held_back(), self._pacer.saving():
            try:
                yield
            except FreeRideError:
                raise
            except survived as error:
                print(f"freeride: a checkpoint failed, and the task goes on: {error}", file=sys.stderr)

    def save(self, loop: OpenLoop, *, is_urgent: bool) -> None:
        """Writes a checkpoint between two of the loop's items. With no folder for one, it only writes the outputs."""
        start_ns = self._pacer.running_ns()
        put_off_cost_ns = None
        with self._writing():
            if self._checkpoints.directory is None:
                self._checkpoints.flush_outputs(self._checkpoints.outputs_now())
            elif self.is_active and loop.route:
                put_off_cost_ns = self._save_or_put_off(loop, is_urgent=is_urgent)
        self._plan_the_next_save(put_off_cost_ns or self._pacer.running_ns() - start_ns)

    def _save_or_put_off(self, loop: OpenLoop, *, is_urgent: bool) -> int | None:
        """The first checkpoint of a large state is put off, and then its estimated cost is returned."""
        captured = state.capture(self._checkpoints.objects, loop.originals)
        is_the_first = not self._has_sized_its_state
        self._has_sized_its_state = True
        if is_the_first and not is_urgent:
            expected_ns = state.array_bytes(captured["states"]) * SAVE_NS_PER_BYTE
            if expected_ns >= CHEAP_SAVE_NS:
                return expected_ns
        loop.snapshot = self._checkpoints.add_snapshot(captured, state.codec())
        self.note(loop.route_through("open"))
        self._commit()
        return None

    def _plan_the_next_save(self, cost_ns: int) -> None:
        now_ns = self._pacer.granted_ns()
        interval_ns = SAVE_COST_FACTOR * cost_ns
        if cost_ns < CHEAP_SAVE_NS and self._first_step_ns is not None:
            interval_ns = min(interval_ns, YOUTH_FACTOR * (now_ns - self._first_step_ns))
        least_ns, most_ns = SAVE_INTERVAL_NS
        self._save_at_ns = now_ns + min(max(least_ns, interval_ns), most_ns)

    def take_a_snapshot(self, loop: OpenLoop) -> None:
        """Writes the state without a commit. A state that cannot be pickled must not fail a task that needs none."""
        start_ns = self._pacer.running_ns()
        with self._writing(survived=(Exception,)):
            captured = state.capture(self._checkpoints.objects, loop.originals)
            loop.snapshot = self._checkpoints.add_snapshot(captured, state.codec())
        self._inner_cost_ns += self._pacer.running_ns() - start_ns

    def note(self, route: Route | None) -> None:
        """Notes that the task is at the end of this route, so that an eviction can still commit it later."""
        if route:
            self._uncommitted = route, self._checkpoints.outputs_now()
        if self._checkpoints.needs_a_sweep:
            self._sweep()

    def commit_the_last_snapshot(self) -> None:
        if self._uncommitted:
            with self._writing():
                self._commit()

    def _commit(self) -> None:
        if self._uncommitted:
            route, outputs = self._uncommitted
            self._checkpoints.commit(Checkpoint(route.loops(), outputs))
            self._uncommitted = None
            self._sweep()

    def _sweep(self) -> None:
        routes = self._progress.routes()
        if self._uncommitted:
            routes.append(self._uncommitted[0])
        self._checkpoints.sweep(loop for route in routes for loop in route.loops())
