"""Decides which links are delegated, and when each returns to the trainer's own transport."""

from dataclasses import dataclass

from freeride.adapt.monitor import Link
from freeride.adapt.observation import Observation

# Of the latency that a link was delegated for. The way through the host adds some of its own.
HEALTHY_SHARE = 0.25
# The rest count iterations.
HEALTHY_TO_RETURN = 3
MOST_HEALTHY_TO_RETURN = 200
RELAPSE_WITHIN = 2


@dataclass
class _Delegation:
    latency_ms: float  # on the trainer's own transport
    healthy_to_return: int
    healthy_streak: int = 0
    returned_at: int = 0


class Delegations:
    """Each link is known by its upstream rank."""

    def __init__(self) -> None:
        self._current: dict[int, _Delegation] = {}
        self._returned: dict[int, _Delegation] = {}
        self._were_slow: set[int] = set()  # in the iteration before
        self._observed = 0
        self._worst_ms = 0.0  # on the trainer's own transport, since the job last ran the stock schedule

    @property
    def ranks(self) -> list[int]:
        return sorted(self._current)

    def clear(self) -> None:
        self._current.clear()
        self._worst_ms = 0.0

    def observe(self, seen: Observation) -> None:
        self._observed += 1
        delegated, slow = self.ranks, self._worth_delegating(seen)
        for rank in delegated:
            self._review(rank, slow.get(rank))
        for rank in slow.keys() - delegated:
            # A busy host can make a link seem a little slow for an iteration, so that must be seen twice.
            if rank in self._were_slow or slow[rank].latency_ms >= min(seen.forward_ms):
                self._current[rank] = _Delegation(slow[rank].latency_ms, self._patience(rank))
        self._were_slow = set(slow)

    def _worth_delegating(self, seen: Observation) -> dict[int, Link]:
        """A link that is only a little slow, beside one that is much slower, is planned for and stays where it is."""
        slow_links = seen.slow_links
        new_ms = [link.latency_ms for link in slow_links if link.upstream not in self._current]
        self._worst_ms = max([self._worst_ms, *new_ms])
        micro_batch_ms = max(seen.forward_ms) + max(seen.backward_ms)
        least_ms = min(HEALTHY_SHARE * self._worst_ms, micro_batch_ms)
        return {link.upstream: link for link in slow_links if link.latency_ms >= least_ms}

    def _review(self, rank: int, slow: Link | None) -> None:
        delegation = self._current[rank]
        if slow and slow.latency_ms >= HEALTHY_SHARE * delegation.latency_ms:
            delegation.healthy_streak = 0
            return
        delegation.healthy_streak += 1
        if delegation.healthy_streak >= delegation.healthy_to_return:
            delegation.returned_at = self._observed
            self._returned[rank] = self._current.pop(rank)

    def _patience(self, rank: int) -> int:
        """A link that is slow only on the trainer's own path looks healthy when delegated, and then relapses."""
        earlier = self._returned.pop(rank, None)
        if earlier and self._observed - earlier.returned_at <= RELAPSE_WITHIN:
            return min(4 * earlier.healthy_to_return, MOST_HEALTHY_TO_RETURN)
        return HEALTHY_TO_RETURN
