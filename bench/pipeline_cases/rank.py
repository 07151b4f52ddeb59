"""A rank of the rig for pipelines.py: FRAMEWORK PLAN STAGE RENDEZVOUS_FILE. It takes orders as the demo's ranks do."""

import hashlib
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))  # a child starts with -P

import torch
from harness.lending import long_wait

import freeride
from freeride.demo import rank
from freeride.demo.engine import DeepSpeedTrainer, Trainer
from freeride.demo.plan import Plan
from freeride.hooks.lender import lender_for
from freeride.hooks.patches import Patches
from freeride.hooks.peers.notifications import Peers
from freeride.hooks.waits import Sites
from freeride.hooks.watcher import watcher
from freeride.system.paths import Paths, make_private
from pipeline_cases import frameworks, script
from pipeline_cases.board import Board
from pipeline_cases.pipeline import SharedGpuPlan
from pipeline_cases.real_stage import RealStage
from pipeline_cases.stand_in import StandIn

SPREAD = 0.5
STRAGGLER_FACTOR, STRAGGLER_CHANCE = 3, 0.01
TRAINERS = {"deepspeed": DeepSpeedTrainer, "torch": frameworks.TorchTrainer, "megatron": frameworks.MegatronTrainer}


class Padding:
    """Matrix products, by which the real stage's computations are made as long as a case asks."""

    def __init__(self, on_gpu: bool, read_clock: Callable[[], Any]) -> None:
        self._products: list[tuple[float, torch.Tensor, torch.Tensor]] = []
        for width in (4096, 1536) if on_gpu else (256,):
            matrix = torch.rand(width, width, device="cuda" if on_gpu else "cpu")
            stopwatch, product = rank.Stopwatch(read_clock), torch.empty_like(matrix)
            for _ in range(20):
                stopwatch.wrap("", torch.mm)(matrix, matrix, out=product)
            product.sum().item()
            self._products.append((statistics.median(stopwatch.seconds()[""]), matrix, product))

    def add(self, seconds: float) -> None:
        for length_s, matrix, product in self._products:
            times, seconds = divmod(max(0.0, seconds), length_s)
            for _ in range(int(times)):
                torch.mm(matrix, matrix, out=product)


