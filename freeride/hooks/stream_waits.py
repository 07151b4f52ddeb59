"""A wait on the GPU's stream, as under NCCL: what a notice changes, and when its call is posted.

Its bubble ends when the others come, since the transfer that follows needs the GPU.
"""

from collections.abc import Callable
from time import monotonic_ns
from typing import NamedTuple

from freeride.hooks.forecast import FEWEST_FOR_A_SPREAD, WINDOW, Site, TransferTime
from freeride.hooks.latch import Stop
from freeride.hooks.link import Link
from freeride.hooks.waits import RENEW_AHEAD_NS, STALL_NS, Track, Wait

NOTICES_MISSED = 4

WORTH_POSTING_LATE_NS = 2_000_000
# A late call is posted this long before its forecast end. One that is too late is seen to end about 0.25 ms after it is
# posted, whenever the others came. So it then ends ahead of its forecast, and the forecast cannot lock itself in.
POST_AHEAD_NS = 500_000
AHEAD_OF_FORECAST_NS = 150_000
POSTING_NS = 150_000  # until its kernel starts
# Only a call that is posted at once shows for certain how long the wait is.
FIRST_PROMPT_POSTS = 4
# After this many late ones, a probe goes this much sooner. A prompt post would cost half of its bubble.
MOST_LATE_POSTS_IN_A_ROW = 32
PROBE_AHEAD_NS = 2_000_000
EARLY_NS = 1_500_000
# In turns with a spinning kernel, a task's last work may have to wait this long for the GPU.
TIME_SLICE_NS = 2_000_000
# And if its lease is still running when the others come, the call ends up to this much later.
CUT_SHORT_DELAY_NS = 3 * TIME_SLICE_NS
LONGEST_DELAY_NS = 10_000_000_000

# Under MPS a transfer runs beside side work. A smaller one than this waits for its link, and needs little of the GPU.
SHARED_TRANSFER_BYTES = 2**24

READY = 0


class Exchange(NamedTuple):
    """A call that returns at once and leaves a kernel spinning, as NCCL's do."""

    transfer: TransferTime
    # READY once the others have all come, else the time that they have promised, or None. Absent with no notices.
    due_ns: Callable[[], int | None] | None
    may_post_late: bool


