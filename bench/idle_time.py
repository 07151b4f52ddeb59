"""What --lend-silent, --lend-memory and --lend-unused give and cost on a GPU. All programs are unmodified.

  rl-torch, rl-jax  a loop trains for 5 s and waits 3 to 10 s on a socket, beside a fine-tuning task
  memory            that loop with a peak of 73 GiB, 39 of them unused in waits of about 20 s, and a task of 25 GiB
  swap              that task's swap beside a pinned copy and the driver's checkpoint, and what being swappable costs
  unused            the task's speed with no trainer
  server            what an idle HTTP server of higher priority leaves to that task, and how soon it answers

Sizes are for a card of 80 GiB. On a smaller one they shrink with it, and on a larger one the peak grows, to leave as
little. The first kernel's lateness is the time from the end of a wait until one small kernel has finished, less the
median of that time with no FreeRide.

Example: python bench/idle_time.py --cases rl-torch --rounds 1 --cycles 3 --out report.json
"""

import argparse
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import common
from idle_cases import idle_server, side_task, swaps, table, unused, waits
from pipeline_cases.results import Results

from freeride.errors import FreeRideError
from freeride.system import devices

CASES = ["rl-torch", "rl-jax", "memory", "swap", "unused", "server"]
CARD_GIB, PEAK_GIB, CACHED_GIB, TASK_GIB = 80, 73, 39, 25


def _at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"give {least} or more")
        return value

    return number


def _parse_options() -> argparse.Namespace:
    parser, seconds = common.parser(__doc__), _at_least(0.1, float)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=CASES, help="by default all, which takes about half an hour")
    add("--rounds", type=_at_least(1), metavar="N", help="by default 2; memory 1; swap and unused 3, and at least 2")
    add("--cycles", type=_at_least(2), metavar="N", help="in a round, or swaps; by default 5; memory 4; server 10")
    add("--short-waits", type=_at_least(0), default=25, metavar="N", help="more of 0.5 s a round, for the lateness")
    add("--train", type=seconds, metavar="S", help="the length of a training; by default 5; server 0.5")
    add("--waits", type=seconds, nargs=2, metavar="S", help="the range; by default 3 10; memory 19 21; server 1 2")
    add("--timing", type=seconds, default=10.0, metavar="S", help="for how long the task's steps are timed")
    add("--max-slowdown", default="1%", metavar="SHARE", help="for the agent")
    add("--out", type=Path, metavar="FILE", help="keep the JSON there, written again after each row")
    return parser.parse_args()


def _rows(case: str, gpu: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    total_bytes = devices.gpu_memory(gpu).total_bytes

    def scaled_bytes(gib: int) -> int:
        return min(gib * side_task.G, total_bytes * gib // CARD_GIB)

    pairs = max(2, options.rounds or 3)
    if case == "unused":
        yield {"case": case} | unused.measure(gpu, pairs, options.timing)
    elif case == "server":
        measurement = idle_server.Measurement(gpu, options.waits or (1, 2), options.train or 0.5, options.cycles or 10)
        yield {"case": case} | measurement.run()
    elif case == "swap":
        yield {"case": case} | swaps.time_swaps(gpu, scaled_bytes(TASK_GIB), options.cycles or 5)
        yield {"case": "swappable"} | swaps.time_being_swappable(gpu, scaled_bytes(TASK_GIB), pairs, options.timing)
    else:
        agent_options = ("--lend-silent=200ms", f"--max-slowdown={options.max_slowdown}")
        if case == "memory":
            plan = waits.Plan(
                framework="torch",
                waits_s=options.waits or (19, 21),
                train_s=options.train or 5,
                rounds=options.rounds or 1,
                cycles=options.cycles or 4,
                short_waits=0,
                timing_s=options.timing,
                agent_options=(*agent_options, "--lend-memory"),
                peak_bytes=total_bytes - scaled_bytes(CARD_GIB - PEAK_GIB),
                cached_bytes=scaled_bytes(CACHED_GIB),
                task_bytes=scaled_bytes(TASK_GIB),
            )
        else:
            plan = waits.Plan(
                framework=case.removeprefix("rl-"),
                waits_s=options.waits or (3, 10),
                train_s=options.train or 5,
                rounds=options.rounds or 2,
                cycles=options.cycles or 5,
                short_waits=options.short_waits,
                timing_s=options.timing,
                agent_options=agent_options,
            )
        yield {"case": case} | waits.Measurement(gpu, plan).run()


def main() -> None:
    options = _parse_options()
    if not (gpus := devices.visible_gpus()):
        raise FreeRideError("no GPU is visible, and every case here needs one")
    results = Results(options.out, prints_table=False, with_blocks=False)
    if not options.json:
        common.print_markdown(table.HEADER, [])
    for case in dict.fromkeys(options.cases):
        common.say(f"case {case}")
        try:
            for row in _rows(case, gpus[0], options):
                results.add_row(row, [], [])
                if not options.json:
                    common.print_markdown_row(table.cells(row))
        except FreeRideError as error:
            results.add_failure(case, error)
    if options.json:
        common.print_json(results.report())
    results.require_no_failure()


if __name__ == "__main__":
    common.run(main)
