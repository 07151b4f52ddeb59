"""`--lend-silent`: opens a bubble when every launched program on a GPU has been idle for long enough.

The programs' guards say since when they are idle, and close the bubble at their next launch (native/page/silence.c).
"""

from freeride.bus import native
from freeride.bus.iterations import is_lent
from freeride.bus.page import Iteration, Page, Role

# A silence that is not lent first lets the tasks finish what they have queued, for this long.
EMPTYING_QUEUES_NS = 500_000_000
# A control is renewed at each look, so that it ends soon after the agent stops looking.
CONTROL_NS = 1_000_000_000


class Silences:
    """Where the trainer marks no iterations, a silence and the work after it are one, which is as long as that work."""

    def __init__(self, page: Page, after_ns: int | None) -> None:
        page.fields.silent_after_ns = after_ns or 0
        self.has_programs = False
        self._page = page
        self._sees_all = False
        self._open_epoch: int | None = None
        self._number = 1
        self._is_lent = True
        self._opened_ns = self._closed_ns = 0

    def find_programs(self) -> None:
        page, fields = self._page, self._page.fields
        if not fields.silent_after_ns:
            return
        pids = page.program_pids()
        has_hooks = page.is_claimed_by_another(Role.TRAINER)
        if pids and not self.has_programs and not has_hooks:  # these are left from an earlier trainer
            fields.marks_iterations = fields.reserved_bytes = fields.peak_reserved_bytes = 0
        has_unseen_trainer = has_hooks and fields.trainer_pid not in pids
        self._sees_all = 0 < len(pids) < native.PROGRAMS and not has_unseen_trainer
        self.has_programs = bool(pids)
        if not self._sees_all and self._open_epoch is not None:
            page.end_silence()
        if not self._sees_all:
            self._open_epoch, self._closed_ns = None, 0
            self._set_lent(True)

    def look(self, now_ns: int) -> bool:
        """Says whether a silence has begun."""
        page = self._page
        if self._open_epoch is not None and page.epoch != self._open_epoch:
            bubble = page.bubble_of(self._open_epoch)
            self._open_epoch, self._closed_ns = None, bubble.close_ns if bubble else 0
        if not self._is_lent and (self._open_epoch is None or now_ns >= self._opened_ns + EMPTYING_QUEUES_NS):
            page.begin_control(now_ns + CONTROL_NS)
        if not self._sees_all or page.fields.paused or not (idle_since_ns := page.open_silence()):
            return False
        self._open_epoch, self._opened_ns = page.fields.silent_epoch, now_ns
        if page.fields.marks_iterations:
            self._set_lent(True)
            page.fields.control_at_bubble_ns = 0  # the hooks forecast it by their own waits, and not by this one
        elif 0 < self._closed_ns < idle_since_ns:
            page.add_iteration(Iteration(self._number, idle_since_ns - self._closed_ns, self._is_lent))
            self._number += 1
            self._set_lent(is_lent(self._number, page.fields.lent_ppm))
        return True

    def _set_lent(self, lent: bool) -> None:
        fields = self._page.fields
        if not lent:
            fields.next_control = self._number
            fields.control_at_bubble_ns = fields.bubble_total_ns  # it is due now, so supervisors stop the queueing
        elif not self._is_lent:
            fields.control_at_bubble_ns = 0
            self._page.begin_control(0)
        self._is_lent = lent
