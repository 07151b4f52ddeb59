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
    preemption_latency = f"{row['close_to_idle']['p50_us']:.0f} / {row['close_to_idle']['p99_us']:.0f}"
    return [*cells, f"{row['overrun']['p99_us']:.0f}", str(row["lead_us"]), preemption_latency]


def _parse_options(has_gpu: bool) -> argparse.Namespace:
    parser = common.parser(__doc__)
    if has_gpu:
        tasks, controls, stage_count, stages = GPU_TASKS, CONTROLS, 4, [1, 3]
    else:
        tasks, controls, stage_count, stages = ["pagerank"], ["freeride", "sigstop", "none"], 2, [1]
    parser.add_argument("--tasks", nargs="+", choices=workloads.NAMES, default=tasks)
    parser.add_argument("--controls", nargs="+", choices=controls, default=controls)
    parser.add_argument("--stages", nargs="+", type=int, choices=range(stage_count), default=stages)
    parser.add_argument("--pairs", type=int, choices=range(2, 1000), metavar="N", default=10, help="pairs of blocks")
    parser.add_argument("--iterations", type=int, choices=range(1, 21), metavar="N", default=6, help="timed in a block")
    parser.add_argument("--baseline-pairs", type=int, choices=range(2, 1000), metavar="N", default=3)
    return parser.parse_args()


def _plan_on_two_cores(last_core: str, its_stage: int) -> Plan:
    cores = [f"cpu:{core}" for core in sorted(os.sched_getaffinity(0))[-2:]]
    cores.remove(last_core)
    cores.insert(its_stage, last_core)
    return Plan.on_cores(cores)


def main() -> None:
    gpus = devices.visible_gpus()
    options = _parse_options(bool(gpus))
    device = gpus[0] if gpus else f"cpu:{max(os.sched_getaffinity(0))}"
    make_plan = Plan.one_gpu_rig if gpus else _plan_on_two_cores
    rigs = {f"stage {stage}": make_plan(device, stage) for stage in options.stages}
    experiment = Experiment(
        plans=rigs,
        rigs_of_task={task: list(rigs) for task in options.tasks},
        pairs=options.pairs,
        iterations=options.iterations,
        controls=tuple(options.controls),
        baseline_pairs=options.baseline_pairs,
    )
    with private_directory() as directory:
        bench = Bench(experiment, device, directory)
        bench.run()
    rows = sorted(bench.rows, key=lambda row: (row["task"], row["rig"], CONTROLS.index(row["control"])))
    if options.json:
        common.print_json({"trainers": bench.trainers, "free_device": bench.free, "rows": rows})
        return
    header = ["Task", "Real stage", "Control", "Slowdown (95%)", "Harvest", "Net gain"]
    header += ["Overrun p99, µs", "Safety margin, µs", "Preemption latency p50 / p99, µs"]
    common.print_markdown(header, [_table_row(row) for row in rows])
    print(f"\n{common.hardware()}\nTrainer alone, by stage: {bench.trainers}\nOn the free device: {bench.free}")
    print("Losses identical in every row:", all(row["losses_identical"] for row in rows))


if __name__ == "__main__":
    common.run(main)
