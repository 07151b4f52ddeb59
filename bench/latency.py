"""What the hooks cost, and how soon a task starts and stops, beside bare ZeroMQ and futex hops in the same run.

Every sample has 10 ms of compute before it and a 20 ms bubble around it, so caches are as cold as in training.

Example: python bench/latency.py --json
"""

import contextlib
import os
import time
from typing import Any

import psutil
from harness import common
from latency_cases.rig import Rig

from freeride.system.processes import cpu_seconds

IDLE_WATCH_S = 5.0


def idle_agent(pid: int) -> dict[str, float]:
    before_s = cpu_seconds(pid)
    time.sleep(IDLE_WATCH_S)
    core_share = (cpu_seconds(pid) - before_s) / IDLE_WATCH_S
    return {"core_share": round(core_share, 5), "rss_mb": round(psutil.Process(pid).memory_info().rss / 1e6, 1)}


def measure(count: int) -> dict[str, Any]:
    with Rig(max(os.sched_getaffinity(0))) as rig:
        rig.samples_ns.clear()
        with contextlib.closing(rig.start_task(imperative=False)):
            rig.repeat(count, rig.iterative, rig.raw_hops)  # in turn, so that noise falls on both alike
        with contextlib.closing(rig.start_task(imperative=True)) as task:
            process = psutil.Process(task.status()["pid"])
            rig.repeat(count // 2, lambda: rig.imperative(process))
        report: dict[str, Any] = {name: common.percentiles_us(samples) for name, samples in rig.samples_ns.items()}
        report["idle_agent"] = idle_agent(rig.agent.process.pid)
    p50 = {name: figures.get("p50_us") for name, figures in report.items()}
    report["hook_ratio"] = round(p50["hook"] / p50["raw_publish"], 2)
    report["resume_ratio"] = round(p50["resume_iterative"] / (p50["raw_zmq"] + p50["raw_futex"]), 2)
    return report


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--samples", type=int, choices=range(4, 100_000), metavar="N", default=200)
    options = parser.parse_args()
    hardware = common.hardware()  # before this process is pinned
    report = measure(options.samples)
    if options.json:
        common.print_json({"hardware": hardware, **report})
        return
    timed = {name: figures for name, figures in report.items() if isinstance(figures, dict) and "p50_us" in figures}
    rows = [[name, f"{figures['p50_us']:.0f}", f"{figures['p99_us']:.0f}"] for name, figures in timed.items()]
    common.print_markdown(["", "p50, µs", "p99, µs"], rows)
    print(f"\nhook / raw_publish: {report['hook_ratio']} (target: at most 1.5)")
    print(f"resume_iterative / (raw_zmq + raw_futex): {report['resume_ratio']} (target: at most 1.5)")
    print(f"idle agent: {report['idle_agent']['core_share']:.2%} of a core, {report['idle_agent']['rss_mb']} MB")
    print(hardware)


if __name__ == "__main__":
    common.run(main)
