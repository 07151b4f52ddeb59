"""A schedule as a graph whose longest path is the iteration, and which is quick to reorder."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from freeride.schedule.model import Job, Op, Schedule

TIE_SHARE = 1e-9
_FARTHEST_MOVE = 5
_NONE, _FIRST = 0, 1
_NO_OP = Op("", 0)
_STEP = {"F": 0, "B": 1, "W": 2}


class Move(NamedTuple):
    """Two runs of neighbours on a stage, which are to change places."""

    early: list[int]
    late: list[int]


class Graph:
    """For a valid schedule with a split backward, in which each kind of op keeps micro-batch order.

    A node has two predecessors at most: the one before it on its stage, and the source of its input on another. Where
    messages queue they are nodes too, with their link for a stage. A node's head is its start, and its tail is the
    longest path from that start to the end.
    """

    def __init__(self, job: Job, schedule: Schedule) -> None:
        self._ops, self._cap, self._duration_ms = [_NO_OP], [0], [0.0]
        times_ms = {"F": job.forward_ms, "B": job.backward_ms, "W": job.weight_ms}
        lanes = [
            self._add_lane(ops, [times_ms[op.kind][stage] for op in ops], cap)
            for stage, (ops, cap) in enumerate(zip(schedule, job.caps, strict=True))
        ]
        self._firsts = [lane[0] for lane in lanes]  # always F0, which no move can pass
        edges = []
        for kind in "FB":
            for link, (latency_ms, busy_ms) in enumerate(zip(job.latency_ms(kind), job.busy_ms(kind), strict=True)):
                ends = (link, link + 1) if kind == "F" else (link + 1, link)
                sources, targets = ([node for node in lanes[end] if self._ops[node].kind == kind] for end in ends)
                if busy_ms:
                    lanes.append(self._add_lane([_NO_OP] * len(sources), [busy_ms] * len(sources), 0))
                    edges.append((sources, lanes[-1], 0.0))
                    sources = lanes[-1]
                edges.append((sources, targets, latency_ms - busy_ms))

        self._before, self._after, self._source, self._target = ([_NONE] * len(self) for _ in range(4))
        self._reach_ms = self._duration_ms.copy()  # from a node's start until its target has the input
        for lane in lanes:
            for one, other in itertools.pairwise(lane):
                self._after[one], self._before[other] = other, one
        for sources, targets, gap_ms in edges:
            for source, target in zip(sources, targets, strict=True):
                self._source[target], self._target[source] = source, target
                self._reach_ms[source] += gap_ms
        self._order = self._topological_order()
        self._head_ms, self._tail_ms = [0.0] * len(self), [0.0] * len(self)
        self._update_heads(self._order)
        self._update_tails(self._order)

    def __len__(self) -> int:
        return len(self._ops)

    @property
    def iteration_ms(self) -> float:
        return self._tail_ms[_FIRST]

    def snapshot(self) -> list[int]:
        return self._after.copy()

    def schedule(self, snapshot: list[int]) -> Schedule:
        schedule: Schedule = []
        for node in self._firsts:
            schedule.append([])
            while node:
                schedule[-1].append(self._ops[node])
                node = snapshot[node]
        return schedule

    def moves(self, draw: random.Random) -> Iterator[Move]:
        """A critical path gets shorter only if one of its blocks begins or ends with another op."""
        for block in self._critical_blocks(draw):
            for count in range(1, min(len(block), _FARTHEST_MOVE + 1)):
                if self._may_pass(block[:count], block[count : count + 1]):
                    yield Move(block[:count], [block[count]])
                if len(block) > 2 and self._may_pass([block[-count - 1]], block[-count:]):
                    yield Move([block[-count - 1]], block[-count:])

    def estimate_ms(self, move: Move) -> float:
        """The longest path through the moved ops, if everything else stayed where it is."""
        head_ms, tail_ms, duration_ms, reach_ms = self._head_ms, self._tail_ms, self._duration_ms, self._reach_ms
        before = self._before[move.early[0]]
        now_ms, longest_ms = head_ms[before] + duration_ms[before], 0.0
        for node in move.late + move.early:
            source = self._source[node]
            now_ms = max(now_ms, head_ms[source] + reach_ms[source])
            longest_ms = max(longest_ms, now_ms + reach_ms[node] + tail_ms[self._target[node]])
            now_ms += duration_ms[node]
        return max(longest_ms, now_ms + tail_ms[self._after[move.late[-1]]])

    def try_move(self, move: Move) -> bool:
        """False, with nothing changed, if the move would deadlock."""
        early, late = move
        start = self._order.index(early[0])
        stop = self._order.index(late[-1], start) + 1
        kept: list[int] = []
        put_off: dict[int, None] = {}  # an ordered set: the early ops, and all that depends on them
        for node in self._order[start:stop]:
            if node in late:
                if self._source[node] in put_off:
                    return False
                kept.append(node)
            elif node in early or self._before[node] in put_off or self._source[node] in put_off:
                put_off[node] = None
            else:
                kept.append(node)
        self._order[start:stop] = [*kept, *put_off]
        before, after = self._before[early[0]], self._after[late[-1]]
        for one, other in ((before, late[0]), (late[-1], early[0]), (early[-1], after)):
            self._after[one], self._before[other] = other, one
        self._update_heads(self._order[start:])
        self._update_tails(self._order[:stop])
        return True

    def _add_lane(self, ops: list[Op], durations_ms: list[float], cap: int) -> list[int]:
        self._ops += ops
        self._duration_ms += durations_ms
        self._cap += [cap] * len(ops)
        return list(range(len(self) - len(ops), len(self)))

    def _topological_order(self) -> list[int]:
        waits = [bool(before) + bool(source) for before, source in zip(self._before, self._source, strict=True)]
        order = [_FIRST]
        for node in order:
            for successor in (self._after[node], self._target[node]):
                waits[successor] -= 1
                if not waits[successor]:
                    order.append(successor)
        return order

    def _update_heads(self, nodes: list[int]) -> None:
        head_ms, duration_ms, reach_ms = self._head_ms, self._duration_ms, self._reach_ms
        befores, sources = self._before, self._source
        for node in nodes:
            before, source = befores[node], sources[node]
            free_ms, input_ms = head_ms[before] + duration_ms[before], head_ms[source] + reach_ms[source]
            head_ms[node] = free_ms if free_ms > input_ms else input_ms

    def _update_tails(self, nodes: list[int]) -> None:
        tail_ms, duration_ms, reach_ms = self._tail_ms, self._duration_ms, self._reach_ms
        afters, targets = self._after, self._target
        for node in reversed(nodes):
            here_ms, there_ms = duration_ms[node] + tail_ms[afters[node]], reach_ms[node] + tail_ms[targets[node]]
            tail_ms[node] = here_ms if here_ms > there_ms else there_ms

    def _critical_blocks(self, draw: random.Random) -> Iterator[list[int]]:
        """The runs that one critical path makes on a single stage. Where it forks, `draw` picks the way."""
        tail_ms, duration_ms, reach_ms = self._tail_ms, self._duration_ms, self._reach_ms
        tie_ms = self.iteration_ms * TIE_SHARE
        node, block = _FIRST, []
        while node:
            block.append(node)
            after, target = self._after[node], self._target[node]
            lead_ms = duration_ms[node] + tail_ms[after] - reach_ms[node] - tail_ms[target]
            if after and (not target or lead_ms > tie_ms or (lead_ms > -tie_ms and draw.random() < 0.5)):
                node = after
                continue
            if len(block) > 1 and self._ops[node] is not _NO_OP:
                yield block
            node, block = target, []

    def _may_pass(self, early: list[int], late: list[int]) -> bool:
        """As far as the stage itself goes: micro-batch order, F before B before W, and the cap."""
        for other in late:
            late_kind, late_index = self._ops[other]
            for one in early:
                kind, index = self._ops[one]
                # A later kind waits for its own micro-batch; an earlier kind, for the one whose memory it takes.
                lag = self._cap[one] if _STEP[late_kind] < _STEP[kind] else 0
                if index + lag <= late_index:
                    return False
        return True
