"""Starts the ranks of a plan, and gives them orders."""

import contextlib
import dataclasses
import json
import os
import select
import statistics
import tempfile
from typing import Any

from freeride.demo.plan import Plan
from freeride.demo.processes import Child
from freeride.errors import FreeRideError

ORDER_TIMEOUT_S = 300


class Pipeline(contextlib.ExitStack):
    """The ranks start at once and load in the background; the first order waits for them."""

    def __init__(self, plan: Plan, environment: dict[str, str] | None = None) -> None:
        super().__init__()
        self.plan = plan
        self.last_iterations = range(0)
        rendezvous_file = f"{self.enter_context(tempfile.TemporaryDirectory(prefix='freeride-'))}/rendezvous"
        self.ranks: list[Child] = [
            self.enter_context(
                Child(
                    ["-m", "freeride.demo.rank", json.dumps(dataclasses.asdict(plan)), stage, rendezvous_file],
                    _rank_environment(plan, stage) | (environment or {}),
                    talks=True,
                )
            )
            for stage in range(len(plan.devices))
        ]

    def order(self, method: str, **arguments: Any) -> list[Any]:
        """Calls a method of Rank on every rank. Hooks look for their agent in this process's FREERIDE_DIR."""
        self.send(method, **arguments)
        return self.replies()

    def send(self, method: str, **arguments: Any) -> None:
        for rank in self.ranks:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([os.environ["FREERIDE_DIR"], method, arguments]), file=rank.process.stdin, flush=True)

    def replies(self) -> list[Any]:
        waiting = {rank.process.stdout: stage for stage, rank in enumerate(self.ranks) if rank.process.stdout}
        replies = {}
        while waiting:
            ready = select.select(waiting, [], [], ORDER_TIMEOUT_S)[0]
            if not ready:
                raise FreeRideError(f"the training made no progress in {ORDER_TIMEOUT_S} s")
            stage = waiting.pop(ready[0])
            if not (line := ready[0].readline()):
                self.ranks[stage].process.wait()
                self.ranks[stage].require_alive(f"stage {stage} of the training")
            replies[stage] = json.loads(line)
        return [replies[stage] for stage in sorted(replies)]

    def train(self, iterations: int, *, hooked: bool) -> tuple[list[float], list[float]]:
        """Each iteration's seconds, on the first real stage, and its loss."""
        stages = list(self.plan.real_stages)
        reply = self.order("train", iterations=iterations, hooked=stages if hooked else [])[stages[0]]
        self.last_iterations = range(reply["first_number"], reply["first_number"] + iterations)
        return reply["seconds"], reply["losses"]

    def time_parts(self, iterations: int) -> dict[str, float]:
        replies = self.order("time_parts", iterations=iterations)
        real = [replies[stage] for stage in self.plan.real_stages]
        return {name: statistics.fmean(reply[name] for reply in real) for name in real[0]}

    def warm_up(self) -> None:
        self.train(2, hooked=False)
        self.order("freeze_heap")
        if None in self.plan.devices:
            self.order("stand_in", seconds=self.time_parts(5))


def _rank_environment(plan: Plan, stage: int) -> dict[str, str]:
    device, gpus = plan.devices[stage], list(dict.fromkeys(plan.gpus))
    environment = {
        "RANK": str(stage),
        "WORLD_SIZE": str(len(plan.devices)),
        "LOCAL_RANK": str(gpus.index(device) if device in gpus else 0),
        "DS_ACCELERATOR": "cuda" if device in gpus else "cpu",
        "CUDA_VISIBLE_DEVICES": ",".join(gpus) if device in gpus else "",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    if device and device not in gpus:
        environment["FREERIDE_DEVICE"] = device
    if len(gpus) < len(plan.gpus):  # NCCL accepts ranks on one GPU if they seem to be on different hosts
        environment |= {"NCCL_HOSTID": f"stage{stage}", "NCCL_IB_DISABLE": "1"}
    return environment
