"""Resume latency and the agent's memory, idle and then with a long queue and a flood of bubbles on eight devices.

The devices are cores, so with fewer than eight it uses as many as there are.

Example: python bench/load.py --json
"""

import os
import time
from typing import Any

import psutil
from harness import common
from latency_cases import peers
from latency_cases.rig import Rig

from freeride.bus.page import Page
from freeride.client import Client
from freeride.errors import FreeRideError
from freeride.store.queue import Store
from freeride.store.records import Request
from freeride.system.paths import Paths
from freeride.system.processes import Child, cpu_seconds

DEVICES = 8
EVENTS_PER_S = 1000
PARTS = 4
TASKS_A_DEVICE = 4


def _resumes(rig: Rig, samples: int) -> dict[str, float]:
    rig.samples_ns.clear()
    rig.repeat(samples, rig.iterative)
    return common.percentiles_us(rig.samples_ns["resume_iterative"])


def _count_tasks(state: str) -> int:
    return sum(task["state"] == state for task in Client().status()["tasks"])


def _loaded_part(rig: Rig, samples: int, pages: list[Page], agent: psutil.Process) -> dict[str, float]:
    def count_bubbles() -> int:
        return sum(page.fields.bubble_count for page in pages)

    bubbles_before, cpu_before_s, start_s = count_bubbles(), cpu_seconds(agent.pid), time.monotonic()
    part = _resumes(rig, samples)
    wall_s = time.monotonic() - start_s
    part["events_per_s"] = (count_bubbles() - bubbles_before) / wall_s
    part["agent_core_share"] = (cpu_seconds(agent.pid) - cpu_before_s) / wall_s
    part["rss_mb"] = agent.memory_info().rss / 1e6
    return part


def measure(tasks: int, samples: int) -> dict[str, Any]:
    *others, measured = sorted(os.sched_getaffinity(0))[-DEVICES:]
    cores = os.sched_getaffinity(0)
    if not others:
        raise FreeRideError("this needs two cores")
    with Rig(measured, [f"cpu:{core}" for core in others]) as rig:
        paths, agent = Paths.from_environment(), psutil.Process(rig.agent.process.pid)
        task = rig.start_task(imperative=False)
        report: dict[str, Any] = {"devices": 1 + len(others), "idle": _resumes(rig, samples)}
        report["idle"]["rss_mb"] = agent.memory_info().rss / 1e6

        os.sched_setaffinity(0, cores)
        for number in range(tasks + TASKS_A_DEVICE * len(others)):  # those beyond `tasks` run
            Store(paths.state).add(Request("sleep", ["sleep", str(10**6 + number)], "/", False), dict(os.environ))
        for core in others:
            rig.enter_context(Child([peers.__file__, "trainer", rig.board_path, core, EVENTS_PER_S / len(others)]))
        while _count_tasks("running") <= TASKS_A_DEVICE * len(others):
            time.sleep(1)
        report["queued"] = _count_tasks("queued")
        os.sched_setaffinity(0, {measured})

        pages = [Page(paths.page(f"cpu:{core}")) for core in (*others, measured)]
        report["loaded"] = [_loaded_part(rig, samples, pages, agent) for _ in range(PARTS)]
        task.steps()  # raises if it has failed
    report["resume_ratio"] = max(part["p50_us"] for part in report["loaded"]) / report["idle"]["p50_us"]
    return report


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--tasks", type=int, choices=range(1, 19_000), metavar="N", default=10_000)
    parser.add_argument("--samples", type=int, choices=range(4, 100_000), metavar="N", default=200)
    options = parser.parse_args()
    hardware = common.hardware()  # before this process is pinned
    report = measure(options.tasks, options.samples)
    if options.json:
        common.print_json({"hardware": hardware, **report})
        return
    keys = ("p50_us", "p99_us", "rss_mb", "events_per_s", "agent_core_share")
    parts = {"idle": report["idle"]} | {f"loaded, part {n}": part for n, part in enumerate(report["loaded"], 1)}
    rows = [[name, *(f"{part[key]:.4g}" if key in part else "" for key in keys)] for name, part in parts.items()]
    common.print_markdown(["", *keys], rows)
    print(f"\n{report['queued']:,} queued tasks, {report['devices']} devices, {hardware}")
    print(f"slowest part / idle: {report['resume_ratio']:.2f} (target: at most 2)")


if __name__ == "__main__":
    common.run(main)
