"""Slowdown and harvest beside a real DeepSpeed pipeline, with the baselines. docs/benchmarks.md has the method.

Example: python bench/harvest.py --tasks pagerank --controls freeride --stages 1
"""

import argparse
import os
from typing import Any

from harness import common, workloads
from harness.rig import CONTROLS, Bench, Experiment, result_cells

from freeride.agents.temporary import private_directory
from freeride.demo.plan import Plan
from freeride.system import devices

GPU_TASKS = ("pagerank", "resnet50-script", "resnet50")


def _table_row(row: dict[str, Any]) -> list[str]:
    cells = [row["task"], row["rig"], row["control"], *result_cells(row)]
    if "overrun" not in row:
        return [*cells, "", "", ""]
    preemption = f"{row['close_to_idle']['p50_us']:.0f} / {row['close_to_idle']['p99_us']:.0f}"
    return [*cells, f"{row['overrun']['p99_us']:.0f}", str(row["lead_us"]), preemption]


def _parse_options(has_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks, controls = (GPU_TASKS, CONTROLS) if has_gpu else (["pagerank"], ["freeride", "sigstop", "none"])
    parser.add_argument("--tasks", nargs="+", choices=workloads.NAMES, default=tasks)
    parser.add_argument("--controls", nargs="+", choices=CONTROLS if has_gpu else controls, default=controls)
    parser.add_argument(
        "--stages", nargs="+", type=int, choices=range(4 if has_gpu else 2), default=[1, 3][: 1 + has_gpu]
    )
    parser.add_argument("--pairs", type=int, choices=range(2, 1000), metavar="N", default=10, help="pairs of blocks")
    parser.add_argument("--iterations", type=int, choices=range(1, 21), metavar="N", default=6, help="timed in a block")
    parser.add_argument("--baseline-pairs", type=int, choices=range(2, 1000), metavar="N", default=3)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    return parser.parse_args()


def main() -> None:
    gpus = devices.visible_gpus()
    options = _parse_options(bool(gpus))
    if gpus:
        device, plans = gpus[0], {stage: Plan.one_gpu_rig(gpus[0], stage) for stage in options.stages}
    else:
        cores = [f"cpu:{core}" for core in sorted(os.sched_getaffinity(0))]
        device, plans = cores[-1], {stage: Plan.on_cores(cores[-2:][:: 1 if stage else -1]) for stage in options.stages}
    rigs = {f"stage {stage}": plan for stage, plan in plans.items()}
    sizes = options.pairs, options.iterations, tuple(options.controls), options.baseline_pairs
    with private_directory() as directory:
        bench = Bench(Experiment(rigs, {task: list(rigs) for task in options.tasks}, *sizes), device, directory)
        bench.run()
    rows = sorted(bench.rows, key=lambda row: (row["task"], row["rig"], CONTROLS.index(row["control"])))
    if options.json:
        common.print_json({"trainers": bench.trainers, "free_device": bench.free, "rows": rows})
        return
    header = ["Task", "Real stage", "Control", "Slowdown (95%)", "Harvest", "Net gain"]
    common.print_markdown(
        [*header, "Overrun p99, µs", "Lead, µs", "Close to idle p50 / p99, µs"], [_table_row(row) for row in rows]
    )
    print(f"\n{common.hardware()}\nTrainer alone, by stage: {bench.trainers}\nOn the free device: {bench.free}")
    print("Losses identical in every row:", all(row["losses_identical"] for row in rows))


if __name__ == "__main__":
    common.run(main)
