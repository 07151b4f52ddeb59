"""What a careless task, or the agent's death, costs a training on the GPU, in isolated mode.

Each case trains the same iterations from the same weights, and has its fault in the middle of them. Its cost is the
time that they took beyond their median; bench/harvest.py measures what side work costs all the time. This provokes
a GPU fault in a task's own context, so do not run it where an MPS daemon serves others.

Example: python bench/harm.py
"""

import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import psutil
from harness import careless_tasks, common

from freeride.agents.temporary import private_directory, running_agent
from freeride.bus import native
from freeride.bus.page import Page
from freeride.client import Client
from freeride.demo.comparison import UNTIMED
from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from freeride.demo.side_work import OWNER, has_work_queued
from freeride.errors import FreeRideError
from freeride.system import devices
from freeride.system.paths import Paths
from freeride.system.processes import Child

STAGE = 1
MARK_WAITING = 1  # FR_MARK_WAITING in native/page/page.h
HELD_TIMEOUT_S = 30
KILL_AGENT = "stays_busy"
CASES = {
    "no fault: starts, takes 4 GiB, exits": "starts_and_exits",
    "allocates without end": "eats_gpu_memory",
    "a 2 s kernel": "runs_a_long_kernel",
    "an illegal access": "makes_an_illegal_access",
    "SIGKILL of the agent, task held at the gate": KILL_AGENT,
}


class Run(NamedTuple):
    seconds: list[float]  # of each timed iteration
    losses: list[float]
    task: Mapping[str, Any]  # its status


def _is_held_with_work_queued(page: Page) -> bool:
    slot = page.slot(OWNER)
    kinds = {lane.reached % 2**native.MARK_KIND_BITS for lane in slot.lanes[: slot.lane_count + 1] if lane.pid}
    return page.owner == native.NOBODY and MARK_WAITING in kinds and has_work_queued(slot)


def _kill_agent_while_held(agent: Child, client: Client, task_id: str) -> dict[str, Any]:
    while (task := client.status(task_id)["tasks"][0])["steps"] < 200:
        time.sleep(0.05)
    process = psutil.Process(task["pid"])
    page = Page(Paths.from_environment().page(task["device"]))
    common.wait_until(
        lambda: _is_held_with_work_queued(page),
        lambda: "the task to be held at the gate",
        every_s=0.0005,
        patience_s=HELD_TIMEOUT_S,
    )
    agent.process.kill()
    process.wait(30)
    return {"state": "killed", "reason": None, "attempts": task["attempts"]}


def _train_alone(pipeline: Pipeline, iterations: int) -> Run:
    pipeline.order("restore")
    seconds, losses = pipeline.train(UNTIMED + iterations, hooked=False)
    return Run(seconds[UNTIMED:], losses, {"state": None, "reason": None, "attempts": 0})


def _train_beside(task_name: str, pipeline: Pipeline, agent: Child, client: Client, iterations: int) -> Run:
    pipeline.order("restore")
    pipeline.send("train", iterations=UNTIMED + iterations, hooked=[STAGE])
    time.sleep(0.3)  # past the first iteration, which is not timed
    task_id = client.submit(f"{careless_tasks.__file__}:{task_name}")
    if task_name == KILL_AGENT:
        task = _kill_agent_while_held(agent, client, task_id)
        reply = pipeline.replies()[STAGE]
    else:
        reply = pipeline.replies()[STAGE]
        try:
            (task,) = client.wait(task_id, timeout=0)
        except TimeoutError:
            raise FreeRideError(f"{task_name} outlasted the training: give more --iterations") from None
    return Run(reply["seconds"][UNTIMED:], reply["losses"], task)


def _row(case: str, run: Run, expected_losses: list[float]) -> dict[str, Any]:
    median_s = statistics.median(run.seconds)
    return {
        "case": case,
        **{key: run.task[key] for key in ("state", "reason", "attempts")},
        "cost_ms": (sum(run.seconds) - median_s * len(run.seconds)) * 1000,
        "median_ms": median_s * 1000,
        "longest_ms": max(run.seconds) * 1000,
        "losses_identical": run.losses == expected_losses,
    }


def measure(gpu: str, iterations: int) -> list[dict[str, Any]]:
    client = Client()
    with running_agent([gpu]) as agent, Pipeline(Plan.one_gpu_rig(gpu, STAGE)) as pipeline:
        pipeline.warm_up()
        pipeline.order("save")
        while client.status()["devices"][0]["room_bytes"] is None:
            pipeline.train(8, hooked=True)
        runs = {"alone, before": _train_alone(pipeline, iterations)}
        for case, task_name in CASES.items():
            run = _train_beside(task_name, pipeline, agent, client, iterations)
            runs[case] = run
            common.say(f"{case}: {run.task['reason']}; {[round(seconds * 1000) for seconds in run.seconds]}")
        runs["alone, after"] = _train_alone(pipeline, iterations)
    return [_row(case, run, runs["alone, before"].losses) for case, run in runs.items()]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--iterations", type=int, choices=range(10, 1000), metavar="N", default=40)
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
