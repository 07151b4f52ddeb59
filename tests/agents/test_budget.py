"""The slowdown budget: on drawn iteration times, and across two real agents."""

import random
import statistics
from pathlib import Path

import pytest

from freeride.agents.policy.budget import Budget
from freeride.agents.temporary import running_agent
from freeride.bus.iterations import MOST_LENT_PPM, is_control, is_lent
from freeride.bus.page import Iteration
from freeride.client import Client
from freeride.system.processes import Child
from tests.helpers import CORE, PROGRAMS, eventually, task_status, trainer

pytestmark = pytest.mark.lane("untimed")


def train(budgets, numbers, length):
    """`length` gives an iteration's seconds from its number and from which of the budgets lent it."""
    lengths_s = []
    for number in numbers:
        lent = [is_lent(number, budget.lent_ppm) for budget in budgets]
        lengths_s.append(length(number, lent))
        for budget, was_lent in zip(budgets, lent, strict=True):
            budget.add(Iteration(number, int(lengths_s[-1] * 1e9), was_lent))
    return lengths_s


def test_controls_fall_evenly_on_every_phase_of_a_period():
    controls = [number for number in range(100_000) if is_control(number)]
    assert len(controls) == pytest.approx(1120, abs=3)
    for period in (2, 10, 50):
        assert sum(number % period == 0 for number in controls) == pytest.approx(1120 / period, rel=0.15)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("harm", [0.03, 0.5])
def test_one_stages_harm_is_held_to_the_budget_and_lending_returns_when_it_ends(seed, harm):
    noise, budgets = random.Random(seed), [Budget(0.01), Budget(0.01)]
    lengths_s = train(budgets, range(5000), lambda _, lent: noise.gauss(1, 0.005) + harm * lent[1])
    assert 0.002 < statistics.fmean(lengths_s[200:]) - 1 < 0.01
    train(budgets, range(5000, 8000), lambda *_: noise.gauss(1, 0.005))
    assert [budget.lent_ppm for budget in budgets] == [MOST_LENT_PPM] * 2


@pytest.mark.parametrize(
    "own_variation",
    [
        lambda number, noise: noise.gauss(0, 0.1),
        lambda number, noise: 5 * (number % 10 == 0),
        lambda number, noise: 30 * (number % 50 == 0),
        lambda number, noise: number / 1000,
    ],
    ids=["noise", "evaluations", "checkpoints", "drift"],
)
def test_the_trainers_own_variation_is_seldom_taken_for_harm(own_variation):
    noise, budget, lent_flags = random.Random(0), Budget(0.01), []
    train([budget], range(20_000), lambda n, lent: lent_flags.append(lent[0]) or 1 + own_variation(n, noise))
    assert statistics.fmean(lent_flags) > 0.9


def test_the_reported_interval_holds_the_true_slowdown():
    hits = 0
    for seed in range(400):
        noise, budget = random.Random(seed), Budget(0.2)
        train([budget], range(600), lambda _, lent: noise.gauss(1, 0.02) + 0.05 * lent[0])  # noqa: B023
        low, high = budget.estimate.bounds()
        hits += low < 0.05 * MOST_LENT_PPM / 1e6 < high
    assert 0.92 <= hits / 400 <= 0.98


def test_with_no_iterations_marked_status_says_there_is_no_budget(client):
    with trainer():
        (device,) = eventually(lambda: [each for each in client.status()["devices"] if each["bubbles"]])
    assert (device["max_slowdown"], device["slowdown"]) == (None, None)
    assert device["budget"].startswith("no budget: no iterations are marked")


@pytest.mark.slow
@pytest.mark.lane("alone")
def test_a_task_that_slows_one_of_two_nodes_is_held_and_finishes_after_everything_is_killed(monkeypatch, tmp_path):
    """The second stage takes twice as long whenever the task has run since its last look, as under contention."""
    program = PROGRAMS / "two_stages.py"
    monkeypatch.setenv("FREERIDE_STATE_DIR", str(tmp_path / "shared"))

    def on_node(name):
        monkeypatch.setenv("FREERIDE_DIR", str(tmp_path / name))
        return Client()

    Path("touches").write_bytes(bytes(8))
    on_node("first")
    with running_agent(["cpu:0"], "--max-slowdown=5%") as first:
        client = on_node("second")
        with running_agent([CORE], "--max-slowdown=5%") as second:
            task_id = client.submit(f"{program}:contends", "out.txt", device=CORE)
            with Child([program, tmp_path / "first", "cpu:0", tmp_path / "second", CORE]) as training:
                eventually(lambda: client.status()["devices"][0]["lent_share"] < 0.1)
                assert client.status()["devices"][0]["slowdown_low"] > 0.05
                start = len(training.output().split())
                eventually(lambda: len(training.output().split()) > start + 400)
                slowed = training.output().split()[start:].count("slowed")
                assert 0 < slowed <= 0.05 * 400
                assert "backed off" in client.status()["devices"][0]["budget"]
                assert task_status(on_node("first"), task_id)["state"] in ("starting", "running")
                first.process.kill(), second.process.kill()
    assert (committed := len(Path("out.txt").read_text().split())) > 0

    Path("enough").touch()
    client = on_node("fresh")
    with running_agent([CORE]), trainer():
        (status,) = client.wait(task_id, timeout=60)
    assert (status["state"], status["attempts"]) == ("done", 2)
    assert Path("out.txt").read_text().split() == [str(number) for number in range(status["steps"])]
    assert int(client.logs(task_id).split()[-1]) >= committed
