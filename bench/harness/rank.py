"""One rank of a TimedPipeline: PLAN STAGE RENDEZVOUS_FILE. It takes orders as the demo's ranks do."""

from typing import Any

from freeride.demo import rank
from freeride.demo.engine import DeepSpeedTrainer
from freeride.demo.plan import Plan
from freeride.hooks.patches import Patches


class TimedRank(rank.Rank):
    def __init__(self, plan: Plan, stage: int) -> None:
        super().__init__(plan, stage, DeepSpeedTrainer(plan, stage))
        self._iterations_done = 0

    def train(self, iterations: int, hooked: list[int]) -> dict[str, Any]:
        first_number = self._iterations_done
        self._iterations_done += iterations
        return super().train(iterations, hooked) | {"first_number": first_number}

    def time_compute(self, iterations: int, hooked: list[int]) -> float:
        """The seconds that this stage spends on its own work in these iterations."""
        stopwatch, patches = rank.Stopwatch(self._read_device_clock), Patches()
        self._trainer.wrap_compute(patches, stopwatch.wrap)
        self.train(iterations, hooked)
        patches.undo()
        self._synchronise()
        return sum(map(sum, stopwatch.seconds().values()))


if __name__ == "__main__":
    rank.main(TimedRank)
