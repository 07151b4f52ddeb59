"""A figure that the data cannot support is not shown as one."""

import random

import pytest

from freeride.agents.policy.budget import Budget
from freeride.bus.iterations import is_lent
from freeride.bus.page import Iteration
from freeride.cli import output, top
from freeride.demo import show

pytestmark = pytest.mark.lane("untimed")

INTERVALS = [
    ((1.79, -17.412, 20.993), False),
    ((0.17, -0.17, 0.51), False),
    ((-0.4, -0.55, -0.25), False),
    ((0.004, -0.002, 0.01), True),
    ((0.9, 0.7, 1.1), True),
]


def slowdown(interval):
    return dict(zip(("slowdown", "slowdown_low", "slowdown_high"), interval, strict=True))


@pytest.mark.parametrize(("interval", "is_shown"), INTERVALS)
def test_status_and_top_call_a_wide_interval_too_noisy(interval, is_shown, capsys):
    unknown = dict.fromkeys(("unhooked", "room_bytes", "stage", "bubble_share", "mean_bubble_ms", "harvest", "watts"))
    unknown |= {"lent": None}
    device = {"id": "cpu:0", "trainer": True, "bubbles": 9, "bubble_s": 1.0, "budget": "", "sharing": "isolated"}
    view = {"paused": False, "window_s": None, "tasks": [], "devices": [device | unknown | slowdown(interval)]}
    output.print_status(view)
    for text in (capsys.readouterr().out, "\n".join(top._lines(view))):
        assert (f"{interval[0]:.1%}" in text, "too noisy" in text) == (is_shown, not is_shown)


@pytest.mark.parametrize(("interval", "is_shown"), INTERVALS)
def test_the_demo_gives_no_net_gain_from_a_wide_interval(interval, is_shown):
    report = {"setup": "", "bubble_share": 0.3, "harvest": 0.5, "side_steps": 9, "net_gain": 0.15 - interval[0]}
    report |= {"losses_identical": True, "top_ranks": {}, "inside_bubbles": None} | slowdown(interval)
    rows = [row for row in show.summary(report) if row.startswith(("Slowdown", "Net gain"))]
    assert [("%" in row, "too noisy" in row) for row in rows] == [(is_shown, not is_shown)] * 2


@pytest.mark.parametrize(
    ("iterations", "noise_s", "verdict"),
    [(5, 0.001, "too few iterations"), (200, 0.3, "too noisy"), (200, 0.001, "no slowdown above the budget found")],
)
def test_the_budget_is_said_to_hold_only_when_the_interval_shows_it(iterations, noise_s, verdict):
    noise, budget = random.Random(0), Budget(0.01)
    for number in range(iterations):
        budget.add(Iteration(number, int(noise.gauss(1, noise_s) * 1e9), is_lent(number, budget.lent_ppm)))
    assert verdict in budget.verdict()
