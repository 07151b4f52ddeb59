"""Tabu search, as for a job shop: take the most promising move on the critical path, and do not undo it for a while."""

import itertools
import random

from freeride.schedule.graph import TIE_SHARE, Graph
from freeride.schedule.model import Job, Schedule

# Effort is counted, not timed, so that every rank finds the same plan. A step visits each node about once.
_NODE_VISITS = 60_000
_FEWEST_STEPS, _MOST_STEPS = 10, 400
_TABU_STEPS = (6, 14)


def improve(job: Job, schedule: Schedule, lower_bound_ms: float) -> Schedule:
    """Returns the same order unless it finds a faster one."""
    if sum(map(len, schedule)) * _FEWEST_STEPS > _NODE_VISITS:
        return schedule
    graph, draw = Graph(job, schedule), random.Random(0)
    best, to_beat_ms = graph.snapshot(), graph.iteration_ms * (1 - TIE_SHARE)
    tabu_until: dict[tuple[int, int], int] = {}
    for step in range(min(_NODE_VISITS // len(graph), _MOST_STEPS)):
        if to_beat_ms <= lower_bound_ms:
            break
        ranked = []
        for move in graph.moves(draw):
            estimate_ms = graph.estimate_ms(move)
            is_tabu = any(tabu_until.get(pair, 0) > step for pair in itertools.product(move.early, move.late))
            is_barred = is_tabu and estimate_ms >= to_beat_ms
            ranked.append((is_barred, 0 if is_barred else estimate_ms, draw.random(), move))
        made = next((move for *_, move in sorted(ranked) if graph.try_move(move)), None)
        if made is None:
            break
        tabu_until |= dict.fromkeys(itertools.product(made.late, made.early), step + draw.randint(*_TABU_STEPS))
        if graph.iteration_ms < to_beat_ms:
            best, to_beat_ms = graph.snapshot(), graph.iteration_ms * (1 - TIE_SHARE)
    return graph.schedule(best)
