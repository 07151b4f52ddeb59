"""The FreeRide paper's experiment on the one-GPU rig, in slices of a few minutes.

Each slice that is run is stored with its commit; the table then merges all that are stored.

Examples: python bench/paper.py --run all
          python bench/paper.py --run mix sizes
"""

import argparse
import dataclasses
import json
import subprocess
from pathlib import Path
from typing import Any

from harness import common
from harness.rig import Bench, Experiment, result_cells

from freeride.agents.temporary import private_directory
from freeride.demo.plan import Plan
from freeride.errors import FreeRideError
from freeride.system import devices

RESULTS = Path(__file__).resolve().parent / "results/paper"
FORMAT_VERSION = 1
MIDDLE = 1
# For each slice: task, real stage, and what differs from the usual plan.
SLICES: dict[str, list[tuple[str, int, dict[str, int]]]] = {
    "cnns": [(task, MIDDLE, {}) for task in ("resnet18", "resnet50", "vgg19")],
    "kernels": [(task, MIDDLE, {}) for task in ("pagerank", "sgd", "resize")],
    "language": [(task, MIDDLE, {}) for task in ("generate", "finetune-script")],
    "mix": [(task, stage, {}) for stage, task in enumerate(("pagerank", "resnet18", "resize", "vgg19"))],
    "micro-batches": [("resnet18", MIDDLE, {"micro_batches": count}) for count in (4, 6, 8)],
    "sizes": [("resnet18", MIDDLE, {"depth": depth}) for depth in (2, 4, 6)],
}


def _label(stage: int, changes: dict[str, int]) -> str:
    usual = Plan.one_gpu_rig("", stage)
    changes = {name: value for name, value in changes.items() if getattr(usual, name) != value}
    return ", ".join([f"stage {stage}", *(f"{name.replace('_', '-')} {value}" for name, value in changes.items())])


def _is_chosen(case: tuple[str, int, dict[str, int]], words: list[str]) -> bool:
    task, stage, changes = case
    description = f"{task}, {_label(stage, changes)}"
    return not words or any(word in description for word in words)


def run_slices(names: list[str], options: argparse.Namespace) -> None:
    """Slices named together share one start-up, and need the GPU memory of all their tasks."""
    if not (gpus := devices.visible_gpus()):
        raise FreeRideError("no GPU is visible: without --run, the stored slices are shown")
    commit = options.commit or _commit()
    plans: dict[str, Plan] = {}
    rigs_of_task: dict[str, list[str]] = {}
    cases = [case for name in names for case in SLICES[name] if _is_chosen(case, options.only)]
    if not cases:
        raise FreeRideError("--only matches no row of these slices")
    for task, stage, changes in cases:
        label = _label(stage, changes)
        plans[label] = dataclasses.replace(Plan.one_gpu_rig(gpus[0], stage), **changes)
        if label not in rigs_of_task.setdefault(task, []):
            rigs_of_task[task].append(label)
    with private_directory() as directory:
        bench = Bench(Experiment(plans, rigs_of_task, options.pairs, options.iterations), gpus[0], directory)
        bench.run()
    measured = {(row["task"], row["rig"]): row | bench.free[row["task"]] for row in bench.rows}
    options.results.mkdir(parents=True, exist_ok=True)
    for name in names:
        known = _stored_rows(name) | measured if options.only else measured
        keys = [(task, _label(stage, changes)) for task, stage, changes in SLICES[name]]
        rows = [known[key] for key in keys if key in known]
        stored = {"format_version": FORMAT_VERSION, "commit": commit, "hardware": common.hardware(), "rows": rows}
        (options.results / f"{name}.json").write_text(json.dumps(stored, indent=1) + "\n")


def _stored_rows(name: str) -> dict[tuple[str, str], dict[str, Any]]:
    """By task and rig. Each names the commit that it was measured at."""
    stored = merged(RESULTS).get(name)
    if stored is None:
        return {}
    return {(row["task"], row["rig"]): {"commit": stored["commit"]} | row for row in stored["rows"]}


def _commit() -> str:
    found = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=RESULTS.parents[1], capture_output=True, text=True
    )
    if found.returncode:
        raise FreeRideError("this is not a git checkout: name the code's commit with --commit")
    return found.stdout.strip()


def merged(results: Path) -> dict[str, Any]:
    return {name: json.loads(path.read_text()) for name in SLICES if (path := results / f"{name}.json").exists()}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--run", nargs="+", choices=["all", *SLICES], default=[])
    parser.add_argument("--only", nargs="+", default=[], metavar="TEXT", help="just the rows whose task or rig has it")
    parser.add_argument("--pairs", type=int, choices=range(2, 1000), metavar="N", default=10, help="pairs of blocks")
    parser.add_argument("--iterations", type=int, choices=range(1, 21), metavar="N", default=6, help="timed in a block")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--commit", help="by default, what git says")
    options = parser.parse_args()
    if "all" in options.run:
        for name in SLICES:
            run_slices([name], options)
    elif options.run:
        run_slices(options.run, options)

    slices = merged(options.results)
    missing = [name for name in SLICES if name not in slices]
    if options.json:
        common.print_json({"slices": slices, "missing": missing})
        return
    rows = [
        [name, row["task"], row["rig"], *result_cells(row), f"{row['gpu_busy_share']:.0%}", (stored | row)["commit"]]
        for name, stored in slices.items()
        for row in stored["rows"]
    ]
    header = ["Slice", "Task", "Rig", "Slowdown (95%)", "Harvest", "Net gain", "GPU busy when free", "Commit"]
    common.print_markdown(header, rows)
    print(f"\nGPUs: {sorted({stored['hardware']['gpu'] for stored in slices.values()})}. Not run: {missing}")


if __name__ == "__main__":
    common.run(main)
