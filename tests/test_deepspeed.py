"""Stock DeepSpeed on CPU, beside a real agent."""

import dataclasses
import os
import subprocess
import sys

import pytest

from freeride.bus.page import Page
from freeride.client import Client
from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from freeride.demo.processes import running_agent
from freeride.demo.side_work import Submitted
from tests.helpers import CORE, ROOT


@pytest.mark.parametrize(
    ("stage", "micro_batches", "expected_units"),
    [(1, 4, [1, 2, 1, 2]), pytest.param(2, 3, [2, 4], marks=pytest.mark.slow)],
)
def test_every_wait_of_1f1b_becomes_a_forecast_bubble(paths, stage, micro_batches, expected_units):
    """Of three stages, the middle one waits at the head, for its first gradient, in the cool-down and at the tail."""
    unit_s, devices = 0.1, [None] * 3
    with (
        running_agent([CORE]),
        Pipeline(
            dataclasses.replace(Plan.on_cores(devices), micro_batches=micro_batches), {"FREERIDE_DEVICE": CORE}
        ) as pipeline,
    ):
        pipeline.order("stand_in", seconds={"forward": unit_s, "backward": 2 * unit_s, "update": 0})
        pipeline.order("train", iterations=1, hooked=[])
        pipeline.order("train", iterations=3, hooked=[stage])
        assert not Client().status()["devices"][0]["trainer"]  # it has detached
        bubbles = Page(paths.page(CORE)).bubbles_since(0)
    long = [bubble for bubble in bubbles if bubble.close_ns - bubble.open_ns > unit_s * 0.5e9]
    assert len(long) == 3 * len(expected_units)
    last_step = long[-len(expected_units) :]
    assert [round((bubble.close_ns - bubble.open_ns) / 1e9 / unit_s) for bubble in last_step] == expected_units
    assert [round(bubble.forecast_ns / 1e9 / unit_s) for bubble in last_step] == expected_units


def test_the_example_trains_and_evaluates_the_same_under_torchrun():
    def losses(**variables):
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        script = ["--nproc-per-node=2", ROOT / "examples/deepspeed_trainer.py", "--steps=20"]
        on_cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        output = subprocess.check_output([*launch, *script], env=os.environ | on_cpu | variables, text=True)
        return [line for line in output.splitlines() if line.startswith("step ")]

    with running_agent(["cpu:0", "cpu:1"]):
        alone = losses(FREERIDE_DISABLE="1")
        assert [device["bubbles"] for device in Client().status()["devices"]] == [0, 0]
        task = Submitted(["echo", "ran in a bubble"])
        assert losses() == alone
        assert len(alone) == 2
        assert min(device["bubbles"] for device in Client().status()["devices"]) >= 20
        assert task.status()["state"] == "done"
