"""When a wait will end, learned from its last few runs."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

WINDOW = 12
FEWEST_FOR_A_SPREAD = 6
# Shorter waits are not offered: switching the GPU over and back would use them up.
WORTH_LENDING_NS = 1_500_000
# A wait that outlasts its forecast goes unlent for up to GAP_NS. Where that wastes ERRATIC_WASTE_NS on average, it is
# better lent to its very end, which costs the trainer about a tenth as much.
GAP_NS = 5_000_000
ERRATIC_WASTE_NS = 2_000_000
# After this many short runs a wait is only timed. It may be a transfer that the next stage waits for.
SHORT_STREAK = 3
# A wait is known by its place in the iteration. Later ones share the last place, so a long iteration takes no memory.
MOST_PLACES = 2048
MOST_SITES = 4 * MOST_PLACES
SLOWEST_LINK_NS_PER_BYTE = 4


class Forecast(NamedTuple):
    length_ns: int = 0  # at most; 0 if unknown
    by_ns: int = 0  # the time by which it ends, or 0 if that says nothing more
    is_erratic: bool = False
    spread_ns: int = 0  # how much later it may end, but for a freak

    def left_ns(self, now_ns: int) -> int:
        return max(0, min(self.length_ns, self.by_ns - now_ns)) if self.by_ns else self.length_ns


def _is_erratic(ordered_ns: list[int]) -> bool:
    low_ns = ordered_ns[1]
    if ordered_ns[-2] - low_ns < ERRATIC_WASTE_NS:
        return False
    return sum(min(each_ns - low_ns, GAP_NS) for each_ns in ordered_ns[2:]) > ERRATIC_WASTE_NS * len(ordered_ns)


def _keep(samples: list[Any], sample: float) -> None:
    """A list, since a deque takes 600 bytes even when it is empty."""
    samples.append(sample)
    del samples[:-WINDOW]


class Site:
    """One wait in the trainer's loop, such as the second gradient receive of a training step.

    A wait for an answer to this stage has a steady length. A wait for a neighbour that works at its own
    pace has a steady end instead, counted from the end of the last bubble (the anchor), and is shorter
    whenever this stage runs late. Both are tracked, and the steadier one is used.
    """

    def __init__(self) -> None:
        self._lengths_ns: list[int] = []
        self._periods_ns: list[int] = []
        self._shares_of_expected: list[float] = []
        self.short_streak = 0
        self.was_erratic = False
        self.trust_in_notifications = 0  # for how many more runs they are counted on
        self.was_notified: Callable[[], object] = bool  # of its last run, whose end may have outrun the notification
        self.runs_since_a_check = 0  # with a long time slice and no notification
        self.was_ahead = False  # its last run ended ahead of its forecast
        self.is_in_doubt = False  # so a long time slice may delay the trainer
        self.earliness = 0  # above WINDOW if it has twice in that many runs ended well before its forecast

    @property
    def is_short(self) -> bool:
        return self.short_streak >= SHORT_STREAK and not self.was_erratic

    @property
    def runs(self) -> int:
        return len(self._lengths_ns)

    @property
    def longest_ns(self) -> int:
        return max(self._lengths_ns, default=0)

    def forecast(self, expected_ns: int, anchor_ns: int) -> Forecast:
        """The second lowest sample: too long a forecast costs the trainer, but one freak should not cost a whole
        window's harvest. A caller's own figure is cut by the share that it has been too long.
        """
        if expected_ns:
            shares = sorted(self._shares_of_expected) or [1.0]
            return Forecast(int(expected_ns * min(1.0, shares[len(shares) > 3])))
        lengths = sorted(self._lengths_ns)
        if len(lengths) < FEWEST_FOR_A_SPREAD:
            return Forecast(lengths[0], spread_ns=lengths[len(lengths) // 2] - lengths[0]) if lengths else Forecast()
        periods = sorted(self._periods_ns)
        if anchor_ns and len(periods) >= FEWEST_FOR_A_SPREAD and periods[-3] - periods[1] < lengths[-3] - lengths[1]:
            is_erratic = _is_erratic(periods) and _is_erratic(lengths)
            return Forecast(lengths[-2], anchor_ns + periods[1], is_erratic, periods[-3] - periods[1])
        return Forecast(lengths[1], 0, _is_erratic(lengths), lengths[-3] - lengths[1])

    def record(self, length_ns: int, expected_ns: int, since_anchor_ns: int) -> None:
        self.short_streak = 0 if length_ns >= WORTH_LENDING_NS else self.short_streak + 1
        if expected_ns:
            _keep(self._shares_of_expected, length_ns / expected_ns)
        else:
            _keep(self._lengths_ns, length_ns)
            if since_anchor_ns:
                _keep(self._periods_ns, since_anchor_ns)


class Sites(dict[Hashable, Site]):
    def __missing__(self, key: Hashable) -> Site:
        if len(self) >= MOST_SITES:
            del self[next(iter(self))]
        site = self[key] = Site()
        return site


class TransferTime:
    """How much of an NCCL call may be the transfer itself, which needs the GPU: about the least that one took."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self._slowest_ns = size_bytes * SLOWEST_LINK_NS_PER_BYTE
        self._calls_ns: deque[int] = deque(maxlen=16 * WINDOW)
        self.most_ns = self._slowest_ns

    def record(self, call_ns: int) -> None:
        self._calls_ns.append(call_ns)
        self.most_ns = min(self._slowest_ns, min(self._calls_ns) * 5 // 4)
