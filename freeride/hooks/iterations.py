"""Times the trainer's iterations for the agent, and keeps side work out of those that are not lent."""

from freeride.bus.iterations import is_lent, next_not_lent
from freeride.bus.page import Iteration, Page

# A control outlasts any usual iteration, and still ends if the trainer stalls or dies in it.
CONTROL_TIMEOUT_ITERATIONS = 4
CONTROL_TIMEOUT_MARGIN_NS = 1_000_000_000


class Iterations:
    def __init__(self) -> None:
        self._marker_id = 0
        self._number = -2
        self._start_ns = self._length_ns = 0
        self._bubble_total_ns = 0
        self._lent = True

    def mark(self, page: Page, number: int, now_ns: int, marker: object) -> None:
        if marker is not None:
            self._marker_id = self._marker_id or id(marker)
        if self._marker_id and self._marker_id != id(marker):
            return
        fields = page.fields
        fields.marks_iterations = 1
        if number == self._number + 1:
            self._length_ns = now_ns - self._start_ns
            page.add_iteration(Iteration(self._number, self._length_ns, self._lent))
            _forecast_the_control(page, number, fields.bubble_total_ns - self._bubble_total_ns)
        self._bubble_total_ns = fields.bubble_total_ns
        was_lent = self._lent
        self._number, self._start_ns, self._lent = number, now_ns, is_lent(number, fields.lent_ppm)
        if not self._lent:
            page.begin_control(now_ns + CONTROL_TIMEOUT_ITERATIONS * self._length_ns + CONTROL_TIMEOUT_MARGIN_NS)
        elif not was_lent:
            page.begin_control(0)


def _forecast_the_control(page: Page, number: int, bubbles_ns: int) -> None:
    """Supervisors empty their tasks' queues by then. `bubbles_ns` is what the last iteration had."""
    fields = page.fields
    if not fields.lent_ppm:
        return
    fields.control_at_bubble_ns = 0
    fields.next_control = next_not_lent(number, fields.lent_ppm)
    if bubbles_ns:  # else the next wait may be a rare long one, which says nothing of how near the control is
        fields.control_at_bubble_ns = fields.bubble_total_ns + (fields.next_control - number) * bubbles_ns
