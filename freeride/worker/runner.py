"""Runs a task function to its end."""

import inspect
import os
import signal
from collections.abc import Sequence
from pathlib import Path

import uvloop

from freeride.worker import targets
from freeride.worker.checkpoints import Checkpoints
from freeride.worker.context import Context
from freeride.worker.pacing import Pacer


def run_task(
    target: str, arguments: Sequence[str], device: str, pacer: Pacer, checkpoint_dir: Path | None = None
) -> None:
    """With `checkpoint_dir`, it resumes from there, and SIGTERM makes it save and exit."""
    checkpoints = Checkpoints(checkpoint_dir)
    if checkpoints.saved and checkpoints.saved.finished:  # its agent died before it could note that
        pacer.report(checkpoints.saved.steps, checkpoints.saved.steps)
        return
    context = Context(device, pacer, checkpoints)
    if checkpoint_dir is not None:
        signal.signal(signal.SIGTERM, lambda *_: context._leave())
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    function, bound = targets.load(target, arguments)
    try:
        try:
            result = function(context, *bound.args[1:], **bound.kwargs)
            if inspect.iscoroutine(result):
                uvloop.run(result)
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
        context._finish()
    except BaseException:
        checkpoints.give_up()
        raise
    finally:
        pacer.finish()
