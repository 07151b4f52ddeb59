"""Stock DeepSpeed on CPU, beside a real agent."""

import dataclasses
import os
import sys
from pathlib import Path

import pytest

from freeride.agents.temporary import running_agent
from freeride.bus.page import Page
from freeride.client import Client
from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from tests.helpers import CORE

OLD_DEEPSPEED = Path(sys.prefix, "old-deepspeed")


@pytest.mark.slow
@pytest.mark.lane("sleepy")
@pytest.mark.parametrize(
    ("stage", "micro_batches", "expected_units", "is_old"),
    [
        (1, 4, [1, 2, 1, 2], False),
        pytest.param(1, 4, [1, 2, 1, 2], True, id="0.15.4"),
        pytest.param(2, 3, [2, 4], False, marks=pytest.mark.exhaustive),
    ],
)
def test_every_wait_of_1f1b_becomes_a_forecast_bubble(paths, monkeypatch, stage, micro_batches, expected_units, is_old):
    """Of three stages, the middle one waits at the head, for its first gradient, in the cool-down and at the tail."""
    if is_old:
        if not (OLD_DEEPSPEED / "deepspeed-0.15.4.dist-info").exists():
            pytest.skip("`make dev` installs the old DeepSpeed")
        monkeypatch.setenv("PYTHONPATH", str(OLD_DEEPSPEED), prepend=os.pathsep)
    unit_s, devices = 0.1, [None] * 3
    with (
        running_agent([CORE]),
        Pipeline(
            dataclasses.replace(Plan.on_cores(devices), micro_batches=micro_batches), {"FREERIDE_DEVICE": CORE}
        ) as pipeline,
    ):
        pipeline.order("stand_in", seconds={"forward": unit_s, "backward": 2 * unit_s, "update": 0})
        pipeline.order("train", iterations=1, hooked=[])
        pipeline.order("freeze_heap")  # a full collection would fill one of the waits
        pipeline.order("train", iterations=3, hooked=[stage])
        assert not Client().status()["devices"][0]["trainer"]  # it has detached
        bubbles = Page(paths.page(CORE)).bubbles_since(0)
    long = [bubble for bubble in bubbles if bubble.close_ns - bubble.open_ns > unit_s * 0.5e9]
    assert len(long) == 3 * len(expected_units)
    last_step = long[-len(expected_units) :]
    assert [round((bubble.close_ns - bubble.open_ns) / 1e9 / unit_s) for bubble in last_step] == expected_units
    assert [round(bubble.forecast_ns / 1e9 / unit_s) for bubble in last_step] == expected_units
