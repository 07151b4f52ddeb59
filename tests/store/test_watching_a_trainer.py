"""`submit --each` beside a real Trainer, and an agent that is killed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from freeride import Client
from freeride.agents.temporary import running_agent
from freeride.store.queue import Store
from tests.helpers import CORE, PROGRAMS, eventually, is_gone, task_status

pytestmark = [pytest.mark.lane("untimed"), pytest.mark.slow]

EVALUATE = """name=${1##*/}; touch began-$name
while [ -e slow ]; do sleep 0.05; done
(cd "$1" && LC_ALL=C && sha256sum *) >> read-$name"""


def test_each_checkpoint_is_evaluated_once_or_named_as_skipped(paths):
    client, store = Client(), Store(paths.state)
    watch_id = client.submit(["sh", "-c", EVALUATE, "_", "{}"], each="out/checkpoint-*", settle=0.2)
    command = [sys.executable, PROGRAMS / "rotating_trainer.py", CORE, "6"]

    def tasks():
        return client.status(watch_id)["tasks"][1:]

    def train_to(step):
        trainer.stdin.write(b"\n")
        eventually(Path(f"saved-checkpoint-{step}").exists)

    def has_a_task(step):
        return any(task["name"].endswith(f"-{step}") and task["state"] != "cancelled" for task in tasks())

    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as trainer:
        eventually(Path("saved-checkpoint-1").exists, 200)
        with running_agent([CORE]) as agent:
            client.wait(all=True, timeout=120)
            Path("slow").touch()
            train_to(2)
            eventually(Path("began-checkpoint-2").exists)
            pid = eventually(lambda: task_status(client, tasks()[-1]["id"])["pid"])
            agent.process.kill()
            eventually(lambda: is_gone(pid))
        train_to(3), train_to(4)
        assert sorted(os.listdir("out")) == ["checkpoint-3", "checkpoint-4"]
        with running_agent([CORE]):
            eventually(lambda: has_a_task(3) and has_a_task(4))
            train_to(5), train_to(6)
            Path("slow").unlink()
            client.wait(all=True, timeout=120)
            ended = tasks()
            eventually(lambda: not store.listed("held"))
    assert trainer.returncode == 0
    # On a busy machine, a save may pause for longer than the settle time. That checkpoint then gets a second task.
    fates = {task["name"][-1]: task["reason"] or task["state"] for task in ended}
    skipped = {step: f"skipped: out/checkpoint-{step} was removed before its turn" for step in "34"}
    assert fates == dict.fromkeys("1256", "done") | skipped
    assert sorted(path.name[-1] for path in Path().glob("read-*")) == list("1256")
    for step in "1256":
        assert Path(f"read-checkpoint-{step}").read_text() == Path(f"saved-checkpoint-{step}").read_text()
    assert (sorted(os.listdir("out")), list(paths.state.glob("tasks/*/held"))) == (["checkpoint-5", "checkpoint-6"], [])
