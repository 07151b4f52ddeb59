"""The demo's comparison, with the further figures that the benchmarks report."""

from collections.abc import Sequence

from freeride.bus.iterations import is_control
from freeride.demo import comparison
from freeride.demo.side_work import SideWork
from harness.pipeline import TimedPipeline


class Comparison(comparison.Comparison):
    _pipeline: TimedPipeline

    def __init__(self, pipeline: TimedPipeline, side_work: Sequence[SideWork], iterations: int) -> None:
        super().__init__(pipeline, side_work, iterations)
        self.steps_by_pair: list[int] = []
        self.control_iterations = 0  # among those with hooks, where the slowdown budget lends nothing

    @property
    def steps(self) -> range:
        """Those that the side work took in the pairs."""
        return range(self._steps_before, self._steps_before + self.side_steps)

    def run_pair(self) -> None:
        steps_before = self.side_steps
        super().run_pair()
        self.steps_by_pair.append(self.side_steps - steps_before)

    def _train(self, iterations: int, *, hooked: bool) -> tuple[list[float], list[float]]:
        seconds_and_losses = super()._train(iterations, hooked=hooked)
        if hooked:
            self.control_iterations += sum(map(is_control, self._pipeline.last_iterations))
        return seconds_and_losses

    def compute_slowdown(self, iterations: int) -> float:
        """How much longer the real stages' own work takes. Stand-ins, which never slow down, hide some of that."""
        self._pipeline.order("save")
        self._pipeline.order("restore")
        alone_s = self._pipeline.time_compute(iterations, hooked=False)
        self._pipeline.order("restore")
        shared_s = self._pipeline.time_compute(iterations, hooked=True)
        for work in self._side_work:
            work.hold()
        return shared_s / alone_s - 1
