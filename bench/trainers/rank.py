"""A rank of the demo's kind, with another framework, transport or timing: KIND PLAN STAGE RENDEZVOUS_FILE."""

import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from freeride.bus.paths import Paths
from freeride.demo import rank
from freeride.demo.engine import DeepSpeedTrainer, Trainer
from freeride.demo.plan import Plan
from freeride.hooks.forecast import Forecast, Site
from freeride.hooks.lender import Lender
from freeride.hooks.lender import _lenders as lenders
from freeride.hooks.link import Link
from freeride.hooks.patches import Patches
from freeride.hooks.stream_waits import StreamWait
from freeride.hooks.waits import Wait
from freeride.hooks.watcher import watcher

sys.path.append(str(Path(__file__).parent))

SPREAD = 0.5
STRAGGLER_FACTOR, STRAGGLER_CHANCE = 3, 0.01
PADDING_WIDTH = 1536
PROFILED_ITERATIONS = 4


class BenchRank(rank.Rank):
    def __init__(self, plan: Plan, stage: int, trainer: Trainer) -> None:
        super().__init__(plan, stage, trainer)
        self._draws: random.Random | None = None
        self._saved_draws: Any = None
        self._handicap = Patches()
        self._stretch = 1.0

    def idle(self, seconds: float) -> None:
        """One long wait, in which tasks can start."""
        if self._device:
            lender = Lender(Paths.from_environment(), self._device)
            lender.acquire()
            lender.begin("start-up")
            time.sleep(seconds)
            lender.end()
            lender.release()

    def stretch(self, factor: float) -> None:
        self._stretch = factor

    def pad(self, seconds: dict[str, float]) -> None:
        """`seconds` are the model's own times. Where more is asked for, the real stage adds matrix products."""
        if self._device is None:
            return
        matrix = torch.ones(2 * [PADDING_WIDTH if self._on_gpu else 256], device="cuda" if self._on_gpu else "cpu")
        product = torch.empty_like(matrix)

        def multiply(times: int) -> None:
            for _ in range(times):
                torch.mm(matrix, matrix, out=product)

        stopwatch = rank.Stopwatch(self._read_device_clock)
        for _ in range(5):
            stopwatch.wrap("", multiply)(20)
        self._synchronise()
        product_s = statistics.median(stopwatch.seconds()[""]) / 20

        def padded(label: str, call: Callable[..., Any]) -> Callable[..., Any]:
            def pad(*args: Any, **kwargs: Any) -> Any:
                result = call(*args, **kwargs)
                multiply(round((self._drawn_s(label, seconds[label]) - seconds[label]) / product_s))
                return result

            return pad

        self._trainer.wrap_compute(Patches(), padded)

    def time_parts(self, iterations: int, seed: int = 0) -> dict[str, float]:
        if not seed:
            return super().time_parts(iterations)
        self.seed(seed)
        return self._time_parts_now(iterations)

    def forget(self) -> None:
        """Each row learns its forecasts anew. And all ranks count the same batches again, whoever was hooked last."""
        for lender in lenders.values():
            lender._sites.clear()
        watcher._listen_until_batch = 0
        watcher._batch += 10**6 - watcher._batch % 10**6

    def listens(self) -> bool:
        return watcher._listens

    def seed(self, seed: int) -> None:
        self._draws = random.Random(f"{seed} {self._stage}")

    def _drawn_s(self, label: str, usual_s: float) -> float:
        if label == "update":
            return usual_s
        if self._draws is None:
            return usual_s * self._stretch
        factor = self._draws.uniform(1 - SPREAD, 1 + SPREAD)
        return usual_s * self._stretch * (STRAGGLER_FACTOR if self._draws.random() < STRAGGLER_CHANCE else factor)

    def save(self) -> None:
        """Both blocks of a pair get the same times."""
        super().save()
        self._saved_draws = self._draws and self._draws.getstate()

    def restore(self) -> None:
        super().restore()
        if self._draws:
            self._draws.setstate(self._saved_draws)

    def handicap(self, kind: str | None) -> None:
        self._handicap.undo()
        if kind == "no late posting":
            self._handicap.set(StreamWait, "plan_late_post", lambda *_: None)
        elif kind == "fixed profile":
            self._use_a_fixed_profile()

    def _use_a_fixed_profile(self) -> None:
        """The paper's rule: each wait is lent for the least time that it took in a profile, and no longer.

        The profile is of the mean times. In one of drawn times, the least would be next to nothing.
        """
        lengths_ns: dict[Hashable, list[int]] = defaultdict(list)
        patches, offer = self._handicap, Link.offer
        patches.set(self, "_draws", None)
        self.train(1, [])
        patches.set(Site, "record", lambda site, length_ns, *_: lengths_ns[site].append(length_ns))
        patches.set(Site, "is_short", False)
        self.train(PROFILED_ITERATIONS, [self._stage] if self._device else [])
        patches.undo()

        def offer_once(link: Link, forecast_ns: int, *_: int) -> None:
            offer(link, forecast_ns, 0, 10**12, False)  # no lease follows the forecast

        patches.set(Site, "forecast", lambda site, *_: Forecast(min(lengths_ns[site], default=0)))
        patches.set(Wait, "has_stalled", lambda _: False)
        patches.set(Link, "offer", offer_once)


def _make(plan: Plan, stage: int) -> BenchRank:
    kind = sys.argv[1]
    if kind.endswith("spinning"):
        import spinning
        from deepspeed.runtime.pipe import p2p

        unstaged = p2p.send, p2p.recv
        trainer = DeepSpeedTrainer(plan, stage)
        p2p.send, p2p.recv = unstaged
        spinning.install(plan.devices[stage] in plan.gpus)
        return BenchRank(plan, stage, trainer)
    if kind in ("torch", "megatron"):
        import frameworks

        trainer = (frameworks.TorchTrainer if kind == "torch" else frameworks.MegatronTrainer)(plan, stage)
        return BenchRank(plan, stage, trainer)
    return BenchRank(plan, stage, DeepSpeedTrainer(plan, stage))


if __name__ == "__main__":
    rank.main(_make)
