"""Stock DeepSpeed, torch pipelining and Megatron-Core on four ranks, of which only some have an agent."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from bench.harness.lending import long_wait
from freeride.agents.temporary import private_directory, running_agent
from freeride.demo.side_work import ENDLESS, Submitted, rmat_edges
from freeride.system import devices
from tests.helpers import CORE, PROGRAMS, eventually

pytestmark = pytest.mark.slow

DEEPSPEED = ["data-parallel", "zero-1", "bf16", "fp16", "tied", "checkpointing", "dynamic-shape"]
VARIANTS = [
    *(f"deepspeed:{case}" for case in DEEPSPEED),
    *(f"torch:{case}" for case in ["gpipe", "interleaved", "zero-bubble", "zero-bubble-v"]),
]
MEGATRON = [f"megatron:{case}" for case in ["tensor-parallel", "interleaved", "overlapped"]]
NOTIFIED = ["deepspeed:plain:notified", "torch:1f1b:notified", "megatron:1f1b:notified"]
OTHER_TRANSPORTS = ["deepspeed:plain:lost", "torch:1f1b:udp"]
TIMED = ["deepspeed:timed", "torch:timed"]


def steps_once_started(task, device):
    with long_wait(device):
        eventually(task.steps, 120)
    time.sleep(0.3)
    return task.steps()


def train(cases, device, accelerator):
    """What each rank saw in each case, and the steps that a side task took meanwhile."""
    with private_directory() as directory, running_agent([device], "--max-slowdown=off"):
        np.save(directory / "graph.npy", rmat_edges(10))
        task = Submitted("pagerank", directory / "graph.npy", "--out", directory / "ranks.csv", "--iterations", ENDLESS)
        steps_before = steps_once_started(task, device)
        variables = {
            "DS_ACCELERATOR": accelerator,
            "DEVICES": device,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        variables |= {"CUDA_VISIBLE_DEVICES": device if accelerator == "cuda" else ""}
        command = [sys.executable, PROGRAMS / "frameworks/ranks.py", *cases]
        subprocess.run(command, env=os.environ | variables, cwd=directory, check=True)
        return [
            json.loads((directory / f"rank{rank}.json").read_text()) for rank in range(4)
        ], task.steps() - steps_before


@pytest.fixture(scope="module")
def on_cpu():
    # Megatron goes last, since it has torch's CUDA calls redirected.
    return train([*VARIANTS, *TIMED, *OTHER_TRANSPORTS, *NOTIFIED, *MEGATRON], CORE, "cpu")


def assert_lent_and_unharmed(ranks, case):
    for rank in ranks:
        alone, hooked = rank[case]["alone"], rank[case]["hooked"]
        assert (hooked["reason"], hooked["losses"], hooked["weights"]) == (None, alone["losses"], alone["weights"])
    assert len({loss for rank in ranks for loss in rank[case]["alone"]["losses"]}) >= 3
    counts = [count for _, _, count in ranks[1][case]["hooked"]["marks"]]
    assert counts[-1] >= counts[0] + len(counts) - 1


@pytest.mark.parametrize("case", [*VARIANTS, *MEGATRON, *NOTIFIED, *OTHER_TRANSPORTS])
def test_losses_and_weights_are_identical_through_train_eval_train(on_cpu, case):
    assert_lent_and_unharmed(on_cpu[0], case)


def test_a_side_task_advances(on_cpu):
    assert on_cpu[1] > 100


@pytest.mark.parametrize("case", [*NOTIFIED, *OTHER_TRANSPORTS])
def test_peers_notify_a_rank_that_has_a_task_and_it_then_gives_long_slices(on_cpu, case):
    seen = on_cpu[0][1][case]
    assert (seen["heard"] > 0) == (not case.endswith("lost"))
    assert seen["long_slices"] > 0 or case.endswith("lost")
    assert not any(on_cpu[0][rank][case]["heard"] for rank in (0, 2, 3))  # they have no agent


@pytest.mark.parametrize("case", TIMED)
def test_the_bubble_share_of_1f1b_is_as_in_theory(on_cpu, case):
    times_ns, totals_ns, _ = np.array(on_cpu[0][1][case]["hooked"]["marks"]).T
    stages = micro_batches = 4
    share = np.median(np.diff(totals_ns) / np.diff(times_ns))
    assert share == pytest.approx((stages - 1) / (micro_batches + stages - 1), abs=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "cases",
    [
        [NOTIFIED[0], "deepspeed:zero-1", "deepspeed:fp16", "deepspeed:tied", "deepspeed:dynamic-shape"],
        [NOTIFIED[1], "torch:gpipe", "torch:interleaved", "torch:zero-bubble"],
        [NOTIFIED[2], *MEGATRON],
    ],
    ids=["deepspeed", "torch", "megatron"],
)
def test_real_nccl_with_four_ranks_on_one_gpu(cases):
    ranks, side_steps = train(cases, devices.visible_gpus()[0], "cuda")
    for case in cases:
        assert_lent_and_unharmed(ranks, case)
    assert ranks[1][cases[0]]["heard"] > 0
    assert ranks[1][cases[0]]["long_slices"] > 0
    assert (ranks[1][cases[0]]["fused"] > 0) == (not cases[0].startswith("deepspeed"))
    assert side_steps > 20
