"""Tells what a trainer's signal handler raised from a failure of the hooks, so that it reaches the trainer.

Python runs a handler in the middle of any code, so its exception can come out of any line of the hooks.
"""

import functools
import signal
import threading
import traceback
from types import FrameType
from typing import Any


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
