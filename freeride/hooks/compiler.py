"""Keeps torch.compile from tracing the hooks, so that it builds the graphs that it builds with no hooks."""

import sys
from typing import Any, TypeVar

Function = TypeVar("Function")


def hidden(function: Function, *, with_its_calls: bool = True) -> Function:
    """For a wrapper that may be called while a compiled function runs. It loads no part of the compiler."""
    frames: Any = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "eval_frame", None)
    code = function.__code__  # type: ignore[attr-defined]
    if hasattr(frames, "set_code_exec_strategy"):
        skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip if with_its_calls else usual))
    elif hasattr(frames, "skip_code"):  # before torch 2.7
        frames.skip_code(code)
    return function
