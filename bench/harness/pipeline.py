"""The demo's pipeline, with ranks that also number their iterations and time their own computations."""

from pathlib import Path

from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan

RANK = str(Path(__file__).resolve().with_name("rank.py"))


class TimedPipeline(Pipeline):
    def __init__(self, plan: Plan, environment: dict[str, str]) -> None:
        super().__init__(plan, environment, [RANK])
        self.last_iterations = range(0)  # the numbers of those that train() ran last

    def train(self, iterations: int, *, hooked: bool) -> tuple[list[float], list[float]]:
        reply = self._train(iterations, hooked=hooked)
        self.last_iterations = range(reply["first_number"], reply["first_number"] + iterations)
        return reply["seconds"], reply["losses"]

    def time_compute(self, iterations: int, *, hooked: bool) -> float:
        """The seconds that the real stages spend on their own work in these iterations."""
        real_stages = list(self.plan.real_stages)
        replies = self.order("time_compute", iterations=iterations, hooked=real_stages if hooked else [])
        return sum(replies[stage] for stage in real_stages)
