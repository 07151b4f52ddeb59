"""The guard, and the agent's care of GPU memory, against the stand-in driver. test_protection_gpu.py uses a GPU."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bench.harness.supervised import Supervised
from freeride.agents.temporary import running_agent
from freeride.bus.page import Page
from freeride.client import Client
from freeride.system import binaries
from freeride.system.paths import make_private
from freeride.system.processes import Child
from tests.helpers import PROGRAMS, cli, eventually, is_gone, task_status

pytestmark = pytest.mark.lane("untimed")
USER = [sys.executable, str(PROGRAMS / "stand_in_user.py")]
OUT_OF_MEMORY = 2


@pytest.fixture
def hold(stand_in_gpu, paths, tmp_path):
    """Starts a task that holds so many GiB, with no agent."""
    make_private(paths.live)
    page, owners = Page.create(paths.page(stand_in_gpu)), iter(range(1, 9))

    def start(gib, priority=0):
        owner = next(owners)
        task = Supervised(page, owner, [*USER, "holds", gib], tmp_path / f"log{owner}-", FREERIDE_GATED="0")
        stack.enter_context(task).slot.priority = priority
        assert eventually(task.output) == "0\n"
        return task

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def grow(paths):
    """Returns the GiB that a guarded trainer saw free, and then the driver's answer to each request."""

    def run(way, *gibs, **variables):
        guard = {"LD_PRELOAD": str(binaries.GUARD_LIBRARY), "FREERIDE_GUARD": str(paths.live), "STAND_IN_HUNGRY": way}
        output = subprocess.check_output([*USER, "grows", way, *map(str, gibs)], env=os.environ | guard | variables)
        return list(map(int, output.split()))

    return run


@pytest.mark.parametrize(
    "way", ["plain", "looked-up", "stream-ordered", "pool", "virtual", "context", "module", "launch", "graph"]
)
def test_a_trainer_gets_a_tasks_memory_however_it_runs_out(hold, grow, way):
    task = hold(70)
    assert grow(way, 20, LD_PRELOAD="") == [10, OUT_OF_MEMORY]
    assert grow(way, 20) == [80, 0]
    eventually(lambda: is_gone(task.pid))


def test_only_as_many_tasks_go_as_must_and_the_lowest_priority_first(hold, grow):
    small, large, urgent = hold(5), hold(25), hold(40, priority=1)
    assert grow("plain", 30) == [80, 0]
    assert [task.slot.memory_request != 0 for task in (small, large, urgent)] == [False, True, False]


def test_a_trainer_that_grows_piece_by_piece_gets_it_all(hold, grow):
    hold(20), hold(25), hold(30)
    assert grow("virtual", *[1] * 79) == [80] + [0] * 79


@pytest.mark.parametrize("way", ["stream-ordered", "module"])
def test_a_slow_refusal_is_not_the_last_word_if_the_task_left_meanwhile(hold, grow, way):
    task = hold(70)
    task.supervisor.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(grow, way, 20, STAND_IN_REFUSAL_MS="600")
        try:
            eventually(lambda: task.slot.memory_request)
            time.sleep(0.1)
        finally:
            task.supervisor.send_signal(signal.SIGCONT)
    assert answers.result() == [80, 0]
    if way == "stream-ordered":  # its size is known, so it is not tried while it cannot fit
        assert Path("refusals").read_text() == "."


def test_a_task_that_ends_during_the_first_refusal_leaves_its_memory_to_the_trainer(hold, grow):
    task = hold(70)
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(grow, "stream-ordered", 20, STAND_IN_REFUSAL_MS="600")
        eventually(Path("refusals").exists)
        os.kill(task.pid, signal.SIGKILL)
    assert answers.result() == [80, 0]


def test_a_trainer_that_is_too_large_gets_the_drivers_error(hold, grow):
    task = hold(10)
    assert grow("plain", 81) == [80, OUT_OF_MEMORY]
    assert not is_gone(task.pid)  # it could not have helped
    assert grow("plain", 60, 30) == [80, 0, OUT_OF_MEMORY]


def test_with_no_agent_and_no_driver_the_guard_changes_nothing(stand_in_gpu, grow):
    assert grow("plain", 79, 2) == [80, 0, OUT_OF_MEMORY]
    source = "import ctypes; print(hasattr(ctypes.CDLL(None), 'cuMemAlloc_v2'))"
    assert (
        subprocess.check_output([sys.executable, "-c", source], env={"LD_PRELOAD": binaries.GUARD_LIBRARY})
        == b"False\n"
    )


def trainer(gpu, *, launched):
    launch = ["-m", "freeride", "launch", "--", sys.executable] * launched
    return Child([*launch, USER[1], "trains", gpu], talks=True)


def take(child, gib):
    print(gib, file=child.process.stdin, flush=True)
    return int(child.process.stdout.readline())


