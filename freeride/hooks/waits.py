"""One wait of the trainer: when its bubble opens and closes, and what is learned from it."""

import threading
from time import monotonic_ns

from freeride.hooks.forecast import SHORT_STREAK, WORTH_LENDING_NS, Forecast, Site
from freeride.hooks.link import Link

# Later waits are timed from the end of a bubble this long, which a slow transfer is not mistaken for.
ANCHOR_NS = 3_000_000
# The agent's timers count whole milliseconds, and it must renew a lease before that ends.
RENEW_AHEAD_NS = 3_500_000
STALL_NS = 10_000_000


class Track:
    """A device's waits, one after another. The trainer's thread, the GPU's follower and notices all act on them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.anchor_ns = 0
        self.current: Wait | None = None


class Wait:
    """One that blocks the host. arrive() is called when the device, not the host, gets there."""

    on_stream = False
    start_ns = 0
    forecast = Forecast()
    _is_open = _is_over = False

    def __init__(self, track: Track, link: Link, site: Site, expected_ns: int = 0) -> None:
        self._track = track
        self._link = link
        self._site = site
        self._expected_ns = expected_ns
        self.is_only_timed = site.is_short and not expected_ns

    def arrive(self) -> None:
        with self._track.lock:
            if self._is_over or not self._link.lends:
                return
            self._track.current, self.start_ns = self, monotonic_ns()
            if not self.is_only_timed:
                self.forecast = self._site.forecast(self._expected_ns, self._track.anchor_ns)
                self._site.was_erratic = self.forecast.is_erratic
            self._begin()

    def _begin(self) -> None:
        if not self.is_only_timed:
            length_ns = self.forecast.left_ns(self.start_ns)
            self._offer(length_ns, max(length_ns - RENEW_AHEAD_NS, WORTH_LENDING_NS) if self.forecast.is_erratic else 0)

    def _offer(self, forecast_ns: int, erratic_after_ns: int = 0, transfer_ns: int = 0) -> None:
        self._is_open = True
        self._link.offer(forecast_ns, erratic_after_ns, transfer_ns, self._takes_turns())

    def _takes_turns(self) -> bool:
        return False

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._link.page.close()

    def hear(self) -> None:
        """Some notice has come. The host sees this wait's end soon enough by itself."""

    def has_stalled(self) -> bool:
        """A wait that is usually short may be the one in which a checkpoint or a straggler is waited for."""
        return self.is_only_timed and not self._is_open and monotonic_ns() >= self.start_ns + STALL_NS

    def offer_if_stalled(self) -> None:
        with self._track.lock:
            if self.has_stalled() and not self._is_over and self._link.lends:
                self._offer(0)

    def leave(self) -> None:
        with self._track.lock:
            self._is_over = True
            if self._track.current is self:
                self._track.current = None
            if self._link.lends:
                self._close()
                self._learn(monotonic_ns())

    def _learn(self, now_ns: int) -> None:
        length_ns = self.start_ns and now_ns - self.start_ns
        if not self.is_only_timed:
            self._record(length_ns, now_ns, now_ns)
        elif length_ns >= WORTH_LENDING_NS:  # by the host, whose GPU may have been busy all along
            self._site.short_streak = SHORT_STREAK - 1

    def _record(self, length_ns: int, end_ns: int, left_ns: int) -> None:
        anchor_ns = self._track.anchor_ns
        self._site.record(length_ns, self._expected_ns, anchor_ns and end_ns - anchor_ns)
        if length_ns >= ANCHOR_NS:
            self._track.anchor_ns = left_ns
