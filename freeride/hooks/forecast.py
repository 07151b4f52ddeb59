"""When a wait will end, learned from its last few runs."""

from collections import deque
from collections.abc import Hashable

WINDOW = 12
# Shorter waits are not offered: switching the GPU over and back would use them up.
WORTH_LENDING_NS = 1_500_000
MAX_SITES = 65536


class Site:
    """One wait in the trainer's loop, such as the second gradient receive of a training step.

    A wait for an answer to this stage has a steady length. A wait for a neighbour that works at its own
    pace has a steady end instead, counted from the end of the last bubble (the anchor), and is shorter
    whenever this stage runs late. Both are tracked, and the steadier one is used.
    """

    __slots__ = ("_lengths_ns", "_periods_ns", "_shares_of_expected", "short_streak")

    def __init__(self) -> None:
        self._lengths_ns: deque[int] = deque(maxlen=WINDOW)
        self._periods_ns: deque[int] = deque(maxlen=WINDOW)
        self._shares_of_expected: deque[float] = deque(maxlen=WINDOW)
        self.short_streak = 0

    def forecast(self, expected_ns: int, anchor_ns: int) -> tuple[int, int]:
        """The wait's greatest length (0 if unknown), and the time by which it ends (0 if that says nothing more).

        A forecast is the second lowest sample: too long a one costs the trainer, but one freak should not
        cost a whole window's harvest. A caller's own figure is cut by the share that it has been too long.
        """
        if expected_ns:
            shares = sorted(self._shares_of_expected) or [1.0]
            return int(expected_ns * min(1.0, shares[len(shares) > 3])), 0
        lengths = sorted(self._lengths_ns)
        if len(lengths) < 6:
            return lengths[0] if lengths else 0, 0
        periods = sorted(self._periods_ns)
        if anchor_ns and len(periods) >= 6 and periods[-3] - periods[1] < lengths[-3] - lengths[1]:
            return lengths[-2], anchor_ns + periods[1]
        return lengths[1], 0

    def record(self, length_ns: int, expected_ns: int, since_anchor_ns: int) -> None:
        self.short_streak = 0 if length_ns >= WORTH_LENDING_NS else self.short_streak + 1
        if expected_ns:
            self._shares_of_expected.append(length_ns / expected_ns)
        else:
            self._lengths_ns.append(length_ns)
            if since_anchor_ns:
                self._periods_ns.append(since_anchor_ns)


class Sites(dict[Hashable, Site]):
    def __missing__(self, key: Hashable) -> Site:
        if len(self) >= MAX_SITES:
            self.clear()
        site = self[key] = Site()
        return site