@pytest.mark.parametrize("agent_is_stopped", [False, True])
def test_a_launched_trainer_survives_a_jump_and_the_task_is_queued_again(stand_in_gpu, agent_is_stopped):
    client = Client()
    with running_agent([stand_in_gpu]) as agent, trainer(stand_in_gpu, launched=True) as child:
        task_id = client.submit([*USER, "holds", 22], retries=0)
        eventually(lambda: client.logs(task_id))
        assert client.status()["devices"][0]["guarded"] is True
        if agent_is_stopped:
            agent.process.send_signal(signal.SIGSTOP)
        assert take(child, 70) == 0
        agent.process.send_signal(signal.SIGCONT)
        eventually(lambda: task_status(client, task_id)["state"] == "queued")
        assert "memory ran short" in task_status(client, task_id)["reason"]


def test_the_agent_outlives_a_task_that_ends_while_nvml_is_read(stand_in_gpu):
    client = Client()
    with running_agent([stand_in_gpu]), trainer(stand_in_gpu, launched=True):
        task_id = client.submit([*USER, "holds", 22])
        eventually(lambda: client.logs(task_id))
        Path("nvml").write_text("stalls")
        eventually(Path("stalled").exists)
        client.cancel(task_id)
        client.wait(task_id, timeout=30)
        Path("nvml").write_text("")
        assert client.wait(client.submit(["true"]), timeout=30)[0]["state"] == "done"
        assert client.status()["devices"][0]["trainer_peak_bytes"] == 2**30  # its own, and none of the task's


def test_a_trainer_that_was_not_launched_is_told_how_to_get_the_guard(stand_in_gpu):
    with running_agent([stand_in_gpu]), trainer(stand_in_gpu, launched=False) as child:
        eventually(lambda: Client().status()["devices"][0]["trainer"])
        assert Client().status()["devices"][0]["guarded"] is False
        assert "not guarded: start the trainer with `freeride launch`" in cli("status").stdout
        assert child.output().count("Put `freeride launch --` in front") == 1


def test_launch_keeps_the_users_own_preload_and_a_task_gets_no_guard(stand_in_gpu, driver_dir):
    own, client = str(driver_dir / "libkernel.so"), Client()
    submit = (
        "import freeride, os; print(os.environ['LD_PRELOAD'], freeride.Client().submit(['printenv', 'LD_PRELOAD']))"
    )
    with running_agent([stand_in_gpu]), trainer(stand_in_gpu, launched=False):
        launched = cli("launch", "--", sys.executable, "-c", submit, env=os.environ | {"LD_PRELOAD": own})
        preload, task_id = launched.stdout.split()
        client.wait(task_id, timeout=60)
    assert preload == f"{own}:{binaries.GUARD_LIBRARY}"
    assert client.logs(task_id).strip().split(":")[1:] == [own]


@pytest.mark.parametrize(
    ("fault", "words"),
    [("no-memory", "NVML gives no memory figure"), ("exclusive", "exclusive-process"), ("mig", "MIG")],
)
def test_no_task_starts_on_a_gpu_that_cannot_be_protected(stand_in_gpu, fault, words):
    Path("nvml").write_text(fault)
    client = Client()
    with running_agent([stand_in_gpu]), trainer(stand_in_gpu, launched=True):
        task_id = client.submit(["true"])
        eventually(lambda: client.status()["devices"][0]["bubble_s"] > 3.5)
        assert task_status(client, task_id)["state"] == "queued"
        assert words in task_status(client, task_id)["reason"]
        assert words in client.status()["devices"][0]["remark"]


def test_tasks_go_when_nvml_stops_giving_a_figure(stand_in_gpu):
    client = Client()
    with running_agent([stand_in_gpu]), trainer(stand_in_gpu, launched=True):
        task_id = client.submit([*USER, "holds", 1])
        eventually(lambda: client.logs(task_id))
        Path("nvml").write_text("no-memory")
        eventually(lambda: task_status(client, task_id)["state"] == "queued")
        assert "evicted: NVML gives no memory figure" in task_status(client, task_id)["reason"]


@pytest.mark.parametrize(("options", "is_served"), [([], True), (["--devices=0,1"], True), (["--devices=0"], False)])
def test_one_unreadable_gpu_does_not_keep_the_training_from_starting(stand_in_gpu, options, is_served):
    Path("nvml").write_text("first-is-lost")
    result = cli("launch", *options, "--", "sh", "-c", f"{sys.executable} -m freeride status; echo trained")
    assert (result.returncode, result.stdout.endswith("trained\n")) == (0, True)
    assert (stand_in_gpu in result.stdout) == is_served


def test_under_mig_no_cores_are_served_instead(stand_in_gpu):
    result = cli("launch", "--", "echo", "trained", env=os.environ | {"CUDA_VISIBLE_DEVICES": "MIG-1234"})
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert "lends only whole GPUs" in result.stderr
