"""The shortest iteration that any order allows, from a mixed-integer program that HiGHS solves.

It shares no code with the planner. Like the planner, it keeps F, B and W each in micro-batch order. That costs nothing,
since micro-batches are alike and can be renamed.
"""

import itertools
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import dok_array

from freeride.schedule.model import Job, Op, Schedule

Node = tuple[int, str, int]  # stage, kind, micro-batch


class Solution(NamedTuple):
    schedule: Schedule | None
    iteration_ms: float
    lower_bound_ms: float
    is_proven: bool


def solve(job: Job, at_most_ms: float, time_limit_s: float) -> Solution:
    """`at_most_ms` is the time of any valid schedule; the nearer the optimum, the sooner the proof."""
    if any(job.busy_ms("F") + job.busy_ms("B")):
        raise ValueError("the program has no queues on its links")
    graph = _dependencies(job)
    duration_ms = dict(graph.nodes(data="duration_ms"))
    earliest_ms, latest_ms = _start_windows(graph, duration_ms, at_most_ms)
    closure = nx.transitive_closure_dag(graph)
    open_pairs = [
        (one, other)
        for one, other in itertools.combinations(graph, 2)
        if one[0] == other[0] and not closure.has_edge(one, other) and not closure.has_edge(other, one)
    ]
    # The variables: each op's start, whether the first of each open pair goes first, and the iteration's end.
    column = {name: index for index, name in enumerate([*graph, *open_pairs, "end"])}
    rows: list[tuple[dict[object, float], float]] = []  # weights, and the least that their sum may be

    for before, after, gap_ms in graph.edges(data="gap_ms"):
        rows.append(({after: 1, before: -1}, gap_ms))
    for pair in open_pairs:
        one, other = pair
        one_late_ms = latest_ms[one] + duration_ms[one] - earliest_ms[other]
        other_late_ms = latest_ms[other] + duration_ms[other] - earliest_ms[one]
        rows.append(({other: 1, one: -1, pair: -one_late_ms}, duration_ms[one] - one_late_ms))
        rows.append(({one: 1, other: -1, pair: other_late_ms}, duration_ms[other]))

    # These follow from the rest, and shorten the proof: a stage's work before and after an op must fit there.
    for node in graph:
        peers = [peer for peer in graph if peer[0] == node[0] and peer != node]
        known_ms = sum(duration_ms[peer] for peer in peers if closure.has_edge(peer, node))
        known_ms += sum(duration_ms[peer] for peer in peers if (node, peer) in column)
        minus_before = {(peer, node): -duration_ms[peer] for peer in peers if (peer, node) in column}
        minus_before |= {(node, peer): duration_ms[peer] for peer in peers if (node, peer) in column}
        if node != (first := (node[0], "F", 0)):
            rows.append(({node: 1, first: -1} | minus_before, known_ms))
        plus_before = {pair: -weight for pair, weight in minus_before.items()}
        stage_ms = duration_ms[node] + sum(duration_ms[peer] for peer in peers)
        rows.append(({"end": 1, node: -1} | plus_before, stage_ms - known_ms))

    matrix = dok_array((len(rows), len(column)))
    for row, (weights, _) in enumerate(rows):
        for name, weight in weights.items():
            matrix[row, column[name]] = weight
    result = milp(
        np.array([name == "end" for name in column], float),
        constraints=LinearConstraint(matrix.tocsr(), lb=[least for _, least in rows]),
        integrality=[0] * len(graph) + [1] * len(open_pairs) + [0],
        bounds=Bounds(
            [*(earliest_ms[node] for node in graph), *[0] * len(open_pairs), 0],
            [*(latest_ms[node] for node in graph), *[1] * len(open_pairs), at_most_ms],
        ),
        options={"time_limit": time_limit_s, "mip_rel_gap": 0},
    )
    if result.x is None:
        longest_path_ms = max(earliest_ms[node] + duration_ms[node] for node in graph)
        return Solution(None, at_most_ms, longest_path_ms, is_proven=False)
    by_start = sorted(graph, key=lambda node: result.x[column[node]])
    schedule = [[Op(*node[1:]) for node in by_start if node[0] == stage] for stage in range(job.stages)]
    return Solution(schedule, result.fun, result.mip_dual_bound or result.fun, is_proven=result.status == 0)


def _dependencies(job: Job) -> nx.DiGraph:
    """An edge's gap is the least time from one op's start to the other's."""
    graph = nx.DiGraph()
    for kind, times_ms in {"F": job.forward_ms, "B": job.backward_ms, "W": job.weight_ms}.items():
        for stage, index in itertools.product(range(job.stages), range(job.micro_batches)):
            graph.add_node((stage, kind, index), duration_ms=times_ms[stage])

    def follow(before: Node, after: Node) -> None:
        if before in graph and after in graph:
            delay_ms = 0 if before[0] == after[0] else job.latency_ms(before[1])[min(before[0], after[0])]
            graph.add_edge(before, after, gap_ms=graph.nodes[before]["duration_ms"] + delay_ms)

    for node in list(graph):
        stage, kind, index = node
        follow(node, (stage, kind, index + 1))
        if kind == "F":
            follow(node, (stage + 1, "F", index))
            follow(node, (stage, "B", index))
        elif kind == "B":
            follow(node, (stage - 1, "B", index))
            follow(node, (stage, "W", index))
        else:
            follow(node, (stage, "F", index + job.caps[stage]))
    return graph


def _start_windows(
    graph: nx.DiGraph, duration_ms: dict[Node, float], end_ms: float
) -> tuple[dict[Node, float], dict[Node, float]]:
    order = list(nx.topological_sort(graph))
    earliest_ms: dict[Node, float] = {}
    latest_ms: dict[Node, float] = {}
    for node in order:
        earliest_ms[node] = max((earliest_ms[op] + edge["gap_ms"] for op, edge in graph.pred[node].items()), default=0)
    for node in reversed(order):
        limits_ms = [latest_ms[op] - edge["gap_ms"] for op, edge in graph.succ[node].items()]
        latest_ms[node] = min([end_ms - duration_ms[node], *limits_ms])
    return earliest_ms, latest_ms
