"""Runs a task function to its end."""

import inspect
from collections.abc import Sequence

import uvloop

from freeride.worker import targets
from freeride.worker.context import Context
from freeride.worker.pacing import Pacer


def run_task(target: str, arguments: Sequence[str], device: str, pacer: Pacer) -> None:
    function, bound = targets.load(target, arguments)
    context = Context(device, pacer)
    try:
        result = function(context, *bound.args[1:], **bound.kwargs)
        if inspect.iscoroutine(result):
            uvloop.run(result)
        context._finish()
    finally:
        pacer.finish()
