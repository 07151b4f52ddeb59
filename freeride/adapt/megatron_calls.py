"""Intercepts Megatron-Core's schedules, which are plain functions with no engine to attach to.

A script may hold such a function from before attach(), so replacing it in its module would not do. Its code is
replaced instead, and the stock code runs from a copy of the function.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from freeride.errors import FreeRideError
from freeride.hooks.adapters import megatron
from freeride.hooks.patches import Patches

ONE_F_ONE_B = "forward_backward_pipelining_without_interleaving"
SCHEDULES = (ONE_F_ONE_B, "forward_backward_pipelining_with_interleaving", "forward_backward_no_pipelining")


class Pipeline:
    """Stands for an engine: one model, as a schedule trains it. It keeps neither alive."""

    def __init__(self) -> None:
        self.schedule_name = ""
        self.arguments: dict[str, Any] = {}  # of the call that is under way
        self.announced_to: object = None

    def train(self, stock: Callable[..., Any]) -> Any:
        return stock(**self.arguments)


_pipelines: weakref.WeakKeyDictionary[Any, Pipeline] = weakref.WeakKeyDictionary()  # by model
_listeners: list[Callable[[Pipeline], None]] = []


def watch(patches: Patches, on_new_pipeline: Callable[[Pipeline], None]) -> None:
    """Until `patches` are undone, each model is announced just before it is first trained."""
    if not _listeners:
        patches.share(intercept)
        _listeners.append(on_new_pipeline)
        patches.on_undo(_listeners.clear)


def intercept(patches: Patches) -> None:
    for name in SCHEDULES:
        _redirect(getattr(sys.modules[megatron.MODULE], name), patches)


def model_of(arguments: dict[str, Any]) -> Any:
    """Of an interleaved model, the first chunk."""
    model = arguments["model"]
    return model[0] if isinstance(model, list) else model


def _redirect(function: Any, patches: Patches) -> None:
    if function.__closure__ or function.__code__.co_argcount:
        raise FreeRideError(f"{function.__name__} is not Megatron-Core's stock schedule")
    stock = types.FunctionType(function.__code__, function.__globals__)
    stock.__kwdefaults__ = function.__kwdefaults__

    def restore() -> None:
        function.__code__, function.__kwdefaults__ = stock.__code__, stock.__kwdefaults__

    patches.on_undo(restore)
    patches.set(function, "__wrapped__", stock)  # for inspect.signature
    function.__kwdefaults__ = {"_freeride_call": functools.partial(_call, stock)}
    function.__code__ = _redirected.__code__


def _redirected(*, _freeride_call: Callable[..., Any], **arguments: Any) -> Any:
    """This code runs among Megatron's globals, so it can name nothing of this module."""
    return _freeride_call(arguments)


def _call(stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if arguments.get("forward_only") or not arguments.get("model"):
        return stock(**arguments)
    pipeline = _pipelines.setdefault(model_of(arguments), Pipeline())
    pipeline.schedule_name, pipeline.arguments = stock.__name__, arguments
    try:
        for listener in _listeners:
            if pipeline.announced_to is not listener:
                pipeline.announced_to = listener
                listener(pipeline)
        return pipeline.train(stock)
    finally:
        pipeline.arguments = {}
