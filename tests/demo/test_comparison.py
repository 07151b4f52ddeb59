"""The demo's arithmetic, on iteration times that are given."""

import pytest

from freeride.demo.comparison import Comparison

pytestmark = pytest.mark.lane("untimed")


class SideWork:
    """It finishes ten steps in each block."""

    needs_hooks = True
    done = 0

    def steps(self):
        return self.done

    def resume(self):
        self.done += 10

    def hold(self):
        return 0.0


class Pipeline:
    def __init__(self, shared_s, shared_loss=0.5):
        self._shared_s = iter(shared_s)
        self._shared_loss = shared_loss
        self.were_hooked = []

    def order(self, method):
        pass

    def train(self, iterations, *, hooked):
        self.were_hooked.append(hooked)
        seconds, loss = (next(self._shared_s), self._shared_loss) if hooked else (1.0, 0.5)
        slow_first_s = 100.0
        return [slow_first_s] + [seconds] * (iterations - 1), [loss] * iterations


def three_pairs(pipeline):
    comparison = Comparison(pipeline, [SideWork()], iterations=4)
    for _ in range(3):
        comparison.run_pair()
    return comparison.result(idle_s=0.4, free_step_s=0.1)


def test_the_figures_of_three_pairs():
    pipeline = Pipeline(shared_s=[1.01, 1.02, 1.06])
    result = three_pairs(pipeline)
    assert pipeline.were_hooked == [False, True, True, False, False, True]
    # The rises have a mean of 3% and a standard error of 1.528%. Student's t for two degrees of freedom is 4.303.
    interval = [result[key] for key in ("slowdown_low", "slowdown", "slowdown_high")]
    assert interval == pytest.approx([-0.03572, 0.03, 0.09572], abs=1e-5)
    assert result["median_slowdown"] == pytest.approx(0.02)
    assert result["harvest"] == pytest.approx(0.5)  # 30 steps of 0.1 s, in 15 iterations that idle for 0.4 s
    assert result["net_gain"] == pytest.approx(0.17)
    assert result["losses_identical"] is True


def test_a_loss_that_differs_in_its_last_bit_is_reported():
    result = three_pairs(Pipeline(shared_s=[1.01, 1.02, 1.06], shared_loss=0.5 + 2**-53))
    assert result["losses_identical"] is False
