"""`--lend-memory`: lends the GPU memory that a trainer does not use in a long wait, and takes it back in time."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from freeride.agents.policy.long_waits import LongWaits
from freeride.bus import native
from freeride.bus.page import Bubble, Page

WAITS_COMPARED = 8
# A trainer reports its cache once a bubble has lasted a third of this.
MEASURED_AFTER_NS = 750_000_000
# By then the trainer has released its cache, and NVML shows that.
RELEASED_AFTER_NS = 500_000_000


class Unused(NamedTuple):
    """One look at what the trainer leaves free beyond the tasks' usual room."""

    size_bytes: int
    at_ns: int


@dataclass
class _Loan:
    epoch: int
    wanted_bytes: int
    began_ns: int
    until_ns: int


class MemoryLoans:
    def __init__(self, page: Page) -> None:
        page.fields.watches_cache, page.fields.cache_wanted_epoch = 1, 0
        self.lent_bytes = 0
        self._page = page
        self._wanted_bytes = 0
        self._waits = LongWaits()
        self._bubble_count = page.fields.bubble_count
        self._lendable: deque[tuple[int, int]] = deque(maxlen=WAITS_COMPARED)  # an epoch, and the bytes in that wait
        self._loan: _Loan | None = None
        self._ended: _Loan | None = None  # until its tasks have been swapped out

    @property
    def lendable_bytes(self) -> int:
        """The most that a long wait adds to the room."""
        most_bytes = max((size_bytes for _, size_bytes in self._lendable), default=0)
        return max(self.lent_bytes, most_bytes if self._waits.ever_pays() else 0)

    def is_due(self, now_ns: int) -> bool:
        """Whether a loan is beginning or ending, so that the next look should not wait."""
        if loan := self._loan:
            return not loan.began_ns + RELEASED_AFTER_NS <= now_ns < loan.until_ns
        return self._ended is not None or self._pays(now_ns, self._page.open_bubble())

    def _pays(self, now_ns: int, bubble: Bubble | None) -> bool:
        return bool(self._wanted_bytes and bubble and self._waits.pays(now_ns - bubble.open_ns, self._wanted_bytes))

    def look(self, now_ns: int, unused: Unused | None, wanted_bytes: int) -> None:
        """`wanted_bytes` is the size of a task that waits for a loan, or 0."""
        page, self._wanted_bytes = self._page, wanted_bytes
        earlier, self._bubble_count = self._bubble_count, page.fields.bubble_count
        for closed in page.bubbles_since(earlier)[: self._bubble_count - earlier]:
            self._waits.record(closed.close_ns - closed.open_ns)
        bubble = page.open_bubble()
        self._time_the_swap(now_ns, bubble)
        if (loan := self._loan) and (bubble is None or bubble.epoch != loan.epoch or now_ns >= loan.until_ns):
            self._ended, self._loan, self.lent_bytes = loan if self.lent_bytes else None, None, 0
            loan.until_ns = now_ns
            return
        if bubble is None:
            return
        if not loan and self._pays(now_ns, bubble):
            until_ns = now_ns + self._waits.left_ns(now_ns - bubble.open_ns) - self._waits.swap_ns(wanted_bytes)
            self._loan = _Loan(bubble.epoch, wanted_bytes, now_ns, until_ns)
            page.fields.cache_wanted_epoch = bubble.epoch
        if unused and unused.at_ns > bubble.open_ns:
            self._measure(bubble, unused)

    def _measure(self, bubble: Bubble, unused: Unused) -> None:
        fields = self._page.fields
        if self._loan:
            self.lent_bytes = max(0, unused.size_bytes)
        if unused.at_ns < bubble.open_ns + MEASURED_AFTER_NS:
            return
        size_bytes = unused.size_bytes + (fields.cached_bytes if fields.cached_epoch == bubble.epoch else 0)
        if self._lendable and self._lendable[-1][0] == bubble.epoch:
            size_bytes = max(size_bytes, self._lendable.pop()[1])
        self._lendable.append((bubble.epoch, max(0, size_bytes)))

    def _time_the_swap(self, now_ns: int, bubble: Bubble | None) -> None:
        ended = self._ended
        if ended is None:
            return
        is_in_time = bubble is not None and bubble.epoch == ended.epoch
        if is_in_time and any(slot.swap == native.SWAP_LEAVING for slot in self._page.fields.slots):
            return
        # One that the wait's end has overtaken took at least this long, so the next begins sooner.
        if is_in_time or now_ns - ended.until_ns >= self._waits.swap_ns(ended.wanted_bytes):
            self._waits.record_swap(ended.wanted_bytes, now_ns - ended.until_ns)
        self._ended = None
