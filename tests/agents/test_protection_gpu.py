"""Memory caps, eviction and MPS on a real GPU."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from freeride.agents.temporary import running_agent
from freeride.client import Client
from freeride.system import devices, mps
from freeride.system.processes import Child
from tests.helpers import PROGRAMS, ROOT, eventually, gate_environment, task_status

pytestmark = pytest.mark.gpu
G = 2**30
PROGRAM = PROGRAMS / "gpu_memory.py"


@pytest.fixture
def gpu():
    return devices.visible_gpus()[0]


def gpu_trainer(gpu, **environment):
    launch = ["-m", "freeride", "launch", "--", sys.executable]
    return Child([*launch, PROGRAM, "trainer", gpu], environment, talks=True, end_signal=signal.SIGINT)


def tell(trainer, line):
    print(line, file=trainer.process.stdin, flush=True)
    return trainer.process.stdout.readline().strip()


def leave(trainer):
    trainer.process.stdin.close()
    assert trainer.process.wait() == 0


def test_every_allocator_is_refused_at_the_cap_and_shown_it(page):
    kinds = {"torch": "", "expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync", "cupy": ""}
    runs = {}
    for owner, (kind, settings) in enumerate(kinds.items(), 1):
        slot = page.slot(owner)
        slot.gpu_limit_bytes, slot.gpu_unseen_bytes = 4 * G, G // 2
        variables = {"FREERIDE_OWNER": str(owner), "FREERIDE_GATED": "0", "PYTORCH_CUDA_ALLOC_CONF": settings}
        environment = os.environ | gate_environment(page) | variables
        runs[kind] = subprocess.Popen([sys.executable, PROGRAM, "fill", kind], env=environment, stdout=subprocess.PIPE)
    seen = {kind: json.loads(run.communicate()[0]) for kind, run in runs.items()}
    assert seen == {kind: {"total_gib": 4, "gib_taken": [3, 3]} for kind in kinds}


def test_tasks_share_a_gpu_and_go_when_the_trainer_grows_or_ends(gpu):
    client = Client()
    with running_agent([gpu], "--max-slowdown=off"):
        with gpu_trainer(gpu) as trainer:
            small, large = (client.submit(f"{PROGRAM}:counts", f"{gib}.txt", gib) for gib in (1, 8))
            eventually(lambda: task_status(client, large)["steps"] > 50)
            assert 8 * G < task_status(client, large)["gpu_memory_bytes"] < 9 * G
            before = task_status(client, small)["steps"]
            eventually(lambda: task_status(client, small)["steps"] > before + 50)

            assert tell(trainer, client.status()["devices"][0]["room_bytes"] - 5 * G) == "grown"
            eventually(lambda: task_status(client, large)["state"] == "queued")
            # For a second, the agent first learns the trainer's new peak.
            eventually(lambda: "memory ran short; waiting for GPU memory" in task_status(client, large)["reason"], 10)
            assert task_status(client, small)["attempts"] == 1
            leave(trainer)
        eventually(lambda: task_status(client, small)["state"] == "queued")
        assert "trainer ended" in (evicted := task_status(client, small))["reason"]
        assert len(Path("1.txt").read_text().split()) == evicted["steps"]  # it was given the free GPU to save on
        Path("enough").touch()
        with gpu_trainer(gpu):
            assert [task["state"] for task in client.wait(small, large, timeout=60)] == ["done", "done"]
    for name in ("1.txt", "8.txt"):
        lines = Path(name).read_text().split()
        assert lines == [str(number) for number in range(1, len(lines) + 1)]


def test_with_the_agent_stopped_a_trainer_grows_and_a_second_launch_starts(gpu):
    client = Client()
    with running_agent([gpu], "--max-slowdown=off") as agent, gpu_trainer(gpu) as trainer:
        room_gib = eventually(lambda: client.status()["devices"][0]["room_bytes"]) // G
        half = room_gib // 2 - 2
        tasks = [client.submit([sys.executable, PROGRAM, "holds", half], gpu_memory=f"{half + 1}G") for _ in range(2)]
        eventually(lambda: all(map(client.logs, tasks)))
        agent.process.send_signal(signal.SIGSTOP)
        try:
            assert tell(trainer, devices.gpu_memory(gpu).free_bytes - G // 8) == "grown"  # too little for a context
            second = f"import cupy; cupy.ones({half * G}, 'uint8').sum().item()"
            subprocess.run(
                [sys.executable, "-c", second], env=psutil.Process(trainer.process.pid).environ(), check=True
            )
            assert tell(trainer, 2 * half * G) == "grown"
        finally:
            agent.process.send_signal(signal.SIGCONT)
        eventually(lambda: all(task_status(client, each)["state"] == "queued" for each in tasks))


def test_nvml_catches_a_task_that_sheds_the_library(gpu):
    client = Client()
    with running_agent([gpu]), gpu_trainer(gpu):
        # The gate gives its variables to every child but those of system().
        shed = f"import os; del os.environ['LD_PRELOAD']; os.system('{sys.executable} {PROGRAM} holds 3')"
        command = [sys.executable, "-c", shed]
        (status,) = client.wait(client.submit(command, gpu_memory="2G", retries=2), timeout=60)
    assert (status["state"], status["attempts"]) == ("failed", 1)
    assert "over its GPU memory limit of 2.0G" in status["reason"]


def test_a_gpu_fault_fails_its_task_alone(gpu):
    client = Client()
    with running_agent([gpu]), gpu_trainer(gpu) as trainer:
        (status,) = client.wait(
            client.submit(f"{ROOT}/bench/harness/careless_tasks.py:makes_an_illegal_access"), timeout=60
        )
        assert tell(trainer, G) == "grown"
    assert (status["state"], status["attempts"]) == ("failed", 1)
    assert "ILLEGAL_ADDRESS" in status["reason"]


@pytest.mark.skipif(not shutil.which(mps.CONTROL), reason="no MPS")
def test_under_mps_a_held_client_is_ended_by_the_safe_route(gpu, paths):
    client, daemon = Client(), mps.Daemon(str(paths.mps))
    with running_agent([gpu], "--sharing=mps"), gpu_trainer(gpu, CUDA_MPS_PIPE_DIRECTORY=daemon.directory) as trainer:
        try:
            task_id = client.submit([sys.executable, PROGRAM, "holds", 1], gpu_memory="3G")
            eventually(lambda: client.logs(task_id))
            assert task_status(client, task_id)["pid"] in daemon.clients()
            print(sharing := client.status()["devices"][0]["sharing"])
            assert sharing.startswith("mps (memory limit verified")
            client.cancel(task_id)
            assert client.wait(task_id, timeout=30)[0]["state"] == "cancelled"
            print(log := (paths.mps / "server.log").read_text())
            assert "terminat" in log.lower()
            assert tell(trainer, G) == "grown"
        finally:
            leave(trainer)
    assert daemon.clients() is None
