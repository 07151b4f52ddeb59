"""Under `freeride profile`, sorts a trainer's bubbles into kinds by where in a batch they lie."""

import os
import statistics
from collections import Counter, defaultdict, deque
from functools import partial
from time import monotonic

from freeride.bus.trainer_status import PROFILE_VARIABLE
from freeride.hooks import status
from freeride.hooks.lender import Lender
from freeride.hooks.timeline import Timeline

IS_WANTED = bool(os.environ.get(PROFILE_VARIABLE))
WARM_UP_BATCHES = 2
LENGTHS_KEPT = 256
PUBLISH_EVERY_S = 0.25


def _waited_ns(timeline: Timeline) -> int:
    """The agent counts the silences."""
    fields = timeline.page.fields
    return int(fields.bubble_total_ns - fields.silent_total_ns)


class BubbleProfile:
    """The host runs ahead of a wait on a stream, so everything is counted through lender.then(), in the GPU's order."""

    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self._batches = 0
        self._trains = True
        self._has_computed = self._has_turned = False
        self._idle_before_ns = self._idle_at_start_ns = 0
        self._unsorted_ns: list[int] = []
        self._counts: Counter[str] = Counter()
        self._totals_ns: Counter[str] = Counter()
        self._lengths_ns: defaultdict[str, deque[int]] = defaultdict(partial(deque, maxlen=LENGTHS_KEPT))
        self._publish_at_s = 0.0

    def begin_batch(self, *, trains: bool) -> None:
        self._sort_as("drain")
        self._trains, self._has_computed, self._has_turned = trains, False, False
        self._batches += 1
        if self._batches == WARM_UP_BATCHES + 1 and (timeline := self._lender.timeline()):
            self._lender.then(lambda: self._start_again(_waited_ns(timeline)))

    def compute(self, *, is_backward: bool) -> None:
        """A wait's kind is known only once the work after it is."""
        turns = is_backward and not self._has_turned
        self._sort_as("fill" if not self._has_computed else "turn" if turns else "steady")
        self._has_computed, self._has_turned = True, self._has_turned or is_backward

    def before_wait(self) -> None:
        if timeline := self._lender.timeline():
            self._lender.then(lambda: setattr(self, "_idle_before_ns", _waited_ns(timeline)))

    def after_wait(self, kind: str | None = None) -> None:
        if timeline := self._lender.timeline():
            self._lender.then(lambda: self._measure(_waited_ns(timeline), kind))

    def _sort_as(self, kind: str) -> None:
        self._lender.then(partial(self._sort, kind if self._trains else "evaluation"))

    def _start_again(self, idle_ns: int) -> None:
        self._idle_at_start_ns = idle_ns
        for kept in (self._counts, self._totals_ns, self._lengths_ns):
            kept.clear()

    def _measure(self, idle_ns: int, kind: str | None) -> None:
        length_ns, self._idle_before_ns = idle_ns - self._idle_before_ns, idle_ns
        if length_ns > 0 and kind:
            self._count(kind, length_ns)
            self._publish()
        elif length_ns > 0:
            self._unsorted_ns.append(length_ns)

    def _sort(self, kind: str) -> None:
        lengths_ns, self._unsorted_ns = self._unsorted_ns, []
        for length_ns in lengths_ns:
            self._count(kind, length_ns)
        if self._counts and kind in ("drain", "evaluation", "fill"):
            self._publish()

    def _count(self, kind: str, length_ns: int) -> None:
        self._counts[kind] += 1
        self._totals_ns[kind] += length_ns
        self._lengths_ns[kind].append(length_ns)

    def _publish(self) -> None:
        if monotonic() < self._publish_at_s:
            return
        self._publish_at_s = monotonic() + PUBLISH_EVERY_S
        kinds = {
            kind: {
                "count": self._counts[kind],
                "total_ns": self._totals_ns[kind],
                "median_ns": statistics.median_high(lengths_ns),
                "longest_ns": max(lengths_ns),
            }
            for kind, lengths_ns in self._lengths_ns.items()
        }
        idle_ns = self._idle_before_ns - self._idle_at_start_ns - sum(self._unsorted_ns)
        status.publish(self._lender.device, bubble_profile={"bubble_ns": idle_ns, "kinds": kinds})


_profiles: dict[Lender, BubbleProfile] = {}


def of(lender: Lender) -> BubbleProfile | None:
    if IS_WANTED and lender not in _profiles:
        _profiles[lender] = BubbleProfile(lender)
    return _profiles.get(lender)
