"""Signals, a removed folder and a failing MPS daemon set no task free, and lose none."""

import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from bench.harness.supervised import Supervised
from freeride.agents.temporary import running_agent
from freeride.bus import native, switch
from freeride.bus.page import Page
from tests.helpers import CORE, LEDGER, eventually, is_gone, is_stopped, task_status, trainer, write

pytestmark = pytest.mark.lane("sleepy")


def test_sigterm_to_a_supervisor_lets_its_task_save(client):
    program = "trap 'echo saved; exit' TERM; echo ready; while :; do sleep 0.01; done"
    with trainer():
        task_id = client.submit(["sh", "-c", program], retries=0)
        eventually(lambda: client.logs(task_id))
        psutil.Process(task_status(client, task_id)["pid"]).parent().terminate()
        eventually(lambda: task_status(client, task_id)["attempts"] == 2)
    assert "saved" in client.logs(task_id)


def test_an_agent_whose_folder_is_removed_starts_again_and_stays_paused(client, agent, paths):
    with trainer():
        task_id = client.submit(LEDGER, "lines.txt", "400")
        eventually(lambda: task_status(client, task_id)["steps"])
        switch.turn(paths, switch.Switch.PAUSED)
        client.status()
        (paths.home / "paused").unlink()
        agent.process.send_signal(signal.SIGSTOP)
        shutil.rmtree(paths.live)
        agent.process.send_signal(signal.SIGCONT)
        eventually(lambda: agent.output().count("serving") == 2)
        assert client.status()["paused"]
        switch.turn(paths, switch.Switch.ON)
        assert client.wait(task_id, timeout=60)[0]["state"] == "done"
    assert len(Path("lines.txt").read_text().splitlines()) == 400


@pytest.mark.slow
def test_an_agent_that_has_been_replaced_lends_nothing_of_its_own_and_leaves(client, agent, paths):
    ignores_sigterm = "trap '' TERM; echo ready; while :; do sleep 0.01; done"
    with trainer() as training:
        task_id = client.submit(["sh", "-c", ignores_sigterm])
        eventually(lambda: client.logs(task_id))
        pid, old_page = task_status(client, task_id)["pid"], Page(paths.page(CORE))
        agent.process.send_signal(signal.SIGSTOP)
        shutil.rmtree(paths.live)
        training.close()
        with running_agent([CORE]) as second:
            agent.process.send_signal(signal.SIGCONT)
            eventually(lambda: is_gone(pid))
            assert not old_page.slot(1).released
            assert agent.process.wait(30) != 0
            assert "already running" in agent.output()
            eventually(lambda: task_status(client, task_id)["state"] == "queued", 10)
            assert second.process.poll() is None


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["echo 1", "exec sleep 1000"])
def test_under_mps_a_task_that_cannot_be_ended_is_held_until_it_can(page, tmp_path, answer):
    """The daemon is a script, which first refuses or hangs. test_protection_gpu.py has the real one."""
    write(
        "nvidia-cuda-mps-control",
        f"""\
        #!/bin/sh
        read command rest
        [ $command = ps ] && echo "$(cat pid) 0 1" && exit
        [ -e recovered ] && echo 0 && exit
        touch asked; {answer}
        """,
    )
    Path("nvidia-cuda-mps-control").chmod(0o700)
    variables = {"FREERIDE_SHARING": "mps", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with Supervised(page, 1, ["sleep", 1000], tmp_path / "log", **variables) as task:
        task.slot.host = native.HOST_HELD
        Path("pid").write_text(str(task.pid))
        task.supervisor.stdin.close()
        task.supervisor.stdin = None
        eventually(Path("asked").exists)
        time.sleep(0.1)
        eventually(lambda: is_stopped(task.pid), 10)
        Path("recovered").touch()
        eventually(lambda: is_gone(task.pid), 10)
