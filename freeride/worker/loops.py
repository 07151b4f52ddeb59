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
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Generic, TypeVar

import msgspec

from freeride.errors import FreeRideError
from freeride.worker import loop_source
from freeride.worker.checkpoint_format import SavedLoop
from freeride.worker.checkpoints import CannotResume
from freeride.worker.controller import Controller
from freeride.worker.progress import OpenLoop

Item = TypeVar("Item")
_END: Any = object()
# A resume checks that these give the same items again. A generator's may rightly depend on what the steps did.
_CHECKED_KINDS = (list, tuple, set, frozenset, dict, MappingView, io.IOBase, enumerate)
_ITEM_ENCODER = msgspec.msgpack.Encoder(
    enc_hook=lambda value: str(value) if isinstance(value, PurePath) else None, order="deterministic"
)


def length_of(items: object, stated: int | None) -> int | None:
    """Returns None if the number of items is not known."""
    try:
        length = int(operator.length_hint(items) if stated is None else stated)
    except OverflowError:
        return None
    return length if length > 0 else None


def _checksum_with(item: object, checksum: int | None) -> int | None:
    """Adds an item to a checksum. That covers text, numbers, paths and containers of them, and no other objects."""
    if checksum is None:
        return None
    try:
        return zlib.crc32(_ITEM_ENCODER.encode(item), checksum)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
        return checksum


def _present_runner() -> object:
    """Identifies the coroutine or thread that is running."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return threading.get_ident()


@dataclass(eq=False, repr=False)
class Steps(Generic[Item]):
    """What ctx.steps() returns. Each `for` over it starts a new loop."""

    controller: Controller
    items: Iterable[Item] | AsyncIterable[Item]
    length: int | None
    variable_read_afterwards: str | None

    def __iter__(self) -> Iterator[Item]:
        if not isinstance(self.items, Iterable):
            raise TypeError(f"ctx.steps() got {type(self.items).__name__}: `for` needs an iterable, not an async one")
        return Loop(self)

    def __aiter__(self) -> AsyncIterator[Item]:
        return Loop(self)


class Loop(Generic[Item]):
    """This is not a generator, because an async generator that is left by `break` learns of that only later."""

    _place: OpenLoop

    def __init__(self, steps: Steps[Item]) -> None:
        self._controller = steps.controller
        self._items: Any = steps.items
        self._length = steps.length
        self._variable_read_afterwards = steps.variable_read_afterwards
        self._iterator: Any = None
        self._has_begun = False
        self._is_open = False
        self._is_restored = False

    def __iter__(self) -> "Loop[Item]":
        return self

    def __aiter__(self) -> "Loop[Item]":
        return self

    def __next__(self) -> Item:
        if not self._has_begun and (saved := self._begin()):
            self._arrive_after(saved, self._skip(saved))
        if self._is_open:
            self._between_items()
            if self._iterator is None:
                self._iterator = iter(self._items)
            if (item := next(self._iterator, _END)) is not _END:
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
            self._arrive_after(saved, await self._skip_async(saved))
        if self._is_open:
            self._between_items()
            if self._iterator is None:
                self._iterator = aiter(self._items)
            if (item := await anext(self._iterator, _END)) is not _END:
                return self._hand_out(item)
            self._end()
        raise StopAsyncIteration

    def _begin(self) -> SavedLoop | None:
        """Returns the loop as it was saved, if a resume has to skip some of its items."""
        place = self._place = self._controller.open_loop(_present_runner())
        self._has_begun = self._is_open = True
        is_in_the_state = place.originals is not None and self._items in place.originals
        place.keeps_its_place = is_in_the_state and hasattr(self._items, "load_state_dict")
        place.variable_read_afterwards = self._variable_read_afterwards
        if not is_in_the_state:
            place.length = self._length
            if place.route and self._controller.can_resume and isinstance(self._items, _CHECKED_KINDS):
                place.items_checksum = 0
        saved = place.saved
        if saved is None or saved.snapshot is None:
            return None
        if saved.length not in (None, place.length):
            raise FreeRideError(
                f"ctx.steps() got {place.length} items, and {saved.length} before the checkpoint: a resume needs "
                "the same items, and skips those that are done; if the input has changed, submit the task anew"
            )
        if not is_in_the_state:
            return saved
        # The items are part of the state and the steps may have added to them, so they are restored before any is read.
        self._is_restored = True
        self._controller.restore(place, saved)
        if saved.ending == "open" and not place.keeps_its_place:
            return saved
        self._arrive(saved)  # the iterable keeps its own place, or the loop has ended
        return None

    def _skip(self, saved: SavedLoop) -> int:
        """Skips the items that are done, and counts them. It counts one more if items follow a loop's saved end."""
        if isinstance(self._items, range):
            self._iterator = iter(self._items[saved.done :])
            skipped = len(self._items[: saved.done])
        else:
            self._iterator = iter(self._items)
            skipped = 0
            for item in itertools.islice(self._iterator, saved.done):
                self._place.items_checksum = _checksum_with(item, self._place.items_checksum)
                skipped += 1
        if saved.ending == "exhausted" and next(self._iterator, _END) is not _END:
            skipped += 1
        return skipped

    async def _skip_async(self, saved: SavedLoop) -> int:
        self._iterator = aiter(self._items)
        most = saved.done + 1 if saved.ending == "exhausted" else saved.done
        skipped = 0
        while skipped < most and await anext(self._iterator, _END) is not _END:
            skipped += 1
        return skipped

    def _arrive_after(self, saved: SavedLoop, skipped: int) -> None:
        if skipped < saved.done:
            raise FreeRideError(
                f"the steps end after {skipped:,} items, and the checkpoint has {saved.done:,}: submit it anew"
            )
        if skipped > saved.done or saved.items_checksum not in (None, self._place.items_checksum):
            raise CannotResume("ctx.steps() got other items than before the checkpoint")
        if not self._is_restored:
            self._controller.restore(self._place, saved)
        self._arrive(saved)

    def _arrive(self, saved: SavedLoop) -> None:
        self._is_open = saved.ending == "open"
        self._controller.arrive(self._place, saved)

    def _between_items(self) -> None:
        if self._place.has_item_out:
            self._controller.item_done(self._place)

    def _hand_out(self, item: Item) -> Item:
        self._place.next_checksum = _checksum_with(item, self._place.items_checksum)
        self._controller.begin_step()
        self._place.has_item_out = True
        return item

    def _end(self) -> None:
        self._is_open = False
        self._controller.close_loop(self._place, "exhausted", can_be_skipped=True)

    def __del__(self) -> None:
        """Python drops the iterator when its loop is left early, by `break`, `return` or an exception."""
        if not self._is_open:
            return
        self._is_open = False
        leaving_frame = sys._getframe().f_back
        can_be_skipped = (
            self._place.has_item_out
            and self._controller.can_resume
            and leaving_frame is not None
            and loop_source.exit_leads_to_the_next_line(leaving_frame)
        )
        with contextlib.suppress(SystemExit):  # nothing can be raised from here; the next step raises it again
            self._controller.close_loop(self._place, "left early", can_be_skipped=can_be_skipped)
