"""The iterators behind ctx.steps(). A task can be saved between two items, and at a loop's end."""

import asyncio
import contextlib
import io
import itertools
import operator
import sys
import threading
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, MappingView
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from freeride.errors import FreeRideError
from freeride.worker import loop_source
from freeride.worker.checkpoint_format import SavedLoop
from freeride.worker.checkpoints import CannotResume
from freeride.worker.progress import OpenLoop

if TYPE_CHECKING:
    from freeride.worker.context import Context

Item = TypeVar("Item")
_END: Any = object()
# A resume checks that these give the same items again. A generator's may rightly depend on what the steps did.
_CHECKED_KINDS = (list, tuple, set, frozenset, dict, MappingView, io.IOBase, enumerate)
_ITEM_ENCODER = msgspec.msgpack.Encoder(
    enc_hook=lambda value: str(value) if isinstance(value, PurePath) else None, order="deterministic"
)


def length_of(items: object, stated: int | None) -> int | None:
    try:
        return max(0, int(operator.length_hint(items) if stated is None else stated)) or None
    except OverflowError:
        return None


def _checksum_with(item: object, checksum: int | None) -> int | None:
    """It covers text, numbers, paths and containers of them. Arrays and other objects are left out."""
    if checksum is None:
        return None
    try:
        return zlib.crc32(_ITEM_ENCODER.encode(item), checksum)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
        return checksum


def _present_runner() -> object:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return threading.get_ident()


class Steps(Generic[Item]):
    def __init__(
        self,
        context: "Context",
        items: Iterable[Item] | AsyncIterable[Item],
        length: int | None,
        variable_read_afterwards: str | None,
    ) -> None:
        self._given = context, items, length, variable_read_afterwards

    def __iter__(self) -> Iterator[Item]:
        if not isinstance(items := self._given[1], Iterable):
            raise TypeError(f"ctx.steps() got {type(items).__name__}: `for` needs an iterable, not an async one")
        return Loop(*self._given)

    def __aiter__(self) -> AsyncIterator[Item]:
        return Loop(*self._given)


class Loop(Generic[Item]):
    """A class and no generator, because an async generator left by `break` learns of that only later."""

    _place: OpenLoop

    def __init__(
        self, context: "Context", items: Any, length: int | None, variable_read_afterwards: str | None
    ) -> None:
        self._context = context
        self._variable_read_afterwards = variable_read_afterwards
        self._items = items
        self._length = length
        self._source: Any = None
        self._has_begun = self._is_open = self._is_in_the_state = False

    def __iter__(self) -> "Loop[Item]":
        return self

    def __aiter__(self) -> "Loop[Item]":
        return self

    def __next__(self) -> Item:
        if not self._has_begun and (saved := self._begin()):
            if isinstance(self._items, range):
                self._source, passed = iter(self._items[saved.done :]), len(self._items[: saved.done])
            else:
                self._source, passed = iter(self._items), 0
                for item in itertools.islice(self._source, saved.done):
                    self._place.items_checksum = _checksum_with(item, self._place.items_checksum)
                    passed += 1
            has_more = saved.ending == "exhausted" and next(self._source, _END) is not _END
            self._arrive_after(saved, passed + has_more)
        if self._is_open:
            self._between_items()
            if self._source is None:
                self._source = iter(self._items)
            if (item := next(self._source, _END)) is not _END:
                return self._hand_out(item)
            self._end()
        raise StopIteration

    async def __anext__(self) -> Item:
        if self._is_open and self._place.has_item_out:
            await asyncio.sleep(0)  # the task's other coroutines get a turn in every step
        if not isinstance(self._items, AsyncIterable):
            if (item := next(self, _END)) is _END:
                raise StopAsyncIteration
            return item
        if not self._has_begun and (saved := self._begin()):
            self._source, passed = aiter(self._items), 0
            while passed < saved.done + (saved.ending == "exhausted") and await anext(self._source, _END) is not _END:
                passed += 1
            self._arrive_after(saved, passed)
        if self._is_open:
            self._between_items()
            if self._source is None:
                self._source = aiter(self._items)
            if (item := await anext(self._source, _END)) is not _END:
                return self._hand_out(item)
            self._end()
        raise StopAsyncIteration

    def _begin(self) -> SavedLoop | None:
        """Returns the loop as it was saved, if a resume has to pass over some of its items."""
        place = self._place = self._context._open_loop(_present_runner())
        self._has_begun = self._is_open = True
        is_in_the_state = place.originals is not None and self._items in place.originals
        place.keeps_its_place = is_in_the_state and hasattr(self._items, "load_state_dict")
        place.variable_read_afterwards = self._variable_read_afterwards
        if not is_in_the_state:
            place.length = self._length
            if place.route and self._context._can_resume and isinstance(self._items, _CHECKED_KINDS):
                place.items_checksum = 0
        if (saved := place.saved) is None or saved.snapshot is None:
            return None
        if saved.length not in (None, place.length):
            raise FreeRideError(
                f"ctx.steps() got {place.length} items, and {saved.length} before the checkpoint: a resume needs "
                "the same items, and skips those that are done; if the input has changed, submit the task anew"
            )
        if not is_in_the_state:
            return saved
        # The steps may have added to it, so it is restored before it is read.
        self._is_in_the_state = True
        self._context._restore(place, saved)
        if saved.ending == "open" and not place.keeps_its_place:
            return saved
        self._arrive(saved)  # it keeps its own place, or has ended
        return None

    def _arrive_after(self, saved: SavedLoop, passed: int) -> None:
        if passed < saved.done:
            raise FreeRideError(
                f"the steps end after {passed:,} items, and the checkpoint has {saved.done:,}: submit it anew"
            )
        if passed > saved.done or saved.items_checksum not in (None, self._place.items_checksum):
            raise CannotResume("ctx.steps() got other items than before the checkpoint")
        if not self._is_in_the_state:
            self._context._restore(self._place, saved)
        self._arrive(saved)

    def _arrive(self, saved: SavedLoop) -> None:
        self._is_open = saved.ending == "open"
        self._context._arrive(self._place, saved)

    def _between_items(self) -> None:
        if self._place.has_item_out:
            self._context._item_done(self._place)

    def _hand_out(self, item: Item) -> Item:
        self._place.next_checksum = _checksum_with(item, self._place.items_checksum)
        self._context._begin_step()
        self._place.has_item_out = True
        return item

    def _end(self) -> None:
        self._is_open = False
        self._context._close_loop(self._place, "exhausted", can_be_passed_over=True)

    def __del__(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        leaving_frame = sys._getframe().f_back
        can_be_passed_over = (
            self._place.has_item_out
            and self._context._can_resume
            and leaving_frame is not None
            and loop_source.exit_leads_to_the_next_line(leaving_frame)
        )
        with contextlib.suppress(SystemExit):  # nothing can be raised from here; the next step raises it again
            self._context._close_loop(self._place, "left early", can_be_passed_over=can_be_passed_over)