class BenchRank(rank.Rank):
    def __init__(self, plan: Plan, stage: int, trainer: Trainer) -> None:
        super().__init__(plan, stage, trainer)
        (self._real_rank,) = plan.real_stages
        job = Path(sys.argv[-1]).parent.name
        self._board = Board(f"{Paths.from_environment().live}/board-{job}", len(plan.devices))
        self._steps: list[script.Step] = []
        self._seconds: dict[str, float] = {}
        self._own_seconds = dict.fromkeys(("forward", "backward", "update"), 0.0)
        self._draws: random.Random | None = None
        self._sites: dict[str, Sites] = defaultdict(Sites)
        self._patches = Patches()
        self._hooks: Any = None
        # Blocks with notifications are numbered on from each other, as in a job that has them all the time.
        self._batch_counts = {True: 0, False: 10**6}
        # Whichever agent is lent to, the ranks find each other in one place.
        self._lender = lender_for(self._device) if self._device else None
        self._peers = Peers(Paths.from_environment(), stage, self._lender.hear if self._lender else lambda: None)
        watcher._peers[self._lender] = self._peers

    def record(self) -> list[Any]:
        with script.recording(self._trainer) as self._steps:
            self.train(1, [])
        return [step.describe() for step in self._steps if isinstance(step, script.Post)]

    def learn_the_scripts(self, described: list[Any]) -> None:
        posts = [step for step in self._steps if isinstance(step, script.Post)]
        counts = [len(its_posts) for its_posts in described]
        script.match(posts, described)
        if self._device:
            self._real_stage = RealStage(posts, self._board, counts, on_gpu=self._on_gpu)
            self._padding = Padding(self._on_gpu, self._read_device_clock)
        else:
            self._stand_in = StandIn(self._steps, self._board, self._real_rank, counts)

    def set_own_seconds(self, seconds: dict[str, float]) -> None:
        """What the real stage's model takes with no padding."""
        self._own_seconds = seconds

    def start_afresh(self) -> None:
        """For a run in which every rank is hooked. Its batch numbers and forecasts must meet no others."""
        if self._lender:
            self._lender._sites = Sites()
        self._batch_counts[True] += 10
        watcher._batch.number = self._batch_counts[True] - 10

    def lend_to(self, directory: str) -> None:
        if self._lender:
            self._lender.paths = Paths.from_environment({"FREERIDE_DIR": directory})

    def idle(self, seconds: float) -> None:
        if self._lender:
            with long_wait(self._lender.device, self._lender.paths):
                time.sleep(seconds)

    def prepare(
        self, iterations: int, seconds: dict[str, float], seed: int | None, spins: bool, forecasts: str | None
    ) -> None:
        """For one block. The hooks are attached if `forecasts` names the set of forecasts that they are to use."""
        self._seconds = self._own_seconds | seconds
        self._draws = None if seed is None else random.Random(f"{seed} {self._stage}")
        if not self._lender:
            self._stand_in.prepare(iterations, makes_calls=not spins)
        else:
            self.restore()
            self._real_stage.spins = spins
            self._stopwatch = rank.Stopwatch(self._read_device_clock)
            script.intercept(self._patches, self._real_stage.post, self._real_stage.wait)
            self._trainer.wrap_compute(self._patches, self._padded)
            self._trainer.wrap_compute(self._patches, self._stopwatch.wrap)
            self._trainer.wrap_waits(self._patches, self._stopwatch.wrap)
        if self._lender and forecasts:
            self._lender._sites = self._sites[forecasts]
            self._hooks = freeride.attach(self._trainer.engine)
            self._lender.acquire()  # under Megatron-Core the hooks would only do so in the first batch
            if self._on_gpu:
                self._lender.follow(0)
        self._synchronise()

    def replay(self, iterations: int, notifies: bool) -> dict[str, Any] | None:
        self._board.start_together(self._stage)
        watcher._batch.number = self._batch_counts[notifies]
        first_batch = self._batch_counts[notifies] + 1
        self._batch_counts[notifies] += iterations
        if not self._lender:
            for batch in range(first_batch, first_batch + iterations):
                self._stand_in.replay(self._drawn_s, self._peers if notifies else None, batch)
            self._stand_in.finish()
            self._synchronise()
            return None
        seconds = self.train(iterations, [])["seconds"]
        if hooks := self._hooks:
            if not hooks.active:
                raise RuntimeError(f"the hooks are off: {hooks.reason}")
            self._hooks = None
            hooks.detach()
            self._lender.release()
        self._patches.undo()
        self._synchronise()
        timed = self._stopwatch.seconds()
        idle_s = sum(timed.pop("wait"))
        return {
            "seconds": sum(seconds),
            "idle_s": idle_s,
            "compute_s": sum(map(sum, timed.values())),
            "parts_s": {label: statistics.median(lengths_s) for label, lengths_s in timed.items()},
            "weights": self._digest(),
        }

    def _digest(self) -> str:
        """Of the weights and the optimizer's state, by the sums of their bits."""
        sums = [int(tensor.view(torch.int32).sum()) for tensor in self._state() if tensor.dim()]
        return hashlib.sha256(str(sums).encode()).hexdigest()[:16]

    def _padded(self, label: str, run: Callable[..., Any]) -> Callable[..., Any]:
        def padded(*args: Any, **kwargs: Any) -> Any:
            result = run(*args, **kwargs)
            self._padding.add(self._drawn_s(label) - self._own_seconds[label])
            return result

        return padded

    def _drawn_s(self, label: str) -> float:
        if self._draws is None or label == "update":
            return self._seconds[label]
        factor = self._draws.uniform(1 - SPREAD, 1 + SPREAD)
        return self._seconds[label] * (STRAGGLER_FACTOR if self._draws.random() < STRAGGLER_CHANCE else factor)


def _make(plan: Plan, stage: int) -> BenchRank:
    make_private(Paths.from_environment().live)
    return BenchRank(plan, stage, TRAINERS[sys.argv[1]](plan, stage))


if __name__ == "__main__":
    rank.main(_make, SharedGpuPlan)
