"""Decides what happens at the start of a task's loop, between its items and at its end: a save, a resume or an exit.

The module `progress` explains the routes and snapshots that these decisions are about.
"""

import sys

from freeride.worker import state
from freeride.worker.checkpoint_format import Ending, SavedLoop
from freeride.worker.checkpoints import CannotResume, Checkpoints
from freeride.worker.pacing import Pacer
from freeride.worker.progress import OpenLoop, Progress
from freeride.worker.saving import Saver
from freeride.worker.stepping import Stepper

_ERRORS_ABOUT_A_VALUE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Controller:
    def __init__(self, device: str, pacer: Pacer, checkpoints: Checkpoints) -> None:
        self.stepper = Stepper(device, pacer, checkpoints)
        self.can_resume = checkpoints.directory is not None
        self._pacer = pacer
        self._checkpoints = checkpoints
        self._signals = checkpoints.signals
        self._progress = Progress(checkpoints.header.checkpoints[0].loops if checkpoints.is_resuming else [])
        self._saver = Saver(checkpoints, self._progress, pacer)
        self._must_leave = False  # it was told to stop, and is on its way to a point where it can be saved
        self._has_warned = False
        self._has_only_skipped_steps = checkpoints.is_resuming
        self._has_skipped_a_loop = False

    @property
    def is_in_a_loop(self) -> bool:
        return bool(self._progress.open_loops)

    def open_loop(self, runner: object) -> OpenLoop:
        if self._must_leave and (self._signals.is_leaving or not self.is_in_a_loop):
            self._signals.end_the_task()
        loop = self._progress.open(runner)
        loop.steps = self.stepper.count
        if self.can_resume and (loop.route or loop.saved):
            loop.originals = self._saver.originals()
        return loop

    def restore(self, loop: OpenLoop, saved: SavedLoop) -> None:
        """Gives a resuming task the state that it had after the items of this loop that are done."""
        assert saved.snapshot and loop.originals
        state.restore(self._checkpoints.objects, loop.originals, self._checkpoints.load(saved.snapshot))
        self._checkpoints.is_wanted = True  # a step that is skipped may have named the first output
        loop.done = saved.done
        loop.snapshot = saved.snapshot
        loop.steps = self.stepper.count = saved.steps

    def arrive(self, loop: OpenLoop, saved: SavedLoop) -> None:
        """A resume has skipped all that was done in this loop. If the checkpoint has no further loop, it is over."""
        if saved.ending != "open":
            self._progress.close(loop, saved.ending)
            self._has_skipped_a_loop = True
        if not self._progress.ahead:
            self._checkpoints.end_the_resume()
            self.stepper.settle()

    def begin_step(self) -> None:
        self.stepper.begin()
        if not self._checkpoints.is_resuming:
            self._has_only_skipped_steps = False

    def item_done(self, loop: OpenLoop) -> None:
        if self._checkpoints.is_resuming and loop.saved and loop.saved.ending == "open":
            raise CannotResume("a step ended before it got back there, and the task must take the same steps")
        self._progress.item_done(loop)
        if not self._checkpoints.is_wanted:
            return
        has_something_to_write = loop.route or not self.can_resume  # with no checkpoints, the outputs are written
        if not self._must_leave and has_something_to_write and self._saver.is_due():
            self._settle_in(loop)
            self._saver.save(loop, is_urgent=False)
        # A checkpoint inside the next item's inner loops needs the state from the start of that item.
        if loop.has_inner_loops and loop.snapshot is None and self._may_take_a_snapshot(loop, is_needed=False):
            self._settle_in(loop)
            with self._signals.held_back():
                self._saver.take_a_snapshot(loop)
                self._saver.note(loop.route_through("open"))
        if self._saver.is_active and not self._progress.can_be_saved_in_a_loop and not loop.has_had_its_last_item:
            self._warn_that_it_cannot_be_saved()
        if self._must_leave:
            self._save_and_leave(loop)

    def close_loop(self, loop: OpenLoop, ending: Ending, *, can_be_skipped: bool) -> None:
        if loop.has_item_out:
            self._progress.item_done(loop)
        loop.snapshot = None  # the iterable may have changed the state as it ended
        if ending == "exhausted":
            self.stepper.settle()
            if self._has_only_skipped_steps and loop.saved is not None:
                self._has_skipped_a_loop = True
        elif not can_be_skipped or self._signals.may_have_cut_the_task_short:
            self._progress.lose_the_route(loop, "a loop was left early, and not by a plain `break`")
        if loop.done:
            self._progress.note_the_last_step(loop)
        self._pacer.outside_steps()
        with self._signals.held_back():
            is_outermost = len(self._progress.open_loops) == 1
            if self._may_take_a_snapshot(loop, is_needed=is_outermost or self._must_leave):
                self._settle_in(loop)
                self._saver.take_a_snapshot(loop)
            route = self._progress.close(loop, ending if self._checkpoints.is_wanted else "run again")
            if self._saver.is_active:
                # An iterable that keeps its own place may have left items undone, for a resume to try again.
                self._saver.note(None if loop.keeps_its_place else route)
        if self._must_leave:
            self._saver.commit_the_last_snapshot()
            if ending == "exhausted" and not self._can_be_saved_later:
                self._signals.end_the_task()

    def on_stop(self) -> None:
        """Handles a stop signal. The task leaves after its present step if that lets it be saved, or else at once."""
        uses_checkpoints = self.can_resume and (self._checkpoints.is_wanted or self._checkpoints.is_resuming)
        if not uses_checkpoints:
            self._signals.tell_the_task()  # it may keep a checkpoint of its own
            return
        self._must_leave = True
        if self._saver.is_active:
            self._saver.commit_the_last_snapshot()
        if not self._can_be_saved_later:
            self._signals.end_the_task()

    def may_be_the_resumes_fault(self, error: Exception) -> bool:
        """After a loop that a resume skipped whole, the variables that its steps would set are missing or empty."""
        if not (self._has_skipped_a_loop and self._has_only_skipped_steps) or self._signals.is_leaving:
            return False
        if isinstance(error, UnboundLocalError):
            return True
        # Any of these may also be a plain mistake, for which a checkpoint in the middle of a loop is not given up.
        return isinstance(error, _ERRORS_ABOUT_A_VALUE) and self._checkpoints.header.checkpoints[0].skips_a_whole_loop

    def finish(self) -> None:
        """Completes the outputs, after the task's function has returned."""
        self.stepper.settle()
        with self._signals.held_back(), self._pacer.saving():
            self._checkpoints.finish(self.stepper.count)
        self._pacer.report(self.stepper.count, self.stepper.count)

    def _save_and_leave(self, loop: OpenLoop) -> None:
        if self._saver.is_active and loop.route and loop.snapshot is None:
            self._settle_in(loop)
            self._saver.save(loop, is_urgent=True)
        self._saver.commit_the_last_snapshot()
        # If an inner loop cannot be saved, or is about to end, the end of the outer step is the better place to leave.
        is_inner = loop is not self._progress.open_loops[0]
        is_better_saved_later = is_inner and (loop.route is None or loop.has_had_its_last_item)
        if not (is_better_saved_later and self._can_be_saved_later):
            self._signals.end_the_task()

    @property
    def _can_be_saved_later(self) -> bool:
        return self._saver.is_active and self._progress.can_be_saved_in_a_loop

    def _may_take_a_snapshot(self, loop: OpenLoop, *, is_needed: bool) -> bool:
        if loop.route is None or not self._saver.is_active:
            return False
        return (is_needed or self._saver.can_afford_an_inner_snapshot()) and self._saver.has_room_after(loop.route)

    def _settle_in(self, loop: OpenLoop) -> None:
        """Waits for the device, so that the state can be read, and notes in the loop how many steps are done."""
        self.stepper.settle()
        loop.steps = self.stepper.count

    def _warn_that_it_cannot_be_saved(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        print(
            f"freeride: the task cannot be saved from here on, because {self._progress.obstacle}; "
            "an outer loop over ctx.steps() would be saved after each of its items",
            file=sys.stderr,
        )
