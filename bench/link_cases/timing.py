"""The timed experiments: 4 stages, 12 micro-batches, and ops that sleep 10 ms."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.stats

from freeride.schedule import planner, schedules
from freeride.schedule.model import Job
from freeride.schedule.simulator import simulate
from link_cases.ranks import Ranks

STAGES, MICRO_BATCHES, OP_MS = 4, 12, 10.0
HEALTHY = [0, 0, 0]
LAST_SLOW = [0, 0, 60]
PLACES = ([60, 0, 0], [0, 60, 0], LAST_SLOW, [30, 0, 30], [30, 30, 30])
KINDS = ("1f1b", "zero-bubble", "deepspeed", "megatron")
ARMS = (("1f1b", False), ("zero-bubble", False), ("1f1b", True), ("deepspeed", False), ("deepspeed", True))
WARM_UP = 2  # healthy iterations, before the delay begins
ALLOWED_TO_ADAPT = 3
OVERHEAD_BLOCK = 4

Row = dict[str, Any]
Run = Callable[[Ranks], Row]


def simulated_ms(kind: str, adapt: bool, delays_ms: list[float]) -> float | None:
    """From the nominal times, so every overhead of the run counts against it."""
    job = Job(MICRO_BATCHES, *[(OP_MS,) * STAGES] * 3, tuple(delays_ms))
    if adapt and any(delays_ms):
        stays_whole = kind in ("deepspeed", "megatron")
        plan = schedules.one_f_one_b(job, planner.plan_warm_ups(job)) if stays_whole else planner.plan(job)
        return simulate(job, plan).iteration_ms
    # torch's zero-bubble order is not the simulator's, and stock DeepSpeed holds a send back behind a receive.
    return simulate(job, schedules.one_f_one_b(job)).iteration_ms if kind in ("1f1b", "megatron") else None


def _train(ranks: Ranks, kind: str, adapt: bool, trace: list[list[float]]) -> list[list[Row]]:
    ranks.order("build", kind=kind, micro_batches=MICRO_BATCHES, op_ms=OP_MS)
    if adapt:
        ranks.order("attach")
    return [iterations[WARM_UP:] for iterations in ranks.order("train", delays_ms=[HEALTHY] * WARM_UP + trace)]


def steady(kind: str, adapt: bool, delays_ms: list[float], timed: int, ranks: Ranks) -> Row:
    untimed = ALLOWED_TO_ADAPT if adapt else 0
    by_rank = _train(ranks, kind, adapt, [delays_ms] * (untimed + timed))
    iterations = by_rank[0]
    row = {
        "kind": kind,
        "adapt": adapt,
        "delays_ms": delays_ms,
        "iteration_ms": round(statistics.fmean(iteration["ms"] for iteration in iterations[untimed:]), 1),
        "timed_iterations": timed,
        "simulated_ms": simulated_ms(kind, adapt, delays_ms),
        "losses": [loss for iteration in by_rank[-1][:timed] for loss in iteration["losses"]],
    }
    if adapt:
        row["unadapted_iterations"] = sum(not iteration["plan"] for iteration in iterations)
        row["predicted_ms"] = iterations[-1]["facts"]["schedule"]["predicted_ms"]  # from the measured times
        row["measured_delays_ms"] = [link["delay_ms"] for link in iterations[-1]["facts"]["links"]]
    return row


def changing_trace() -> list[list[float]]:
    jittering = np.random.default_rng(1).normal(30, 10, 12).clip(0).round().tolist()
    phases = [HEALTHY] * 4 + [LAST_SLOW] * 10 + [HEALTHY] * 8 + [[40, 0, 0]] * 8 + [[40, 0, 40]] * 8
    return phases + [[0, 0, delay_ms] for delay_ms in jittering] + [HEALTHY] * 8


def changing(kind: str, adapt: bool, ranks: Ranks) -> Row:
    by_rank = _train(ranks, kind, adapt, changing_trace())
    plans = [[iteration["plan"] for iteration in iterations] for iterations in by_rank]
    return {
        "kind": kind,
        "adapt": adapt,
        "iterations_ms": [round(iteration["ms"], 1) for iteration in by_rank[0]],
        "plans": plans[0],
        "ranks_switched_together": all(own == plans[0] for own in plans),
        "losses": [loss for iteration in by_rank[-1] for loss in iteration["losses"]],
        "weights": ranks.order("weights_digest"),
    }


def overhead(kind: str, pairs: int, ranks: Ranks) -> Row:
    """Blocks with no FreeRide, and with attach(adapt=True), in alternating order. A block's first is not timed."""
    ranks.order("build", kind=kind, micro_batches=MICRO_BATCHES, op_ms=OP_MS)
    ranks.order("train", delays_ms=[HEALTHY] * WARM_UP)
    means_ms: dict[bool, list[float]] = {False: [], True: []}
    adapted = 0
    for pair in range(pairs):
        for attached in (pair % 2 == 0, pair % 2 == 1):
            ranks.order("attach" if attached else "detach")
            iterations = ranks.order("train", delays_ms=[HEALTHY] * (1 + OVERHEAD_BLOCK))[0][1:]
            ranks.order("detach")
            means_ms[attached].append(statistics.fmean(iteration["ms"] for iteration in iterations))
            adapted += sum(bool(iteration["plan"]) for iteration in iterations)
    alone_ms = statistics.fmean(means_ms[False])
    costs = np.subtract(means_ms[True], means_ms[False]) / alone_ms
    low, high = scipy.stats.ttest_1samp(costs, 0).confidence_interval()
    return {
        "kind": kind,
        "iteration_ms": round(alone_ms, 1),
        "cost": float(costs.mean()),
        "cost_low": float(low),
        "cost_high": float(high),
        "timed_iterations": pairs * OVERHEAD_BLOCK,
        "adapted_iterations": adapted,
    }


