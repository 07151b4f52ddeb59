"""What a careless task, or the agent's death, costs a training on the GPU, in isolated mode.

Each case trains the same iterations from the same weights, and has its fault in the middle of them. Its cost is the
time that they took beyond their median; bench/harvest.py measures what side work costs all the time. This provokes
a GPU fault in a task's own context, so do not run it where an MPS daemon serves others.

Example: python bench/harm.py
"""

import argparse
import contextlib
import statistics
import time
from typing import Any

import psutil
from harness import careless_tasks, common

from freeride.agents.temporary import private_directory, running_agent
from freeride.bus.page import Page
from freeride.client import Client
from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from freeride.demo.side_work import OWNER
from freeride.errors import FreeRideError
from freeride.system import devices
from freeride.system.paths import Paths
from freeride.system.processes import Child

STAGE = 1
KILL_AGENT = "stays_busy"
CASES = {
    "no fault: starts, takes 4 GiB, exits": "starts_and_exits",
    "allocates without end": "eats_gpu_memory",
    "a 2 s kernel": "runs_a_long_kernel",
    "an illegal access": "makes_an_illegal_access",
    "SIGKILL of the agent, task held at the gate": KILL_AGENT,
}


def _kill_agent_while_held(agent: Child, client: Client, task_id: str) -> dict[str, Any]:
    while (task := client.status(task_id)["tasks"][0])["steps"] < 200:
        time.sleep(0.05)
    process = psutil.Process(task["pid"])
    page = Page(Paths.from_environment().page(task["device"]))
    slot = page.slot(OWNER)
    while page.owner or slot.gpu_mark % 2 or slot.gpu_mark == slot.lane_marks[1]:  # until it waits with work behind it
        time.sleep(0.0005)
    agent.process.kill()
    process.wait(30)
    return {"state": "killed", "reason": None, "attempts": task["attempts"]}


def measure(gpu: str, iterations: int) -> list[dict[str, Any]]:
    rows, client = [], Client()
    with running_agent([gpu]) as agent, Pipeline(Plan.one_gpu_rig(gpu, STAGE)) as pipeline:
        pipeline.warm_up()
        pipeline.order("save")
        while client.status()["devices"][0]["room_bytes"] is None:
            pipeline.train(8, hooked=True)

        def train(task_name: str | None) -> dict[str, Any]:
            pipeline.order("restore")
            pipeline.send("train", iterations=1 + iterations, hooked=[STAGE] if task_name else [])
            task: dict[str, Any] = {"state": None, "reason": None, "attempts": 0}
            if task_name:
                time.sleep(0.3)  # past the first iteration, which is not timed
                task_id = client.submit(f"{careless_tasks.__file__}:{task_name}")
                task = _kill_agent_while_held(agent, client, task_id) if task_name == KILL_AGENT else task
            reply = pipeline.replies()[STAGE]
            if task_name and task_name != KILL_AGENT:
                with contextlib.suppress(TimeoutError):
                    task = client.wait(task_id, timeout=0)[0]
                if task["state"] is None:
                    raise FreeRideError(f"{task_name} outlasted the training: give more --iterations")
            return {key: task[key] for key in ("state", "reason", "attempts")} | {
                key: reply[key] for key in ("seconds", "losses")
            }

        alone = [train(None)]
        runs = {}
        for case, task_name in CASES.items():
            runs[case] = train(task_name)
            common.say(f"{case}: {runs[case]['reason']}; {[round(s * 1000) for s in runs[case]['seconds']]}")
        alone.append(train(None))
    expected = alone[0]["losses"]
    for case, run in {"alone, before": alone[0], **runs, "alone, after": alone[1]}.items():
        seconds, losses = run.pop("seconds")[1:], run.pop("losses")
        median_s = statistics.median(seconds)
        figures_s = {
            "cost_ms": sum(seconds) - median_s * len(seconds),
            "median_ms": median_s,
            "longest_ms": max(seconds),
        }
        figures = {name: value_s * 1000 for name, value_s in figures_s.items()}
        rows.append({"case": case, **run, **figures, "losses_identical": losses == expected})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--iterations", type=int, choices=range(10, 1000), metavar="N", default=40)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    options = parser.parse_args()
    if not (gpus := devices.visible_gpus()):
        raise FreeRideError("no GPU is visible: bench/soak.py throws faults at a training on CPUs")
    with private_directory():
        rows = measure(gpus[0], options.iterations)
    if options.json:
        common.print_json({"rows": rows})
        return
    keys = ("case", "cost_ms", "median_ms", "longest_ms", "losses_identical", "state", "attempts", "reason")
    cells = [[f"{row[key]:.1f}" if key.endswith("_ms") else str(row[key]) for key in keys] for row in rows]
    common.print_markdown(list(keys), cells)
    print(common.hardware())


if __name__ == "__main__":
    common.run(main)
