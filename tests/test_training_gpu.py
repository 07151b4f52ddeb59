"""Real DeepSpeed and a real side task on a GPU."""

import dataclasses

import numpy as np
import pytest

from freeride.bus import devices
from freeride.client import Client
from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from freeride.demo.processes import running_agent
from freeride.demo.side_work import ENDLESS, Submitted, rmat_edges

pytestmark = pytest.mark.gpu


def test_nccl_pipeline_lends_and_keeps_its_losses():
    """Both ranks are on one GPU, so only the second lends it."""
    gpu = devices.visible_gpus()[0]
    np.save("graph.npy", rmat_edges(12))
    with running_agent([gpu]), Pipeline(dataclasses.replace(Plan.on_gpus([gpu, gpu]), depth=2)) as pipeline:
        task = Submitted("pagerank", "graph.npy", "--out", "ranks.csv", "--iterations", ENDLESS)
        pipeline.warm_up()
        for _ in range(40):
            pipeline.order("save")
            shared = pipeline.order("train", iterations=5, hooked=[1])[1]["losses"]
            if task.steps() > 100:
                break
        pipeline.order("restore")
        assert pipeline.train(5, hooked=False)[1] == shared
        assert task.steps() > 100
        assert task.status()["gated"]
        assert Client().status()["devices"][0]["bubble_s"] > 0
