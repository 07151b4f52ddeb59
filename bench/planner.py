"""How near the planner comes to the proven optimum, and how long it takes. docs/simulator.md has the method.

Example: python bench/planner.py --cases 20 --json
"""

import argparse
import os
import random
import statistics
import sys
import time
from typing import Any

from exact_schedule import solve
from harness import common

from freeride.schedule.greedy import greedy
from freeride.schedule.model import Job
from freeride.schedule.planner import plan, plan_warm_ups
from freeride.schedule.schedules import zero_bubble
from freeride.schedule.simulator import simulate

FIRST_SEED = 1000  # the planner's constants were chosen on seeds below 100
TIMED_JOBS = {(4, 12): 20, (8, 32): 20, (64, 512): 3}
PLANNERS = {"adaptive": plan, "greedy": greedy, "zero-bubble": zero_bubble}


def random_job(draw: random.Random, stages: int, micro_batches: int) -> Job:
    times_ms = [tuple(float(draw.randint(5, 15)) for _ in range(stages)) for _ in "FBW"]
    delays_ms = tuple(float(draw.randint(*draw.choice([(0, 5), (5, 60)]))) for _ in range(stages - 1))
    return Job(micro_batches, *times_ms, delays_ms, (draw.randint(stages, 2 * stages),) * stages)


def _small_case(seed: int, time_limit_s: float) -> dict[str, Any]:
    draw = random.Random(seed)
    stages = draw.randint(3, 4)
    job = random_job(draw, stages, draw.randint(2 * stages, 3 * stages))
    times_ms = {name: simulate(job, planner(job)).iteration_ms for name, planner in PLANNERS.items()}
    solution = solve(job, times_ms["adaptive"] + 1, time_limit_s)
    case = {"seed": seed, "stages": stages, "micro_batches": job.micro_batches, "cap": job.caps[0]}
    common.say(f"seed {seed}: {times_ms['adaptive']:g} ms, and the optimum is at least {solution.lower_bound_ms:g}")
    return case | {"iteration_ms": times_ms, "lower_bound_ms": solution.lower_bound_ms, "proven": solution.is_proven}


def _gaps(cases: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    gaps = {name: [case["iteration_ms"][name] / case["lower_bound_ms"] - 1 for case in cases] for name in PLANNERS}
    return {name: {"mean": statistics.fmean(each), "worst": max(each)} for name, each in gaps.items() if each}


def _planning_times(stages: int, micro_batches: int, count: int) -> dict[str, Any]:
    jobs = [random_job(random.Random(FIRST_SEED + index), stages, micro_batches) for index in range(count)]
    row: dict[str, Any] = {"stages": stages, "micro_batches": micro_batches, "jobs": count}
    for planner in (plan, plan_warm_ups):
        times_ms = []
        for job in jobs:
            start_s = time.perf_counter()
            planner(job)
            times_ms.append((time.perf_counter() - start_s) * 1000)
        row[planner.__name__] = {"mean_ms": statistics.fmean(times_ms), "worst_ms": max(times_ms)}
    return row


def _print_tables(report: dict[str, Any]) -> None:
    print(f"{report['proven']} of {len(report['cases'])} optima proven\n")
    rows = [
        [name, against, f"{round(gap['mean'], 6) + 0:.2%}", f"{round(gap['worst'], 6) + 0:.2%}"]
        for against, key in (("proven optima", "gap_to_optimum"), ("lower bounds, all cases", "gap_to_bound"))
        for name, gap in report[key].items()
    ]
    common.print_markdown(["Schedule", "Against", "Mean gap", "Worst gap"], rows)
    print()
    rows = [
        [f"{row['stages']} × {row['micro_batches']}"]
        + [f"{row[name]['mean_ms']:,.0f} / {row[name]['worst_ms']:,.0f}" for name in ("plan", "plan_warm_ups")]
        for row in report["planning"]
    ]
    common.print_markdown(["Stages × micro-batches", "Adaptive, mean / worst ms", "Warm-ups, mean / worst ms"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=60, help="small cases for the solver; 0 only times the planner")
    parser.add_argument("--time-limit", type=float, default=30, metavar="SECONDS", help="for each proof")
    parser.add_argument("--timed-jobs", type=int, default=20, help="the most jobs of each size that are timed")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.cases < 0 or options.timed_jobs < 1 or not options.time_limit > 0:
        parser.error("--cases must be 0 or more, and --timed-jobs and --time-limit above zero")

    # HiGHS prints stray lines from C, which would spoil the report.
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    planning = [_planning_times(*size, min(count, options.timed_jobs)) for size, count in TIMED_JOBS.items()]
    cases = [_small_case(FIRST_SEED + index, options.time_limit) for index in range(options.cases)]
    proven = [case for case in cases if case["proven"]]
    report = {"proven": len(proven), "gap_to_optimum": _gaps(proven), "gap_to_bound": _gaps(cases)}
    (common.print_json if options.json else _print_tables)(report | {"planning": planning, "cases": cases})


if __name__ == "__main__":
    common.run(main)