class StreamWait(Wait):
    """leave() too is called when the device gets there."""

    on_stream = True
    _ready_ns = _post_by_ns = 0
    _has_cut_a_lease_short = _is_a_probe = False
    _stop: Stop | None = None  # if the call is posted late

    def __init__(self, track: Track, link: Link, site: Site, exchange: Exchange) -> None:
        super().__init__(track, link, site)
        self._exchange = exchange

    def _due_ns(self) -> int | None:
        return self._exchange.due_ns() if self._exchange.due_ns else None

    def _transfer_ns(self) -> int:
        transfer = self._exchange.transfer
        is_shared = self._link.page.fields.shares_mps and transfer.size_bytes <= SHARED_TRANSFER_BYTES
        return 0 if is_shared else transfer.most_ns

    def _begin(self) -> None:
        if (due_ns := self._due_ns()) == READY:
            self._ready_ns = self.start_ns
        elif not self.is_only_timed:
            self._offer_until(due_ns)

    def arrive(self) -> None:
        super().arrive()
        with self._track.lock:
            self._time_the_post()

    def _time_the_post(self) -> None:
        if self._stop:
            self._stop.open_at(0 if self._ready_ns else self._post_by_ns)

    def _is_held(self) -> bool:
        return self._stop is not None and not self._stop.opened_ns

    def _takes_turns(self) -> bool:
        is_posted_in_the_lease = not self._is_held() or self.forecast.is_erratic
        return is_posted_in_the_lease and not self._link.page.fields.shares_mps

    def _offer_until(self, promised_ns: int | None) -> None:
        is_erratic, transfer_ns = self.forecast.is_erratic, self._transfer_ns()
        due_ns = promised_ns if is_erratic and promised_ns else self.start_ns + self.forecast.left_ns(self.start_ns)
        length_ns = max(0, self._end_for(due_ns) - self.start_ns)
        if not (self._is_heard() or self._can_do_without_notices()):
            # A lease that the wait's end cuts short would cost a time slice, so only a rare long run gets one.
            self._offer(length_ns, 0, max(0, self._rarely_passed_ns() - length_ns) + transfer_ns)
        elif is_erratic and not promised_ns:
            self._offer(length_ns, max(length_ns - RENEW_AHEAD_NS, 1))
        else:
            self._offer(length_ns, 0, max(0, due_ns - self.start_ns - length_ns) + transfer_ns)

    def _rarely_passed_ns(self) -> int:
        """The longest run may have been learned too short. Two such would make a steady wait look erratic."""
        longest_ns = self._site.longest_ns
        return max(longest_ns * 5 // 4, longest_ns + CUT_SHORT_DELAY_NS)

    def _is_heard(self) -> bool:
        return self._exchange.due_ns is not None and self._site.trust_in_notices > 0

    def _can_do_without_notices(self) -> bool:
        return bool(self._link.page.fields.shares_mps) and not self._transfer_ns()

    def wants_notices(self) -> bool:
        """They cost their sender a little, and a wait that keeps to its forecast has no use for them."""
        return (self._site.was_erratic or self._site.earliness > WINDOW) and not self._can_do_without_notices()

    def _end_for(self, due_ns: int) -> int:
        """When the bubble ends if the others come then. A call that is still to be posted is set to go before that."""
        due_ns = min(due_ns, self.start_ns + LONGEST_DELAY_NS)
        if not self._is_held():
            return due_ns - TIME_SLICE_NS * self._takes_turns()
        self._post_by_ns = due_ns - POST_AHEAD_NS - PROBE_AHEAD_NS * self._is_a_probe
        return self._post_by_ns + POSTING_NS

    def hear(self) -> None:
        with self._track.lock:
            if self._is_over or self._ready_ns or not self._link.lends or (due_ns := self._due_ns()) is None:
                return
            now_ns = monotonic_ns()
            is_overdue = now_ns > self.start_ns + self.forecast.left_ns(self.start_ns)
            if due_ns == READY:
                self._ready_ns = now_ns
                self._close()
            elif self._is_open and (self.forecast.is_erratic or is_overdue):
                self._link.page.revise(self._end_for(due_ns))
            self._time_the_post()

    def has_stalled(self) -> bool:
        is_late = monotonic_ns() >= self.start_ns + STALL_NS + 2 * self._transfer_ns()
        return is_late and not self._ready_ns and super().has_stalled()

    def _close(self) -> None:
        self._has_cut_a_lease_short = self._is_open and bool(self._link.page.owner) and self._takes_turns()
        super()._close()

    def _learn(self, now_ns: int) -> None:
        site = self._site
        if not self.start_ns:
            return
        posted_ns = self._stop.opened_ns if self._stop else 0
        if self._ready_ns:
            site.trust_in_notices, came_ns = NOTICES_MISSED, self._ready_ns
        else:
            site.trust_in_notices = max(0, site.trust_in_notices - 1)
            came_ns = max(self.start_ns, now_ns - self._transfer_ns())
        self._judge_the_forecast(came_ns)
        if self._has_cut_a_lease_short:  # or the next lease would be too long as well
            came_ns = max(self.start_ns, came_ns - CUT_SHORT_DELAY_NS)
        self._exchange.transfer.record(now_ns - max(posted_ns, self.start_ns))
        self._record(came_ns - self.start_ns, came_ns, now_ns)

    def _judge_the_forecast(self, came_ns: int) -> None:
        site, ahead_ns = self._site, self.start_ns + self.forecast.left_ns(self.start_ns) - came_ns
        is_early = ahead_ns > EARLY_NS and site.runs >= FEWEST_FOR_A_SPREAD
        site.earliness = min(site.earliness, WINDOW) + WINDOW if is_early else max(0, site.earliness - 1)
        # A notice gives the wait's true length. With none, calls go at once until the forecast has come down.
        is_ahead = ahead_ns > AHEAD_OF_FORECAST_NS and not self._ready_ns
        may_be_too_late = self._stop is not None and not self._is_a_probe
        site.is_in_doubt, site.was_ahead = is_ahead and (site.was_ahead or not may_be_too_late), is_ahead
        site.late_posts = site.late_posts + 1 if may_be_too_late and not self._ready_ns else 0

    def plan_late_post(self, draw_stop: Callable[[], Stop | None]) -> Stop | None:
        """Before arrive(). The stop must be queued in front of the call."""
        site = self._site
        if self.is_only_timed or site.runs < FIRST_PROMPT_POSTS or site.is_in_doubt:
            return None
        self._is_a_probe = site.late_posts >= MOST_LATE_POSTS_IN_A_ROW
        if (forecast := site.forecast(0, 0)).length_ns >= WORTH_POSTING_LATE_NS:
            # An erratic wait often ends before its forecast, and only a notice would say so.
            self._stop = draw_stop() if self._is_heard() or not forecast.is_erratic else None
        return self._stop
