"""One wait of the trainer: its forecast, when its bubble opens and closes, and what is learned from it.

This is policy alone. The time is given to each method, which says what to do with the bubble, and the timeline does it.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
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

# Later waits are timed from the end of a bubble this long, which a slow transfer is not mistaken for.
ANCHOR_NS = 3_000_000
# The agent's timers count whole milliseconds, and it must renew a lease before that ends.
RENEW_AHEAD_NS = 3_500_000
STALL_NS = 10_000_000

# How long a task keeps the GPU before the trainer's spinning kernel gets a turn, which is as long as the driver's.
DRIVERS_SLICE_NS = 2_048_000
NOTIFIED_SLICE_NS = 256_000_000
STEADY_SLICE_NS = 64_000_000
# An end that nobody foresees costs the trainer half a slice. Where that is likely, a slice is this part of the wait.
WAIT_PER_SLICE = 64
STEADY_SPREAD = 0.1  # of the forecast
NOTIFICATIONS_MISSED = 4
# If such a wait runs over, it is soon lent on: the close that a notification then makes costs it next to nothing.
LONG_WAIT_NS = 100_000_000

# With no notifications, a long slice hides a peer that comes early. So the bubble ends a little before its forecast,
# and a wait that ends ahead of the forecast was probably held up.
UNNOTIFIED_MARGIN_NS = 500_000
AHEAD_NS = 150_000
FIRST_RUNS = 4
# A host may be too slow to see that. So a run that ends this soon after its forecast cannot raise it, and every few
# runs the bubble ends this much sooner, as a check.
UNCLEAR_NS = 2_000_000
CHECK_EVERY_RUNS = 8
EARLY_NS = 1_500_000

# A send of this size lies in NCCL's buffers until the peer comes, and needs the GPU only at its start.
BUFFERED_BYTES = 2**19
LEAST_TRANSFER_NS = 100_000
# Under MPS a transfer runs beside side work. A smaller one than this waits for its link, and needs little of the GPU.
SHARED_TRANSFER_BYTES = 2**24


class Forecast(NamedTuple):
    length_ns: int = 0  # at most; 0 if unknown
    by_ns: int = 0  # the time by which it ends, or 0 if that says nothing more
    is_erratic: bool = False
    spread_ns: int = 0  # how much later it may end, but for a freak

    def left_ns(self, now_ns: int) -> int:
        return max(0, min(self.length_ns, self.by_ns - now_ns)) if self.by_ns else self.length_ns


_NO_FORECAST = Forecast()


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


class Offer(NamedTuple):
    """Opens the bubble. native/page/page.h explains the fields."""

    forecast_ns: int
    erratic_after_ns: int = 0
    transfer_ns: int = 0
    takes_turns: bool = False
    slice_ns: int = 0
    is_notified: bool = False


class Revise(NamedTuple):
    end_ns: int


class Close(NamedTuple):
    pass


Command = Offer | Revise | Close | None


class Wait:
    """One that blocks the host. arrive() is called when the device, not the host, gets there."""

    def __init__(self, site: Site, expected_ns: int = 0) -> None:
        # None of these is a class attribute, since looking one up is slow when the caches are cold.
        self.on_stream = self.is_open = self.is_over = False
        self.start_ns = 0
        self.look_at_ns = 0  # when update() is next due, if it is
        self.forecast = _NO_FORECAST
        self._site = site
        self._expected_ns = expected_ns
        self._anchor_ns = 0
        self.is_only_timed = site.is_short and not expected_ns

    def arrive(self, now_ns: int, anchor_ns: int) -> Command:
        """`anchor_ns` is the end of the last long wait, or 0."""
        self.start_ns, self._anchor_ns = now_ns, anchor_ns
        if self.is_only_timed:
            return None
        self.forecast = self._site.forecast(self._expected_ns, anchor_ns)
        self._site.was_erratic = self.forecast.is_erratic
        return self._begin(now_ns)

    def _begin(self, now_ns: int) -> Command:
        length_ns = self.forecast.left_ns(now_ns)
        if self.forecast.is_erratic:
            return Offer(length_ns, max(length_ns - RENEW_AHEAD_NS, WORTH_LENDING_NS))
        return Offer(length_ns)

    def update(self, now_ns: int) -> Command:
        """A notification has come, or look_at_ns. The host sees this wait's end soon enough by itself."""
        return None

    def has_stalled(self, now_ns: int) -> bool:
        """A wait that is usually short may be the one in which a checkpoint or a straggler is waited for."""
        return self.is_only_timed and not self.is_open and now_ns >= self.start_ns + STALL_NS

    def lend_the_stall(self, now_ns: int) -> Command:
        return Offer(0)

    def leave(self, now_ns: int, *, had_a_lease: bool) -> bool:
        """Says whether later waits are timed from now."""
        length_ns = now_ns - self.start_ns if self.start_ns else 0
        if not self.is_only_timed:
            return self._record(length_ns)
        if length_ns >= WORTH_LENDING_NS:  # by the host, whose GPU may have been busy all along
            self._site.short_streak = SHORT_STREAK - 1
        return False

    def _record(self, length_ns: int) -> bool:
        since_anchor_ns = self.start_ns + length_ns - self._anchor_ns if self._anchor_ns and self.start_ns else 0
        self._site.record(length_ns, self._expected_ns, since_anchor_ns)
        return length_ns >= ANCHOR_NS


