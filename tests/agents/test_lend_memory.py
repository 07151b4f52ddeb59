"""`--lend-memory` from end to end, against the stand-in driver. test_idle_time_gpu.py uses a GPU."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from freeride import Client
from freeride.agents.temporary import running_agent
from tests.helpers import PROGRAMS, Obeying, cli, eventually, is_gone, task_status

pytestmark = pytest.mark.lane("untimed")
# The guard kills a task whose swap takes over 5 s, and a loan must last four times as long as a swap.
needs_a_quick_swap = pytest.mark.lane("sleepy")
TASK = [sys.executable, str(PROGRAMS / "swapped_task.py")]
LAUNCH = ["-m", "freeride", "launch", "--", sys.executable]
OPTIONS = ["--lend-memory", "--lend-silent=100ms", "--max-slowdown=off"]
WAIT_S = 4.5  # long enough to pay for swapping a small task


def is_swapped(client, task_id):
    task = task_status(client, task_id)
    return task["swapped_bytes"] > 0 and task["reason"].startswith("swapped out") if task["reason"] else False


def finish(client, task_id):
    Path("finish").touch()
    (task,) = client.wait(task_id, timeout=60)
    assert (task["state"], task["attempts"], task["swapped_bytes"]) == ("done", 1, 0)
    assert client.logs(task_id).split() == ["ready", "right"]


@pytest.mark.slow
@needs_a_quick_swap
def test_a_command_outlasts_a_higher_priority_a_jump_and_its_trainer_with_no_restart(stand_in_gpu):
    client = Client()
    with running_agent([stand_in_gpu], *OPTIONS):
        with Obeying(LAUNCH) as trainer:
            trainer.do("compute(0)")
            task_id = client.submit([*TASK, "main", "16"], gpu_memory="50G", retries=0)
            eventually(lambda: client.logs(task_id))
            pid = task_status(client, task_id)["pid"]

            urgent_id = client.submit(
                ["sh", "-c", "until [ -e go ]; do sleep 0.05; done"], gpu_memory="50G", priority=1
            )
            eventually(lambda: task_status(client, urgent_id)["pid"])
            eventually(lambda: is_swapped(client, task_id))  # it holds so little that the other need not wait for this
            assert "swapped out" in cli("status", task_id).stdout
            Path("go").touch()
            eventually(lambda: task_status(client, task_id)["swapped_bytes"] == 0)

            assert trainer.do("take('plain', 79)") == "0"
            eventually(lambda: is_swapped(client, task_id))
        with Obeying(LAUNCH) as trainer:
            trainer.do("compute(0)")
            eventually(lambda: task_status(client, task_id)["swapped_bytes"] == 0)
        eventually(lambda: is_swapped(client, task_id) and not any(Path("gpu", str(pid)).read_bytes()))
        with Obeying(LAUNCH) as trainer:
            trainer.do("compute(0)")
            finish(client, task_id)


FAULTS = {
    "kill-agent": lambda agent, task: agent.process.kill(),
    "end-agent": lambda agent, task: agent.process.terminate(),
    "kill-task": lambda agent, task: os.kill(task["pid"], signal.SIGKILL),
    "kill-supervisor": lambda agent, task: psutil.Process(task["pid"]).parent().kill(),
    "terminate-supervisor": lambda agent, task: psutil.Process(task["pid"]).parent().terminate(),
    "evict": lambda agent, task: cli("pause", "--evict"),
    "cancel": lambda agent, task: cli("cancel", task["id"]),
}
USUAL_FAULTS = ("kill-agent",)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [pytest.param(each, marks=[] if each in USUAL_FAULTS else pytest.mark.exhaustive) for each in FAULTS]
)
@needs_a_quick_swap
def test_a_command_that_is_swapped_out_can_be_ended_and_is_not_lost(stand_in_gpu, fault):
    client = Client()
    task_id = client.submit([*TASK, "main", "16"], gpu_memory="50G", retries=1)
    with running_agent([stand_in_gpu], *OPTIONS) as agent, Obeying(LAUNCH) as trainer:
        trainer.do("compute(0)")
        eventually(lambda: client.logs(task_id))
        assert trainer.do("take('plain', 79)") == "0"
        eventually(lambda: is_swapped(client, task_id))
        task = task_status(client, task_id)
        FAULTS[fault](agent, task)
        eventually(lambda: is_gone(task["pid"]))
        assert trainer.do("compute(0)") == "0"
    Path("finish").touch()
    cli("resume")
    with running_agent([stand_in_gpu], *OPTIONS), Obeying(LAUNCH) as trainer:
        trainer.do("compute(0)")
        (task,) = client.wait(task_id, timeout=60)
    assert (task["state"], task["attempts"]) == (("cancelled", 1) if fault == "cancel" else ("done", 2))
    assert task["swapped_bytes"] == 0


@pytest.mark.slow
def test_a_command_that_shares_its_memory_starts_again_unswappable(stand_in_gpu):
    client = Client()
    with running_agent([stand_in_gpu], *OPTIONS), Obeying(LAUNCH) as trainer:
        trainer.do("compute(0)")
        task_id = client.submit([*TASK, "shares_a_plain_allocation"], retries=0)
        (task,) = client.wait(task_id, timeout=60)
    assert (task["state"], task["attempts"]) == ("done", 2)
    assert client.logs(task_id).split()[-1] == "shared"


@pytest.mark.slow
@needs_a_quick_swap
def test_a_task_that_fits_only_in_the_trainers_cache_runs_in_its_long_waits(stand_in_gpu):
    client = Client()
    with running_agent([stand_in_gpu], *OPTIONS), Obeying(LAUNCH, role=["caches", stand_in_gpu, 34, 39]) as trainer:

        def step_and_wait(check):
            """The check is made throughout the wait, and what it said is returned."""
            assert trainer.do("step()") == "0"
            end_s, seen = time.monotonic() + WAIT_S, []
            while time.monotonic() < end_s:
                seen.append(check())
                time.sleep(0.05)
            return seen

        task_id = client.submit([*TASK, "main", "16"], gpu_memory="4G", retries=0)
        for _ in range(2):
            assert not any(step_and_wait(lambda: task_status(client, task_id)["pid"]))
            assert trainer.do("len(cache)") == "1"
        eventually(lambda: any(step_and_wait(lambda: client.logs(task_id))))
        eventually(lambda: is_swapped(client, task_id))
        assert trainer.do("len(cache)") == "0"
        Path("finish").touch()
        eventually(lambda: "done" in step_and_wait(lambda: task_status(client, task_id)["state"]))
        finish(client, task_id)


@pytest.mark.slow
def test_profile_says_how_much_more_would_fit(stand_in_gpu):
    """Two long waits make a forecast, and the agent notes it down during the third."""
    steps = "[(step(), time.sleep(wait_s)) for wait_s in [0.3] * 5 + [2.6] * 3]\n"
    command = [sys.executable, PROGRAMS / "stand_in_user.py", "caches", stand_in_gpu, 34, 39]
    assert "With --lend-memory, up to 39" in cli("profile", "--", *command, input=steps).stdout


def test_it_is_refused_under_mps():
    result = cli("agents", "--lend-memory", "--sharing", "mps")
    assert result.returncode != 0 and "needs --sharing isolated" in result.stderr
