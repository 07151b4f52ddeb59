"""`--lend-memory`: when a wait of the trainer's is long enough to swap a task in and out again."""

from collections import deque

LONG_NS = 1_000_000_000
WAITS_KEPT = 32
FEWEST_FOR_A_FORECAST = 2
SWAPS_TIMED = 3
# A loan must last this many times as long as the swap that ends it.
SWAPS_PER_LOAN = 4
# Until a swap has been timed. It first finishes the task's queued work.
SWAP_BYTES_PER_NS = 10
LEAST_SWAP_NS = 500_000_000


class LongWaits:
    def __init__(self) -> None:
        self._lengths_ns: deque[int] = deque(maxlen=WAITS_KEPT)
        self._short_ns = deque([0], maxlen=3)  # the longest before each of the last two long waits, and since
        self._timed_swaps: deque[tuple[int, int]] = deque(maxlen=SWAPS_TIMED)
        self._waits_since_a_swap = 0

    def record(self, length_ns: int) -> None:
        if length_ns < LONG_NS:
            self._short_ns[-1] = max(self._short_ns[-1], length_ns)
            return
        self._short_ns.append(0)
        self._lengths_ns.append(length_ns)
        self._waits_since_a_swap += 1
        if self._waits_since_a_swap > WAITS_KEPT:  # or one slow swap would end the loans, and so the timing, for good
            self._timed_swaps.clear()

    def record_swap(self, size_bytes: int, length_ns: int) -> None:
        self._timed_swaps.append((size_bytes, length_ns))
        self._waits_since_a_swap = 0

    def swap_ns(self, size_bytes: int) -> int:
        """How long before the forecast end a loan ends."""
        if not self._timed_swaps:
            return LEAST_SWAP_NS + size_bytes // SWAP_BYTES_PER_NS
        scaled_ns = (length_ns * max(1, size_bytes / timed_bytes) for timed_bytes, length_ns in self._timed_swaps)
        return max(LEAST_SWAP_NS, int(max(scaled_ns) * 1.25))

    def _surely_long_ns(self) -> int:
        """A trainer may have short bubbles too, in which it must keep its cache."""
        return max(self._short_ns) * 5 // 4

    def left_ns(self, waited_ns: int) -> int:
        """By the waits that lasted longer than this one has: the lowest, but for one freak among many."""
        longer_ns = sorted(length_ns for length_ns in self._lengths_ns if length_ns > waited_ns)
        if len(longer_ns) < FEWEST_FOR_A_FORECAST or waited_ns < self._surely_long_ns():
            return 0
        return longer_ns[len(longer_ns) > 5] - waited_ns

    def pays(self, waited_ns: int, size_bytes: int) -> bool:
        return self.left_ns(waited_ns) >= SWAPS_PER_LOAN * self.swap_ns(size_bytes)

    def ever_pays(self) -> bool:
        return any(self.pays(waited_ns, 0) for waited_ns in (self._surely_long_ns(), *self._lengths_ns))
