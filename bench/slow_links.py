"""Real pipelines over slow links, stock and adapted: the published experiments, and harvesting at the same time."""

import argparse
import contextlib
import json
import os
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import common
from link_cases import timing, together
from link_cases.ranks import Ranks

from freeride.agents.temporary import private_directory
from freeride.errors import FreeRideError
from freeride.system import devices

HARVESTING = {"together": "CPU", "gpu": "GPU"}
CASES = ("headline", "sweep", "places", "trace", "overhead", *HARVESTING)


def run_timed(cases: list[str], jobs: int, overhead_pairs: int) -> dict[str, Any]:
    idle: queue.SimpleQueue[Ranks] = queue.SimpleQueue()

    def on_idle_ranks(run: timing.Run) -> timing.Row:
        ranks = idle.get()
        try:
            row = run(ranks)
        finally:
            idle.put(ranks)
        common.say(json.dumps({key: value for key, value in row.items() if key not in ("losses", "weights")}))
        return row

    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Ranks([None] * timing.STAGES)) for _ in range(jobs)]
        for ranks in started:  # no run is timed while other ranks still load
            ranks.send("build", kind="deepspeed", micro_batches=timing.MICRO_BATCHES, op_ms=0)
        for ranks in started:
            ranks.replies()
            idle.put(ranks)
        pool = ThreadPoolExecutor(jobs)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        running = {
            case: pool.map(on_idle_ranks, runs) for case, runs in timing.runs(overhead_pairs).items() if case in cases
        }
        report: dict[str, Any] = {case: list(rows) for case, rows in running.items()}
    if "trace" in report:
        timing.compare_traces(report["trace"])
    if "headline" in report:
        report["ratios"] = timing.headline_ratios(report["headline"])
    return report


def print_tables(report: dict[str, Any]) -> None:
    def table(header: list[str], rows: list[list[str]]) -> None:
        if rows:
            common.print_markdown(header, rows)
            print()

    def arm(row: timing.Row) -> str:
        return row["kind"] + ", adapted" * row["adapt"]

    table(
        ["Schedule", "Delays, ms", "Iteration, ms", "Simulated, ms"],
        [
            [
                arm(row),
                "/".join(map(str, row["delays_ms"])),
                f"{row['iteration_ms']:.0f}",
                f"{row['simulated_ms'] or ''}",
            ]
            for case in ("headline", "sweep", "places")
            for row in report.get(case, [])
        ],
    )
    table(
        ["Adapted from", "Speed-up", "÷ healthy zero-bubble", "÷ simulated", "÷ predicted", "Iterations to adapt"],
        [[kind, *(f"{ratio:.3g}" for ratio in ratios.values())] for kind, ratios in report.get("ratios", {}).items()],
    )
    table(
        ["Changing trace", "Total, s", "Losses and weights identical"],
        [
            [
                arm(row),
                f"{sum(row['iterations_ms']) / 1000:.1f}",
                str(row["losses_identical"] and row["weights_identical"]) if row["adapt"] else "",
            ]
            for row in report.get("trace", [])
        ],
    )
    table(
        ["No slow link", "Cost (95%)"],
        [
            [row["kind"], "{cost:.2%} ({cost_low:.2%} to {cost_high:.2%})".format(**row)]
            for row in report.get("overhead", [])
        ],
    )
    cells = (
        "{real_stage}|{stock_ms:.0f}|{adapted_ms:.0f}|{bubble_share:.1%}|{harvest:.1%}|"
        "{slowdown:.2%} ({slowdown_low:.2%} to {slowdown_high:.2%})"
    )
    table(
        ["Device", "Real stage", "1F1B, ms", "Adapted, ms", "Bubble share", "Harvest", "Slowdown (95%)"],
        [[name, *cells.format(**row).split("|")] for case, name in HARVESTING.items() for row in report.get(case, [])],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES[:-1], help="by default, all but gpu")
    parser.add_argument("--jobs", type=int, default=1, help="timed runs at once; give each four cores")
    parser.add_argument("--pairs", type=int, help="of blocks, in overhead (12), together (8) and gpu (3)")
    parser.add_argument(
        "--real-stages",
        nargs="+",
        type=int,
        choices=range(timing.STAGES),
        default=[2, 3],
        help="in together and gpu, a run for each; by default, the two ends of the slow link",
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--show", type=Path, metavar="FILE", help="run nothing, and print a stored report's tables")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="draw the report there; needs matplotlib")
    options = parser.parse_args()
    if options.jobs < 1 or (options.pairs is not None and options.pairs < 2):
        parser.error("give at least 1 job and 2 pairs")
    if options.show:
        report = json.loads(options.show.read_text())
    else:
        if "gpu" in options.cases and not devices.visible_gpus():
            raise FreeRideError("no GPU is visible")
        report = {}
        if timed := [case for case in options.cases if case not in HARVESTING]:
            with private_directory():
                report |= run_timed(timed, options.jobs, options.pairs or 12)
        for case in (case for case in HARVESTING if case in options.cases):
            device = devices.visible_gpus()[0] if case == "gpu" else f"cpu:{max(os.sched_getaffinity(0))}"
            for stage in options.real_stages:
                with private_directory() as directory:
                    row = together.run(device, stage, directory, options.pairs or (3 if case == "gpu" else 8))
                report.setdefault(case, []).append(row)
    common.print_json(report) if options.json else print_tables(report)
    if options.plots:
        from link_cases import plots

        plots.draw(report, options.plots)


if __name__ == "__main__":
    common.run(main)
