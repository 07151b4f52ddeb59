"""Lets the worker know that it was told to stop, whatever handler the task installs for that signal.

A handler that calls sys.exit(0), or sets a flag that ends a loop, would otherwise look like the task's own end.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import uvloop


class StopSignals:
    def __init__(self) -> None:
        self.is_leaving = False  # the task has been told, so nothing that it does from now on counts
        self._received: int | None = None
        self._task_handlers: dict[int, Callable[..., object]] = {}
        self._on_stop: Callable[[], None] = self.tell_the_task
        self._holds = 0  # the held_back() blocks that are open
        self._is_held_back = False
        self._is_in_the_task_handler = False

    @property
    def may_have_cut_the_task_short(self) -> bool:
        """Whether the task may have acted on a stop signal. An asyncio loop hears of one even while we hold it back."""
        return self.is_leaving or self._received in self._task_handlers

    @contextlib.contextmanager
    def watching(self, numbers: tuple[int, ...], on_stop: Callable[[], None] | None) -> Iterator[None]:
        """Receives these signals before any handler of the task does, by replacing signal.signal() in the block.

        With `on_stop`, it also receives SIGTERM if the task has no handler, and calls `on_stop` for each signal.
        """
        install, look_up, pid = signal.signal, signal.getsignal, os.getpid()

        def install_behind_ours(number: int, handler: Any) -> Any:
            if number not in numbers or os.getpid() != pid:
                return install(number, handler)
            is_the_tasks = callable(handler) and handler != self._handle
            earlier = install(number, self._handle if is_the_tasks else handler)
            earlier = self._task_handlers.pop(number, earlier)
            if is_the_tasks:
                self._task_handlers[number] = handler
            return earlier

        def look_up_behind_ours(number: int) -> Any:
            return self._task_handlers.get(number) or look_up(number)

        def reset_in_a_child() -> None:
            for number, handler in self._task_handlers.items():
                install(number, handler)
            if on_stop:
                install(signal.SIGTERM, signal.SIG_DFL)

        if on_stop:
            self._on_stop = on_stop
            install(signal.SIGTERM, self._handle)
        os.register_at_fork(after_in_child=reset_in_a_child)
        vars(signal).update(signal=install_behind_ours, getsignal=look_up_behind_ours)
        try:
            yield
        finally:
            vars(signal).update(signal=install, getsignal=look_up)

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """A signal that comes within the block is acted on after it."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if self._is_held_back and not self._holds:
                self._is_held_back = False
                self._on_stop()

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self._received = number
        if self._is_in_the_task_handler:  # the task's handler has called the one that it replaced, which is this
            sys.exit(128 + number)
        if self._holds:
            self._is_held_back = True
        else:
            self._on_stop()

    def tell_the_task(self) -> None:
        """Calls the task's handler, which may let it go on. With none, raises SystemExit."""
        assert self._received is not None
        self.is_leaving = True
        if (handler := self._task_handlers.get(self._received)) is None:
            sys.exit(128 + self._received)
        self._is_in_the_task_handler = True
        try:
            handler(self._received, sys._getframe())
        finally:
            self._is_in_the_task_handler = False

    def end_the_task(self) -> None:
        """Calls the task's handler if that is still to do, and raises SystemExit."""
        if not self.is_leaving:
            self.tell_the_task()
        self.exit_if_cut_short()

    def exit_if_cut_short(self) -> None:
        if self._received is not None and self.may_have_cut_the_task_short:
            sys.exit(128 + self._received)


class EventLoop(uvloop.Loop):
    """uvloop installs a handler without signal.signal(), so StopSignals would not see it."""

    def add_signal_handler(self, sig: int, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        if sig in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(sig, lambda *_: self.call_soon_threadsafe(callback, *args))
        else:
            super().add_signal_handler(sig, callback, *args)
