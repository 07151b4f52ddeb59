"""Starts the ranks of a plan, and gives them orders."""

import contextlib
import dataclasses
import json
import os
import select
import statistics
import tempfile
from collections.abc import Sequence
from typing import Any

from freeride.demo.plan import Plan
from freeride.errors import FreeRideError
from freeride.system.processes import Child

ORDER_TIMEOUT_S = 300
UNSERVED_DEVICE = "cpu:9999"  # a stand-in lends nothing
RANK = ("-m", "freeride.demo.rank")


class Pipeline(contextlib.ExitStack):
    """The ranks start at once and load in the background; the first order waits for them."""

    order_timeout_s: float = ORDER_TIMEOUT_S

    def __init__(self, plan: Plan, environment: dict[str, str] | None = None, program: Sequence[str] = RANK) -> None:
        super().__init__()
        self.plan = plan
        directory = self.enter_context(tempfile.TemporaryDirectory(prefix="freeride-"))
        self.ranks: list[Child] = []
        for stage in range(len(plan.devices)):
            arguments = [*program, json.dumps(dataclasses.asdict(plan)), stage, f"{directory}/rendezvous"]
            variables = self._variables_of(stage) | (environment or {})
            self.ranks.append(self.enter_context(Child(arguments, variables, talks=True)))

    def _variables_of(self, stage: int) -> dict[str, str]:
        device, gpu, gpus = self.plan.devices[stage], self.plan.gpu_of(stage), self.plan.gpus
        variables = {
            "RANK": str(stage),
            "WORLD_SIZE": str(len(self.plan.devices)),
            "LOCAL_RANK": str(gpus.index(gpu) if gpu else 0),
            "DS_ACCELERATOR": "cuda" if gpu else "cpu",
            "CUDA_VISIBLE_DEVICES": ",".join(gpus) if gpu else "",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        if device not in gpus:
            variables["FREERIDE_DEVICE"] = device or UNSERVED_DEVICE
        return variables

    def order(self, method: str, **arguments: Any) -> list[Any]:
        """Calls a method of Rank on every rank. Hooks look for their agent in this process's FREERIDE_DIR."""
        self.send(method, **arguments)
        return self.replies()

    def send(self, method: str, **arguments: Any) -> None:
        line = json.dumps([os.environ["FREERIDE_DIR"], method, arguments])
        for rank in self.ranks:
            with contextlib.suppress(BrokenPipeError):
                print(line, file=rank.process.stdin, flush=True)

    def replies(self) -> list[Any]:
        waiting = {rank.process.stdout: stage for stage, rank in enumerate(self.ranks) if rank.process.stdout}
        replies = {}
        while waiting:
            ready = select.select(waiting, [], [], self.order_timeout_s)[0]
            if not ready:
                raise FreeRideError(f"the training made no progress in {self.order_timeout_s} s")
            stage = waiting.pop(ready[0])
            if not (line := ready[0].readline()):
                self.ranks[stage].process.wait()
                self.ranks[stage].require_alive(f"stage {stage} of the training")
            replies[stage] = json.loads(line)
        return [replies[stage] for stage in sorted(replies)]

    def train(self, iterations: int, *, hooked: bool) -> tuple[list[float], list[float]]:
        """Each iteration's seconds, on the first real stage, and its loss."""
        reply = self._train(iterations, hooked=hooked)
        return reply["seconds"], reply["losses"]

    def _train(self, iterations: int, *, hooked: bool) -> Any:
        replies = self.order("train", iterations=iterations, hooked=list(self.plan.real_stages) if hooked else [])
        return replies[min(self.plan.real_stages)]

    def time_parts(self, iterations: int) -> dict[str, float]:
        replies = self.order("time_parts", iterations=iterations)
        real = [replies[stage] for stage in self.plan.real_stages]
        return {name: statistics.fmean(reply[name] for reply in real) for name in real[0]}

    def warm_up(self) -> None:
        self.train(2, hooked=False)
        self.order("freeze_heap")
        if None in self.plan.devices:
            self.order("stand_in", seconds=self.time_parts(5))
