"""The `ctx` that a task is given."""

import os
import sys
from collections.abc import AsyncIterable, Callable, Iterable
from pathlib import Path
from typing import TypeVar

from freeride.errors import FreeRideError
from freeride.worker import cuda, loop_source, state
from freeride.worker.checkpoint_format import Ending, SavedLoop
from freeride.worker.checkpoints import CannotResume, Checkpoints
from freeride.worker.loops import Steps, length_of
from freeride.worker.outputs import Output
from freeride.worker.pacing import Pacer
from freeride.worker.progress import OpenLoop, Progress
from freeride.worker.saving import Saver

Item = TypeVar("Item")


class Context:
    """`device` is "cuda" or "cpu". A task sees only its own GPU."""

    def __init__(self, device: str, pacer: Pacer, checkpoints: Checkpoints | None = None) -> None:
        self.device = device
        self._pacer = pacer
        self._checkpoints = checkpoints = checkpoints or Checkpoints()
        self._signals = checkpoints.signals
        self._progress = Progress(checkpoints.header.checkpoints[0].loops if checkpoints.is_resuming else [])
        self._saver = Saver(checkpoints, self._progress, pacer)
        self._can_resume = checkpoints.directory is not None
        self._wait_for_device: Callable[[], None] = cuda.synchronize if device == "cuda" else lambda: None
        self._fence = cuda.StepFence() if device == "cuda" and pacer.may_run_ahead else None
        self._steps = 0  # handed out and returned; the GPU may still be at the last
        self._total: int | None = None
        self._in_step = False
        self._must_leave = False
        self._knows_its_shard = False
        self._has_warned = False
        self._has_only_skipped_steps = checkpoints.is_resuming
        self._has_skipped_a_loop = False

    @property
    def shard(self) -> tuple[int, int]:
        """(index, count) under `--shards`, and else (0, 1). Each shard must take its own share of the items."""
        self._knows_its_shard = True
        shard = self._checkpoints.shard
        return (shard.index, shard.count) if shard else (0, 1)

    def setup(self) -> "Setup":
        """A `with` or `async with` block for the first use of the device. It starts in the longest bubble."""
        return Setup(self)

    def state(self, **objects: object) -> None:
        """Saves these with each checkpoint, and restores them on a resume.

        Each has state_dict() and load_state_dict(), or is a dict, list or set. What is inside is refilled in place.
        """
        if self._progress.open_loops:
            raise FreeRideError("call ctx.state() outside ctx.steps(), or a resume would skip it")
        self._checkpoints.add_state(objects)

    def output(self, path: str | os.PathLike[str], *, whole: bool = False) -> Output:
        """A file of lines that is committed with each checkpoint. With `whole`, it appears only when complete."""
        return self._checkpoints.add_output(Path(path).resolve(), whole=whole)

    def steps(self, items: Iterable[Item] | AsyncIterable[Item], total: int | None = None) -> Steps[Item]:
        """Hands out `items` in bubbles, to `for` or `async for`. `total` is for items that have no length.

        A resume passes over those that are done. Items with a state_dict() in state() keep their own place instead.
        """
        length = length_of(items, total)
        self._end_step()
        self._total = self._steps + length if length and self._steps + length < 2**63 else None
        self._settle()
        caller, variable = sys._getframe(1), None
        if self._can_resume:
            variable = loop_source.variable_read_afterwards(caller.f_code.co_filename, caller.f_lineno)
        return Steps(self, items, length, variable)

    def _open_loop(self, runner: object) -> OpenLoop:
        if self._must_leave and (self._signals.is_leaving or not self._progress.open_loops):
            self._signals.end_the_task()
        loop = self._progress.open(runner)
        loop.steps = self._steps
        if self._can_resume and (loop.route or loop.saved):
            loop.originals = self._saver.originals()
        return loop

    def _restore(self, loop: OpenLoop, saved: SavedLoop) -> None:
        """Gives the task the state that it had after the loop's items that are done."""
        assert saved.snapshot and loop.originals
        state.restore(self._checkpoints.objects, loop.originals, self._checkpoints.load(saved.snapshot))
        self._checkpoints.is_wanted = True  # a step that is skipped may have named the first output
        loop.done, loop.snapshot = saved.done, saved.snapshot
        loop.steps = self._steps = saved.steps

    def _arrive(self, loop: OpenLoop, saved: SavedLoop) -> None:
        if saved.ending != "open":
            self._progress.close(loop, saved.ending)
            self._has_skipped_a_loop = True
        if not self._progress.ahead:
            self._checkpoints.arrive()
            self._settle()

    def _item_done(self, loop: OpenLoop) -> None:
        if self._checkpoints.is_resuming and loop.saved and loop.saved.ending == "open":
            raise CannotResume("a step ended before it got back there, and the task must take the same steps")
        self._progress.item_done(loop)
        if not self._checkpoints.is_wanted:
            return
        if not self._must_leave and (loop.route or not self._can_resume) and self._saver.is_due():
            self._settle_in(loop)
            self._saver.save(loop, is_urgent=False)
        if loop.has_inner_loops and loop.snapshot is None and self._may_take_a_snapshot(loop, is_needed=False):
            self._settle_in(loop)
            with self._signals.held_back():
                self._saver.take_a_snapshot(loop)
                self._saver.note(loop.route_through("open"))
        if not self._progress.can_be_saved_in_a_loop and self._saver.is_active and loop.done != loop.length:
            self._warn_that_it_cannot_be_saved()
        if self._must_leave:
            self._save_and_leave(loop)

    def _save_and_leave(self, loop: OpenLoop) -> None:
        """It goes on to the end of an outer step if this inner loop cannot be saved, or has just had its last item."""
        if self._saver.is_active and loop.route and loop.snapshot is None:
            self._settle_in(loop)
            self._saver.save(loop, is_urgent=True)
        self._saver.commit_the_last_snapshot()
        is_inner = loop is not self._progress.open_loops[0]
        if not (is_inner and (loop.route is None or loop.done == loop.length) and self._can_be_saved_later):
            self._signals.end_the_task()

    @property
    def _can_be_saved_later(self) -> bool:
        return self._saver.is_active and self._progress.can_be_saved_in_a_loop

    def _close_loop(self, loop: OpenLoop, ending: Ending, *, can_be_passed_over: bool) -> None:
        if loop.has_item_out:
            self._progress.item_done(loop)
        loop.snapshot = None  # the iterable may have changed the state as it ended
        if ending == "exhausted":
            self._settle()
            self._has_skipped_a_loop |= self._has_only_skipped_steps and loop.saved is not None
        elif not can_be_passed_over or self._signals.may_have_cut_the_task_short:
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

    def _may_take_a_snapshot(self, loop: OpenLoop, *, is_needed: bool) -> bool:
        if loop.route is None or not self._saver.is_active:
            return False
        return (is_needed or self._saver.can_afford_an_inner_snapshot()) and self._saver.has_room_after(loop.route)

    def _settle_in(self, loop: OpenLoop) -> None:
        self._settle()
        loop.steps = self._steps

    def _warn_that_it_cannot_be_saved(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        print(
            f"freeride: the task cannot be saved from here on, because {self._progress.obstacle}; "
            "an outer loop over ctx.steps() would be saved after each of its items",
            file=sys.stderr,
        )

    def _on_stop(self) -> None:
        """The task leaves after its present step if that lets it be saved, or else at once."""
        if not (self._can_resume and (self._checkpoints.is_wanted or self._checkpoints.is_resuming)):
            self._signals.tell_the_task()  # it may keep a checkpoint of its own
            return
        self._must_leave = True
        if self._saver.is_active:
            self._saver.commit_the_last_snapshot()
        if not self._can_be_saved_later:
            self._signals.end_the_task()

    def _may_be_the_resumes_fault(self, error: Exception) -> bool:
        """Code after a loop that was skipped whole finds the variables that its steps set missing or empty."""
        if not (self._has_skipped_a_loop and self._has_only_skipped_steps) or self._signals.is_leaving:
            return False
        if isinstance(error, UnboundLocalError):
            return True
        # Any of these may also be a plain mistake, for which a checkpoint in the middle of a loop is not given up.
        is_about_a_value = isinstance(error, ArithmeticError | AttributeError | LookupError | TypeError | ValueError)
        return is_about_a_value and self._checkpoints.header.checkpoints[0].skips_a_whole_loop

    def _begin_step(self) -> None:
        # The item has been fetched by now, so a loader's work overlaps the GPU's work on the last step.
        self._end_step()
        self._pacer.before_step()
        self._in_step = True
        if not self._checkpoints.is_resuming:
            self._has_only_skipped_steps = False

    def _end_step(self) -> None:
        if not self._in_step:
            return
        self._in_step = False
        self._steps += 1
        if self._fence is None:
            self._wait_for_device()
        is_done = self._fence is None or self._fence.step_queued()
        self._pacer.after_step()
        if not self._checkpoints.is_resuming:
            self._pacer.report(self._steps - (not is_done), self._total)

    def _settle(self) -> None:
        """Also counts a step that the task left by `break` or `return`."""
        self._end_step()
        self._wait_for_device()
        if not self._checkpoints.is_resuming:
            self._pacer.report(self._steps, self._total)

    def _finish(self) -> None:
        self._signals.exit_if_cut_short()
        if self._checkpoints.shard and not self._knows_its_shard:
            raise FreeRideError("the task never read ctx.shard, so every shard did all the work: leave out --shards")
        self._settle()
        with self._signals.held_back(), self._pacer.saving():
            self._checkpoints.finish(self._steps)
        self._pacer.report(self._steps, self._steps)


class Setup:
    def __init__(self, context: Context) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._context._settle()
        self._context._pacer.before_setup()

    def __exit__(self, exception_type: object, *details: object) -> None:
        if exception_type is None:
            self._context._wait_for_device()

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, exception_type: object, *details: object) -> None:
        self.__exit__(exception_type)
