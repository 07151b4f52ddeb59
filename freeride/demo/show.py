"""`freeride demo`."""

import csv
import itertools
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from freeride.agents.temporary import private_directory, running_agent
from freeride.demo.comparison import Comparison
from freeride.demo.interrupts import interruptible
from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from freeride.demo.side_work import ENDLESS, WARM_STEPS, StepFile, Submitted, Uncontrolled, rmat_edges
from freeride.errors import FreeRideError
from freeride.report import accounts
from freeride.store.records import FINAL_STATES
from freeride.system import devices
from freeride.tasks import kernels
from freeride.tasks.files import checks

MOST_CORES = 4
MIN_PAIRS = 4
COMPARE_S = {"cpu": 45, "cuda": 30}
BLOCK_ITERATIONS = {"cpu": 3, "cuda": 8}
GRAPH_SCALE = {"cpu": 15, "cuda": 20}


def run(backend: str | None, graph: Path | None) -> dict[str, Any]:
    backend = str(backend or ("cuda" if devices.visible_gpus() else "cpu"))
    if graph is not None:
        checks.require_file(graph, checks.MAX_TEXT_BYTES)
    plan = _plan(backend)
    checks.require_modules("demo", "torch", "deepspeed", "scipy", "pyarrow", "xopen")
    if backend == "cuda":
        kernels.require_cupy()

    real_devices = list(plan.real_stages.values())
    with interruptible(), private_directory() as directory, running_agent(real_devices), Pipeline(plan) as pipeline:
        _say(f"Starting an agent and DeepSpeed: {_describe(plan)}")
        if graph is None:
            graph = directory / "graph.npy"
            np.save(graph, rmat_edges(GRAPH_SCALE[backend]))
        pipeline.warm_up()
        _say("Ranking the graph in the training's bubbles")
        top_ranks = _rank_in_bubbles(pipeline, graph, directory / "ranks.csv")
        report = _compare(pipeline, backend, ["pagerank", str(graph), "--out", str(directory / "unused.csv")])
    return {"backend": backend, "setup": _describe(plan), **report, "top_ranks": top_ranks}


def _plan(backend: str) -> Plan:
    if backend == "cpu":
        cores = sorted(os.sched_getaffinity(0))[:MOST_CORES]
        checks.require(len(cores) > 1, "the demo needs two cores, one for each stage")
        return Plan.on_cores([f"cpu:{core}" for core in cores])
    gpus = devices.visible_gpus()
    checks.require(bool(gpus), "no GPU is visible: use --backend cpu")
    return Plan.on_gpus(gpus) if len(gpus) > 1 else Plan.one_gpu_rig(gpus[0], real_stage=1)


def _describe(plan: Plan) -> str:
    stages = len(plan.devices)
    if not plan.gpus:
        return f"{stages} stages, a CPU core each"
    name = devices.gpu_name(plan.gpus[0])
    if plan.uses_nccl:
        return f"{stages} stages, one {name} each, over NCCL"
    return f"the one-GPU rig, with one real stage on {name} and {stages - 1} stand-ins"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _rank_in_bubbles(pipeline: Pipeline, graph: Path, out: Path) -> dict[str, float]:
    task = Submitted("pagerank", graph, "--out", out)
    while (status := task.status())["state"] not in FINAL_STATES:
        pipeline.train(3, hooked=True)
    if status["state"] != "done":
        raise FreeRideError(status["reason"])
    with out.open(errors="replace", newline="") as file:
        return {vertex: float(rank) for vertex, rank in itertools.islice(csv.reader(file), 1, 4)}


def _compare(pipeline: Pipeline, backend: str, task: list[str]) -> dict[str, Any]:
    task = [*task, "--iterations", ENDLESS]
    real_devices = list(pipeline.plan.real_stages.values())
    iterations = BLOCK_ITERATIONS[backend]
    _say("Starting PageRank on every stage, and timing it on the free device")
    counter = StepFile()
    with Uncontrolled(real_devices[0], counter.arguments(real_devices[0], task), counter.read) as free:
        side_work = [Submitted(*task, device=device) for device in real_devices]
        free.warm_up()
        while min(work.steps() for work in side_work) < WARM_STEPS:
            pipeline.train(3, hooked=True)

        idles_s = []
        comparison = Comparison(pipeline, side_work, iterations)
        start_s = time.monotonic()
        while len(comparison.alone_s) < MIN_PAIRS or time.monotonic() - start_s < COMPARE_S[backend]:
            comparison.run_pair()
            free.time_steps(0.1)
            idles_s.append(pipeline.time_parts(2)["idle"])
            progress = min(1, (time.monotonic() - start_s) / COMPARE_S[backend])
            _say(
                f"  {progress:4.0%}  loss {comparison.losses[-1]:.3f}"
                f"  iteration {comparison.alone_s[-1] * 1000:.0f} ms alone, {comparison.shared_s[-1] * 1000:.0f} ms"
                f" with side tasks  {comparison.side_steps:,} side steps"
            )
        report: dict[str, Any] = comparison.result(statistics.fmean(idles_s), free.step_s)
    report["inside_bubbles"] = None
    if backend == "cpu":
        pids = {device: work.status()["pid"] for device, work in zip(real_devices, side_work, strict=True)}
        report["inside_bubbles"] = min(pipeline.order("share_inside_waits", iterations=2 * iterations, pids=pids))
    return report


def summary(report: dict[str, Any]) -> list[str]:
    interval = f"95% interval {report['slowdown_low']:+.2%} to {report['slowdown_high']:+.2%}"
    rows = {
        "Set-up": report["setup"],
        "Bubble share": f"{report['bubble_share']:.1%} of the training's time is idle",
        "Slowdown": f"{report['slowdown']:+.2%} ({interval})",
        "Harvest": f"{report['harvest']:.1%} of the idle time became work ({report['side_steps']:,} PageRank steps)",
        "Net gain": f"{report['net_gain']:.1%} of each device",
        "Losses": "identical, bit for bit" if report["losses_identical"] else "DIFFERENT",
        "Top ranks": ", ".join(f"{vertex} ({rank:.7f})" for vertex, rank in report["top_ranks"].items()),
    }
    if accounts.is_too_noisy(report):
        rows["Slowdown"] = "too noisy to tell: the iterations' times varied too much; try again on an idle machine"
        rows["Net gain"] = "too noisy to tell, since it depends on the slowdown"
    if report["inside_bubbles"] is not None:
        rows["Inside bubbles"] = f"{report['inside_bubbles']:.1%} of the side task's CPU time"
    return ["", *(f"{label:16}{text}" for label, text in rows.items())]