def runs(overhead_pairs: int) -> dict[str, list[Run]]:
    every_arm = [(kind, adapt) for kind in KINDS for adapt in (False, True)]
    return {
        "overhead": [partial(overhead, kind, overhead_pairs) for kind in ("1f1b", "deepspeed")],
        "trace": [partial(changing, *arm) for arm in every_arm],
        "headline": [partial(steady, kind, False, HEALTHY, 10) for kind in KINDS]
        + [partial(steady, *arm, LAST_SLOW, 10) for arm in every_arm],
        "sweep": [partial(steady, *arm, [0, 0, delay_ms], 4) for arm in ARMS for delay_ms in range(0, 61, 10)],
        "places": [partial(steady, *arm, delays_ms, 4) for arm in ARMS for delays_ms in PLACES],
    }


def compare_traces(rows: list[Row]) -> None:
    """Replaces each run's losses and weights by whether they equal the unadapted run's."""
    results = {(row["kind"], row["adapt"]): (row.pop("losses"), row.pop("weights")) for row in rows}
    for row in (row for row in rows if row["adapt"]):
        ours, stock = results[row["kind"], True], results[row["kind"], False]
        row |= {"losses_identical": ours[0] == stock[0], "weights_identical": ours[1] == stock[1]}


def headline_ratios(rows: list[Row]) -> Row:
    found = {(row["kind"], row["adapt"], any(row["delays_ms"])): row for row in rows}
    ratios = {}
    for kind in KINDS:
        adapted = found[kind, True, True]
        ratios[kind] = {
            "speed_up": found[kind, False, True]["iteration_ms"] / adapted["iteration_ms"],
            "over_healthy_zero_bubble": adapted["iteration_ms"] / found["zero-bubble", False, False]["iteration_ms"],
            "over_simulator": adapted["iteration_ms"] / adapted["simulated_ms"],
            "over_prediction": adapted["iteration_ms"] / (adapted["predicted_ms"] or math.inf),
            "unadapted_iterations": adapted["unadapted_iterations"],
            "losses_identical": adapted["losses"] == found[kind, False, True]["losses"],
        }
    return ratios
