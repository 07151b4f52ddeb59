"""The `ctx` that a task is given."""

import asyncio
import operator
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Generic, TypeVar

from freeride.worker import cuda
from freeride.worker.pacing import Pacer

Item = TypeVar("Item")


class Context:
    """`device` is "cuda" or "cpu". A task sees only its own GPU."""

    def __init__(self, device: str, pacer: Pacer) -> None:
        self.device = device
        self._pacer = pacer
        self._wait_for_device: Callable[[], None] = cuda.synchronize if device == "cuda" else lambda: None
        self._fence = cuda.StepFence() if device == "cuda" and pacer.may_run_ahead else None
        self._steps = 0  # handed out and returned; the GPU may still be at the last
        self._total: int | None = None
        self._in_step = False

    def setup(self) -> "Setup":
        """A `with` or `async with` block for the first use of the device. It starts in the longest bubble."""
        return Setup(self)

    def steps(self, items: Iterable[Item] | AsyncIterable[Item], total: int | None = None) -> "Steps[Item]":
        """Hands out `items` in bubbles, to `for` or `async for`. `total` is for items that have no length."""
        try:
            total = operator.length_hint(items) if total is None else total
        except OverflowError:
            total = None
        self._end_step()
        self._total = self._steps + total if total and self._steps + total < 2**63 else None
        self._settle()
        return Steps(self, items)

    def _begin_step(self) -> None:
        # The item has been fetched by now, so a loader's work overlaps the GPU's work on the last step.
        self._end_step()
        self._pacer.before_step()
        self._in_step = True

    def _end_step(self) -> None:
        if not self._in_step:
            return
        self._in_step = False
        self._steps += 1
        if self._fence is None:
            self._wait_for_device()
        is_done = self._fence is None or self._fence.step_queued()
        self._pacer.after_step()
        self._pacer.report(self._steps - (not is_done), self._total)

    def _settle(self) -> None:
        """Also counts a step that the task left by `break` or `return`."""
        self._end_step()
        self._wait_for_device()
        self._pacer.report(self._steps, self._total)

    def _finish(self) -> None:
        self._settle()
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


class Steps(Generic[Item]):
    def __init__(self, context: Context, items: Iterable[Item] | AsyncIterable[Item]) -> None:
        self._context = context
        self._items = items

    def __iter__(self) -> Iterator[Item]:
        if not isinstance(self._items, Iterable):
            raise TypeError(f"ctx.steps() got {type(self._items).__name__}: `for` needs an iterable, not an async one")
        for item in self._items:
            self._context._begin_step()
            yield item
        self._context._settle()

    async def __aiter__(self) -> AsyncIterator[Item]:
        if not isinstance(self._items, AsyncIterable):
            for item in self:
                yield item
                await asyncio.sleep(0)  # the task's other coroutines get a turn in every step
            return
        async for item in self._items:
            self._context._begin_step()
            yield item
            await asyncio.sleep(0)
        self._context._settle()
