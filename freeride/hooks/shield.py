"""Stands between the trainer and the hooks' code, in both directions.

No failure of the hooks reaches the trainer. And the trainer's signal handlers, which Python runs in the middle of any
code, behave as they do with no hooks: they may call hooked functions, and what they raise is the trainer's to catch.
"""

import functools
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # It says that this thread is in the hooks. Unlike a flag, no exception can leave it set.
        self.inside: Any = threading.RLock()


_thread = _ThreadState()


def call(on_failure: Callable[[Exception], object], action: Callable[..., Result], *arguments: Any) -> Result | None:
    """None if it failed, or if a signal handler has interrupted the hooks and come into them again."""
    inside = _thread.inside
    if inside._is_owned():
        return None
    with inside:
        try:
            return action(*arguments)
        except Exception as error:
            pass_on_if_the_trainers(error)
            on_failure(error)
    return None


def pass_on_if_the_trainers(error: Exception) -> None:
    """For every `except` that may run in the main thread. A handler's TimeoutError is an OSError too."""
    found = _raised_by_a_handler(error)
    try:
        if found is not None:
            raise found
    finally:
        del error, found  # a cycle through this frame would keep the interrupted wait's ticket alive


def _raised_by_a_handler(error: BaseException | None) -> BaseException | None:
    if threading.current_thread() is not threading.main_thread():
        return None
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    while error is not None:
        if any(frame.f_code in handlers or _was_given_its_caller(frame) for frame in _frames_of(error)):
            return error
        error = error.__cause__  # a library may have put an exception of its own around it
    return None


def _frames_of(error: BaseException) -> list[FrameType]:
    """Without the first, which caught it."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler gets the frame that it interrupted. That finds one which has since put another in its place."""
    for value in frame.f_locals.values():
        values = value if type(value) is tuple else (value,)
        if frame.f_back is not None and any(each is frame.f_back for each in values):
            return True
    return False


class ignoring:
    """As contextlib.suppress, but never for what a signal handler raised."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, self._kinds) and _raised_by_a_handler(error) is None
