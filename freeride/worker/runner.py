"""Runs a task function to its end."""

import inspect
import signal
from collections.abc import Sequence
from pathlib import Path

import uvloop

from freeride.errors import FreeRideError
from freeride.worker import targets
from freeride.worker.checkpoints import CannotResume, Checkpoints
from freeride.worker.context import Context
from freeride.worker.joining import Shard
from freeride.worker.pacing import Pacer
from freeride.worker.stop_signals import EventLoop


def run_task(
    target: str,
    arguments: Sequence[str],
    device: str,
    pacer: Pacer,
    checkpoint_dir: Path | None = None,
    shard: Shard | None = None,
) -> None:
    """With `checkpoint_dir`, it resumes from there, and SIGTERM makes it save and exit."""
    checkpoints = Checkpoints(checkpoint_dir, shard)
    header = checkpoints.header
    if (shard and shard.has_finished()) or header.finished:  # the task ended, but its agent died before noting that
        pacer.report(header.steps, header.steps)
        _join(shard, pacer)
        return
    context = Context(device, pacer, checkpoints)
    controller = context._controller
    if checkpoint_dir is None:
        watching = checkpoints.signals.watching((signal.SIGTERM,), None)
    else:  # under `run --resume`, the terminal's signals reach the task too
        watching = checkpoints.signals.watching((signal.SIGTERM, signal.SIGINT, signal.SIGHUP), controller.on_stop)
    try:
        with watching:
            _call(target, arguments, context, checkpoints, pacer)
            checkpoints.signals.exit_if_cut_short()
            if shard and not context._has_read_its_shard:
                raise FreeRideError(
                    "the task never read ctx.shard, so every shard did all the work: leave out --shards"
                )
            controller.finish()
        _join(shard, pacer)
    except BaseException as error:
        if isinstance(error, CannotResume):
            checkpoints.drop_the_newest()
        checkpoints.give_up()
        raise
    finally:
        pacer.finish()


def _call(target: str, arguments: Sequence[str], context: Context, checkpoints: Checkpoints, pacer: Pacer) -> None:
    try:
        function, bound = targets.load(target, arguments)
    except SystemExit:  # after --help, or from a handler that the task's file has installed
        checkpoints.signals.exit_if_cut_short()
        raise
    try:
        checkpoints.begin()
        result = function(context, *bound.args[1:], **bound.kwargs)
        if inspect.iscoroutine(result):
            uvloop.run(result, loop_factory=EventLoop)
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    except Exception as error:
        if context._controller.may_be_the_resumes_fault(error):
            advice = "keep what the steps set for later code in ctx.state()"
            raise CannotResume(f"{type(error).__name__} after a skipped loop ({error}); {advice}") from error
        completed = checkpoints.completed_outputs()
        if checkpoints.shard and completed and not checkpoints.is_resuming:
            checkpoints.shard.hand_in(completed, finished=False)
            _join(checkpoints.shard, pacer)
        raise


def _join(shard: Shard | None, pacer: Pacer) -> None:
    if shard:
        with pacer.saving():
            shard.join_if_last()
