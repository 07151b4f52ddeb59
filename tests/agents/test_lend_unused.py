"""`--lend-unused`. On a GPU it runs against the stand-ins for the driver and NVML."""

import json
import os
import signal
import sys
import time

import pytest

from freeride import Client
from freeride.agents import other_users
from freeride.agents.policy.model import Unused
from freeride.agents.policy.unused import GpuUse, GpuUsers, Others, UnusedClock
from freeride.agents.temporary import running_agent
from freeride.bus import control
from freeride.bus.page import Page
from freeride.system import devices
from freeride.system.processes import Child
from tests.helpers import CORE, PROGRAMS, cli, eventually, is_gone, is_stopped, task_status, trainer

G, S = 2**30, 10**9
USER = [sys.executable, str(PROGRAMS / "stand_in_user.py")]
SPINS = ["sh", "-c", "while :; do :; done"]


@pytest.mark.lane("untimed")
def test_a_device_is_unused_once_nobody_has_used_it_for_long_enough():
    clock = UnusedClock(30 * S, now_ns=0)
    looks = [
        (29, False, Others.NOBODY, Unused.NOT_YET),
        (30, False, Others.NOBODY, Unused.YES),
        (31, False, Others.HARMLESS, Unused.NOT_YET),
        (40, True, Others.HARMLESS, Unused.NOT_YET),
        (45, False, Others.STRANGER, Unused.NOT_YET),  # the trainer's process, on its way out
        (55, False, Others.STRANGER, Unused.TAKEN),
        (84, False, Others.NOBODY, Unused.NOT_YET),
        (85, False, Others.NOBODY, Unused.YES),
    ]
    assert [clock.observe(at_s * S, *seen) for at_s, *seen, _ in looks] == [look[-1] for look in looks]


