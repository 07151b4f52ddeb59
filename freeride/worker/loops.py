"""The iterators behind ctx.steps(). Between two items of an outermost loop is where a task can be saved."""

import asyncio
import itertools
import operator
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from freeride.errors import FreeRideError

if TYPE_CHECKING:
    from freeride.worker.context import Context

Item = TypeVar("Item")
_END: Any = object()


def length_of(items: object, stated: int | None) -> int | None:
    try:
        return (operator.length_hint(items) if stated is None else stated) or None
    except OverflowError:
        return None


class Steps(Generic[Item]):
    def __init__(self, context: "Context", items: Iterable[Item] | AsyncIterable[Item], length: int | None) -> None:
        self._given = context, items, length

    def __iter__(self) -> Iterator[Item]:
        if not isinstance(items := self._given[1], Iterable):
            raise TypeError(f"ctx.steps() got {type(items).__name__}: `for` needs an iterable, not an async one")
        return Loop(*self._given)

    def __aiter__(self) -> AsyncIterator[Item]:
        return Loop(*self._given)


class Loop(Generic[Item]):
    """A class and no generator, because an async generator left by `break` learns of that only later."""

    def __init__(self, context: "Context", items: Any, length: int | None) -> None:
        self._context = context
        self._items = items
        self._length = length
        self._is_outermost = False
        self._source: Any = None
        self._is_open = self._has_item_out = False

    def __iter__(self) -> "Loop[Item]":
        return self

    def __aiter__(self) -> "Loop[Item]":
        return self

    def __next__(self) -> Item:
        if self._source is None:
            count, is_last = self._open()
            if isinstance(self._items, range | list | tuple) and count:
                self._require_enough(len(self._items), count)
                self._source = iter(self._items[count:])
            elif count:
                self._source = iter(self._items)
                skipped = deque(enumerate(itertools.islice(self._source, count), 1), 1)
                self._require_enough(skipped[0][0] if skipped else 0, count)
            self._arrive(is_last)
            if self._source is None:
                self._source = iter(self._items)
        self._between_items()
        if (item := self._hand_out(next(self._source, _END) if self._is_open else _END)) is _END:
            raise StopIteration
        return item

    async def __anext__(self) -> Item:
        if self._has_item_out:
            await asyncio.sleep(0)  # the task's other coroutines get a turn in every step
        if not isinstance(self._items, AsyncIterable):
            item = next(self, _END)
        else:
            if self._source is None:
                count, is_last = self._open()
                self._source = aiter(self._items)
                for done in range(count):
                    self._require_enough(count if await anext(self._source, _END) is not _END else done, count)
                self._arrive(is_last)
            self._between_items()
            item = self._hand_out(await anext(self._source, _END) if self._is_open else _END)
        if item is _END:
            raise StopAsyncIteration
        return item

    def _open(self) -> tuple[int, bool | None]:
        """How many items to pass over, and whether the checkpoint lies here; None if it does not lie ahead."""
        self._is_open, self._is_outermost = True, not self._context._open_loops
        return self._context._open_loop(self._items, self._length)

    def _arrive(self, is_last: bool | None) -> None:
        if is_last:
            self._context._arrive()
        elif is_last is not None:
            self._close()
            self._source = self._source or iter(())

    @staticmethod
    def _require_enough(found: int, count: int) -> None:
        if found < count:
            raise FreeRideError(
                f"the steps end after {found:,} items, and the checkpoint has {count:,}: submit it anew"
            )

    def _between_items(self) -> None:
        if self._has_item_out:
            self._has_item_out = False
            if self._is_outermost:
                self._context._item_done()

    def _hand_out(self, item: Item) -> Item:
        if item is not _END:
            self._context._begin_step()
            self._has_item_out = True
        elif self._is_open:
            self._close()
            self._context._settle()
        return item

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._context._close_loop(left_in_an_item=self._has_item_out and self._is_outermost)

    __del__ = _close