class Arrival(NamedTuple):
    """When a peer came to a call, or has promised to."""

    at_ns: int
    has_come: bool


@dataclass(eq=False)
class Transfer:
    """A send, a receive or a collective. It needs the GPU as soon as this rank and its peers have all come to it."""

    time: TransferTime
    is_send: bool = False
    arrival: Callable[[], Arrival | None] = lambda: None
    is_notified: bool = False  # the peers' notifications have been coming
    posted_ns: int = 0  # when the GPU came to it

    @property
    def is_buffered(self) -> bool:
        return self.is_send and self.time.size_bytes <= BUFFERED_BYTES

    def came_ns(self) -> int:
        """0 unless the peers are known to have come."""
        arrival = self.arrival()
        return arrival.at_ns if arrival and arrival.has_come else 0


class Sharing(NamedTuple):
    """How tasks share the GPU with a kernel of the trainer's."""

    has_mps: bool
    has_slices: bool


class StreamWait(Wait):
    """For a call that returns at once and leaves a kernel spinning, as NCCL's do. leave() too follows the device.

    Its bubble ends when the peers come, since the transfer that follows needs the GPU. So do `others`, the transfers
    that were posted earlier and are waited for later, and the bubble is closed for as long as each takes.
    """

    def __init__(self, site: Site, own: Sequence[Transfer], others: Sequence[Transfer], sharing: Sharing) -> None:
        super().__init__(site)
        self.on_stream = True
        self._slice_ns = self._due_ns = 0
        self._is_a_check = False
        self._own = own
        self._all = [*own, *others]
        self._awaited = [each for each in own if not each.is_buffered] or own
        self._sharing = sharing

    def wants_notifications(self) -> bool:
        if not self._sharing.has_mps:
            return True
        strays = self._site.was_erratic or self._site.earliness > WINDOW
        return strays and self._transfer_ns() > 0

    def _length_ns(self, transfer: Transfer) -> int:
        if self._sharing.has_mps and transfer.time.size_bytes <= SHARED_TRANSFER_BYTES:
            return 0
        return transfer.time.most_ns

    def _transfer_ns(self) -> int:
        return max(map(self._length_ns, self._own))

    def _came_ns(self) -> int:
        """When the last of the awaited peers came; 0 until then."""
        times_ns = [each.came_ns() for each in self._awaited]
        return max(times_ns) if all(times_ns) else 0

    def _promised_ns(self) -> int:
        arrivals = [each.arrival() for each in self._awaited]
        return max(each.at_ns for each in arrivals if each) if all(arrivals) else 0

    def _moving_until_ns(self) -> int:
        """Until when some transfer needs the GPU. A peer that sends no notifications may have been there first."""
        until_ns = 0
        for transfer in self._all:
            came_ns = transfer.came_ns()
            ends_the_wait = transfer in self._own and (len(self._own) == 1 or not transfer.is_send)
            may_have_begun = transfer.is_buffered or not (transfer.is_notified or ends_the_wait)
            if (came_ns or may_have_begun) and (length_ns := self._length_ns(transfer)):
                until_ns = max(until_ns, max(came_ns, transfer.posted_ns) + max(length_ns, LEAST_TRANSFER_NS))
        return until_ns

    def _is_notified(self) -> bool:
        is_covered = all(each.is_notified or each.is_buffered for each in self._all)
        return is_covered and self._site.trust_in_notifications > 0

    def _begin(self, now_ns: int) -> Command:
        if self._site.was_notified():
            self._site.trust_in_notifications, self._site.is_in_doubt = NOTIFICATIONS_MISSED, False
        self._is_a_check = self._site.runs_since_a_check >= CHECK_EVERY_RUNS
        self._due_ns = now_ns + self.forecast.left_ns(now_ns)
        return self.update(now_ns)

    def update(self, now_ns: int) -> Command:
        self.look_at_ns = 0
        if not self._due_ns:  # it is only timed
            return None
        if self._came_ns():
            return Close()
        if (until_ns := self._moving_until_ns()) > now_ns:
            self.look_at_ns = until_ns
            return Close()
        promised_ns = self._promised_ns()
        has_news = promised_ns not in (0, self._due_ns) and (self.forecast.is_erratic or now_ns > self._due_ns)
        if has_news:
            self._due_ns = promised_ns
        if not self.is_open:
            return self._offer(now_ns, is_promised=self._due_ns == promised_ns)
        return Revise(self._due_ns - self._margin_ns()) if has_news else None

    def _choose_slice_ns(self) -> int:
        site, forecast = self._site, self.forecast
        if not self._sharing.has_slices:
            return DRIVERS_SLICE_NS
        if self._is_notified():
            return NOTIFIED_SLICE_NS
        is_steady = site.runs >= FIRST_RUNS and forecast.spread_ns <= STEADY_SPREAD * forecast.length_ns
        # Of two transfers that need their peers, one may begin at any time in the wait.
        has_one_end = sum(not each.is_buffered for each in self._all) <= 1
        if is_steady and has_one_end and not site.is_in_doubt:
            return STEADY_SLICE_NS
        return min(max(DRIVERS_SLICE_NS, forecast.length_ns // WAIT_PER_SLICE), STEADY_SLICE_NS // 2)

    def _margin_ns(self) -> int:
        if self._sharing.has_mps or self._slice_ns == NOTIFIED_SLICE_NS:
            return 0
        if self._slice_ns == STEADY_SLICE_NS:
            return UNNOTIFIED_MARGIN_NS + UNCLEAR_NS * self._is_a_check
        return DRIVERS_SLICE_NS  # the task's last work may have to wait for the trainer's turn to end

    def _offer(self, now_ns: int, *, is_promised: bool) -> Offer:
        takes_turns, is_notified = not self._sharing.has_mps, self._is_notified()
        self._slice_ns = self._choose_slice_ns() if takes_turns else 0
        end_ns = max(now_ns, self._due_ns - self._margin_ns())
        erratic_after_ns, unlent_ns = 0, self._transfer_ns()
        if not is_notified and (takes_turns or unlent_ns):
            # A lease that the wait's end cuts short would cost a time slice, so only a rare long run gets one.
            longest_ns = self._site.longest_ns
            rarely_passed_ns = self.start_ns + max(longest_ns * 5 // 4, longest_ns + 3 * DRIVERS_SLICE_NS)
            unlent_ns += max(0, rarely_passed_ns - end_ns)
        elif self.forecast.is_erratic and not is_promised:
            erratic_after_ns, unlent_ns = max(end_ns - now_ns - RENEW_AHEAD_NS, 1), 0
        else:
            unlent_ns = max(0, self._due_ns - end_ns)
            if is_notified and end_ns - now_ns >= LONG_WAIT_NS:
                erratic_after_ns = end_ns - now_ns + DRIVERS_SLICE_NS
        slice_ns = 0 if self._slice_ns == DRIVERS_SLICE_NS else self._slice_ns
        return Offer(end_ns - now_ns, erratic_after_ns, unlent_ns, takes_turns, slice_ns, is_notified)

    def has_stalled(self, now_ns: int) -> bool:
        is_late = now_ns >= self.start_ns + STALL_NS + 2 * self._transfer_ns()
        return is_late and not self._due_ns and not self._came_ns() and super().has_stalled(now_ns)

    def lend_the_stall(self, now_ns: int) -> Command:
        self._due_ns = now_ns
        return self.update(now_ns)

    def leave(self, now_ns: int, *, had_a_lease: bool) -> bool:
        if not self.start_ns:
            return False
        for transfer in self._own:
            transfer.time.record(now_ns - max(transfer.posted_ns, transfer.came_ns()))
        site = self._site
        site.was_notified = self._came_ns
        if came_ns := self._came_ns():
            self._count_earliness(came_ns)
        else:
            site.trust_in_notifications = max(0, site.trust_in_notifications - 1)
            came_ns = self._infer_arrival(now_ns, had_a_lease)
        return self._record(max(0, came_ns - self.start_ns))

    def _count_earliness(self, came_ns: int) -> int:
        """Returns by how much the peers came ahead of the forecast."""
        site, ahead_ns = self._site, self.start_ns + self.forecast.left_ns(self.start_ns) - came_ns
        if ahead_ns > EARLY_NS and site.runs >= FEWEST_FOR_A_SPREAD:
            site.earliness = min(site.earliness, WINDOW) + WINDOW
        else:
            site.earliness = max(0, site.earliness - 1)
        return ahead_ns

    def _infer_arrival(self, now_ns: int, had_a_lease: bool) -> int:
        """When the peers came, from the wait's end. A task's slice may have held that end up."""
        site, came_ns = self._site, now_ns - self._transfer_ns()
        ahead_ns = self._count_earliness(came_ns)
        is_ahead, had_a_long_slice = ahead_ns > AHEAD_NS, self._slice_ns >= STEADY_SLICE_NS
        # In doubt, slices are short, which shows the wait's true length, until the forecast has come down.
        is_far_ahead = ahead_ns > UNCLEAR_NS
        site.is_in_doubt = is_far_ahead or (is_ahead and (site.was_ahead or self._is_a_check))
        site.was_ahead = is_ahead
        site.runs_since_a_check = site.runs_since_a_check + 1 if had_a_long_slice and not self._is_a_check else 0
        if had_a_long_slice and not self._is_a_check and -UNCLEAR_NS < ahead_ns < 0:
            return came_ns + ahead_ns
        if had_a_lease and self._slice_ns and not had_a_long_slice:
            return came_ns - self._slice_ns - 2 * DRIVERS_SLICE_NS  # or the next lease would be too long as well
        return came_ns