@pytest.mark.lane("untimed")
@pytest.mark.parametrize(
    ("looks", "has_others"),
    [
        ([(1, 0, 10, 10)], True),
        ([(1, 1, 10.5, 10)] * 2, False),  # the task, under the host's pid
        ([(2, 1, 10.5, 10)], True),
        ([(0, 0, 10.5, 10)] * 2, True),  # in another container
        ([(0, 0, 10, 10), (0, 0, 20, 10), (0, 0, 20, 20)], False),
        ([(1, 1, 10, 10), (1, 0, 10, 0), (1, 0, 10, 0)], False),  # the task has just ended
    ],
)
def test_others_are_found_by_pid_or_by_memory(looks, has_others):
    use = GpuUse()
    found = [
        use.has_others(GpuUsers(number * S // 4, unknown, unlisted, int(used_gib * G), side_gib * G))
        for number, (unknown, unlisted, used_gib, side_gib) in enumerate(looks)
    ]
    assert any(found) == found[-1] == has_others


@pytest.mark.slow
def test_an_unused_core_runs_the_queue_until_a_trainer_or_another_program_comes(paths):
    client = Client()
    task_id = client.submit(SPINS)
    with running_agent([CORE], "--lend-unused=0.5s") as agent:
        page = Page(paths.page(CORE))
        pid = eventually(lambda: task_status(client, task_id)["pid"])
        eventually(lambda: page.slot(1).used_ns > S // 2)
        assert page.slot(1).stopped_ns < S // 10 and page.fields.bubble_count == 0

        agent.process.send_signal(signal.SIGSTOP)  # a trainer takes the device without the agent's help
        with trainer(compute_s=0.05, wait_s=0.02):
            eventually(lambda: page.fields.bubble_count and is_stopped(pid))
            assert page.fields.bubble_total_ns < S // 2
            agent.process.send_signal(signal.SIGCONT)
            used_ns = page.slot(1).used_ns
            eventually(lambda: page.slot(1).used_ns > used_ns + S // 10)

        eventually(lambda: task_status(client, task_id)["reason"] and is_stopped(pid))
        eventually(lambda: task_status(client, task_id)["reason"] is None)
        with Child(["-c", f"import os\nos.sched_setaffinity(0, [{devices.core_of(CORE)}])\nwhile True: pass"]):
            eventually(lambda: task_status(client, task_id)["reason"] and is_stopped(pid))
        assert (task_status(client, task_id)["pid"], task_status(client, task_id)["attempts"]) == (pid, 1)
    total = json.loads(cli("report", "--json").stdout)["total"]
    assert total["untrained_used_s"] > 0.5 and total["used_s"] <= total["bubble_s"]


@pytest.mark.lane("untimed")
def test_a_task_that_waits_is_told_of_the_option(client):
    assert "--lend-unused would run it" in task_status(client, client.submit(["true"]))["reason"]


@pytest.mark.slow
@pytest.mark.lane("untimed")
def test_on_a_gpu_a_task_stays_for_a_launched_trainer_and_leaves_for_a_stranger(stand_in_gpu, paths):
    client = Client()
    task_id = client.submit([*USER, "serves", os.devnull])
    with running_agent([stand_in_gpu], "--lend-unused=0.3s"):
        page = Page(paths.page(stand_in_gpu))
        eventually(lambda: task_status(client, task_id)["gpu_memory_bytes"] and page.slot(1).used_ns > S // 10)
        pid = task_status(client, task_id)["pid"]

        with Child(["-m", "freeride", "launch", "--", *USER, "holds", 5]):  # a trainer that has yet to take a step
            eventually(lambda: is_stopped(pid))
            time.sleep(0.6)
            assert is_stopped(pid)
        eventually(lambda: not is_stopped(pid))
        assert task_status(client, task_id)["pid"] == pid

        with Child([*USER[1:], "holds", 1]):
            eventually(lambda: is_gone(pid) and task_status(client, task_id)["state"] == "queued")
            assert "another program has begun to use the GPU" in task_status(client, task_id)["reason"]
        eventually(lambda: task_status(client, task_id)["attempts"] == 2)


@pytest.mark.slow
@pytest.mark.lane("untimed")
@pytest.mark.parametrize("fault", ["", "first-is-lost"])
def test_the_agent_of_a_launch_finishes_the_backlog_and_names_the_gpu_by_number(stand_in_gpu, paths, tmp_path, fault):
    """With a GPU lost, NVML's numbers are not CUDA's."""
    (tmp_path / "nvml").write_text(fault)
    client = Client()
    task_id = client.submit(["printenv", "CUDA_VISIBLE_DEVICES"])
    assert cli("launch", "--lend-unused=0.3s", "--", "true").returncode == 0
    assert client.wait(task_id, timeout=60)[0]["state"] == "done"
    assert client.logs(task_id).strip() == (stand_in_gpu if fault else "0")
    eventually(lambda: not control.agent_is_running(paths))


@pytest.mark.slow
@pytest.mark.lane("untimed")
def test_the_agent_of_a_launch_stays_for_the_last_checkpoint_to_settle(stand_in_gpu, paths):
    client = Client()
    watch_id = client.submit(["cat", "{}"], each="step-*", settle="2s")
    assert cli("launch", "--lend-unused=0.3s", "--", "sh", "-c", "echo weights > step-1").returncode == 0
    eventually(lambda: not control.agent_is_running(paths))
    assert "weights" in client.logs(watch_id)


@pytest.mark.lane("untimed")
def test_a_core_is_found_by_its_number_when_a_lower_one_is_offline(tmp_path, monkeypatch):
    def has_counted(busy_ticks, idle_ticks):
        lines = ["cpu 0 0 0 0", "cpu0 0 0 0 0", f"cpu2 {busy_ticks} 0 0 {idle_ticks}", "cpu3 0 0 0 0"]
        (tmp_path / "stat").write_text("".join(f"{line} 0 0 0 0 0 0\n" for line in lines))

    monkeypatch.setattr(other_users, "CPU_TIMES", tmp_path / "stat")
    has_counted(0, 0)
    watch = other_users.CoreWatch(2)
    has_counted(900, 100)
    watch.look(has_tasks=False)
    assert watch.others is Others.HARMLESS
    has_counted(900, 1100)
    watch.look(has_tasks=False)
    assert watch.others is Others.NOBODY


@pytest.mark.gpu
def test_a_real_gpu_is_lent_when_unused_and_left_for_a_stranger():
    gpu, client = devices.visible_gpus()[0], Client()
    program = "import torch\nx = torch.ones(2048, 2048, device='cuda')\nwhile True: print((x @ x).sum().item())"
    task_id = client.submit([sys.executable, "-c", program], device=gpu)
    with running_agent([gpu], "--lend-unused=1s"):
        eventually(lambda: task_status(client, task_id)["used_s"] > 3, 120)
        assert task_status(client, task_id)["attempts"] == 1
        with Child(["-c", program], {"CUDA_VISIBLE_DEVICES": gpu}):
            eventually(lambda: "another program" in (task_status(client, task_id)["reason"] or ""), 120)
