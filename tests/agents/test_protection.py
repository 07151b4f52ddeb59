"""Limits, sharing and the off switch, with real processes on a core."""

import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from bench.harness.careless_tasks import ledger_lines
from freeride import Client, FreeRideError
from freeride.agents.temporary import running_agent
from freeride.bus.page import Page
from freeride.client import escapes
from freeride.client.connection import Connection
from freeride.system import host_memory
from freeride.system.paths import Paths
from tests.helpers import CORE, LEDGER, cli, eventually, is_gone, is_stopped, task_status, trainer, write

pytestmark = pytest.mark.lane("sleepy")

ENDLESS = 10**8


def advances(client, task_id, by=30):
    before = task_status(client, task_id)["steps"]
    return eventually(lambda: task_status(client, task_id)["steps"] > before + by)


@pytest.mark.slow
def test_equal_tasks_share_evenly_and_a_higher_one_takes_all(client):
    with trainer():
        first = client.submit(LEDGER, "first.txt", ENDLESS)
        advances(client, first, 300)
        second = client.submit(LEDGER, "second.txt", ENDLESS)
        advances(client, second)

        def granted_s():
            return [task_status(client, each)["granted_s"] for each in (first, second)]

        before = granted_s()
        after = eventually(lambda: sum(now := granted_s()) > sum(before) + 2 and now)
        assert after[0] - before[0] == pytest.approx(after[1] - before[1], abs=0.6)
        advances(client, urgent := client.submit(LEDGER, "urgent.txt", ENDLESS, priority=1))
        before, start_s = granted_s(), task_status(client, urgent)["granted_s"]
        eventually(lambda: task_status(client, urgent)["granted_s"] > start_s + 1)
        assert sum(granted_s()) - sum(before) < 0.3


def test_a_bubble_too_short_for_one_task_goes_to_another(page):
    page.fields.run_queue, page.fields.longest_ns = 0x21, 100 * 10**9
    for owner, need_s in ((1, 50), (2, 1)):
        page.slot(owner).need_ns = need_s * 10**9
    for length_s, owner in ((10, 2), (60, 1)):
        page.open(page.epoch, length_s * 10**9)
        assert page.owner == owner
        page.close()
    page.open(page.epoch, 60 * 10**9)
    assert not page.await_lease(1, 70 * 10**9, True, time.monotonic_ns())
    assert page.owner == 2


def test_preemption_for_memory_loses_nothing(client):
    most = f"{host_memory.Gauge().read().available_bytes * 6 // 10 >> 20}M"
    with trainer():
        low = client.submit(LEDGER, "low.txt", 600, host_memory=most, retries=0)
        advances(client, low)
        urgent = client.submit(["cp", "low.txt", "seen.txt"], host_memory=most, priority=1)
        assert [(task["state"], task["attempts"]) for task in client.wait(urgent, low)] == [("done", 1), ("done", 2)]
    assert 30 < len(Path("seen.txt").read_text().splitlines()) < 600
    assert Path("low.txt").read_text().splitlines() == ledger_lines(600)


def test_the_cap_is_on_the_whole_tree_and_shared_pages_count_once(client):
    source = """
        import os, sys, time
        shared = b"x" * (60 << 20)
        for _ in range(3):
            if os.fork() == 0:
                own = b"y" * (int(sys.argv[1]) << 20)
                break
        time.sleep(1.5)
    """
    with trainer():
        command = [sys.executable, "-S", write("forks.py", source)]
        fits, over = client.wait(*(client.submit([*command, mib], host_memory="150M", retries=3) for mib in (1, 60)))
    assert fits["state"] == "done"
    assert 60 << 20 < fits["host_memory_bytes"] < 150 << 20
    assert (over["state"], over["attempts"]) == ("failed", 1)
    assert over["reason"].startswith("over its host memory limit of 150M")


def test_what_can_never_fit_is_told_why():
    client = Client()
    early = client.submit(["true"], host_memory="900T")
    with running_agent([CORE]), trainer():
        eventually(lambda: "can never fit" in task_status(client, early)["reason"])
        for options, complaint in (({"host_memory": "900T"}, "can never fit"), ({"device": "cpu:999"}, "not serve")):
            with pytest.raises(FreeRideError, match=complaint):
                client.submit(["true"], **options)


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "cache"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        ("0::/a/path/of/the/host", ".", "memory.max", "memory.current", "active_file"),
        ("4:memory:/job", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_a_cgroups_limit_is_the_hosts(membership, folder, limit, usage, cache):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in ((limit, "1000"), (usage, "700"), ("memory.stat", f"anon 5\n{cache} 200"), ("own", membership)):
        Path(folder, name).write_text(text + "\n")
    assert host_memory.Gauge(Path(folder, "own"), Path()).read() == (1000, 500)


def test_a_task_yields_its_cpu_and_is_the_first_to_be_killed_for_memory(client):
    with trainer():
        client.wait(task_id := client.submit(["sh", "-c", "cat /proc/self/oom_score_adj; nice"]))
    assert client.logs(task_id).split() == ["1000", "19"]


def test_needs_are_measured_and_remembered(client, paths):
    with trainer():
        (status,) = client.wait(client.submit(LEDGER, "out.txt", 600))
    assert status["host_memory_bytes"] > 2**20
    assert status["step_s"] >= 0.0005
    with Connection(None).store() as store:
        remembered = store.remembered_needs(store.read(client.submit(LEDGER, "out.txt", 600)).request)
    assert (remembered.memory_bytes["host"], remembered.step_ns / 1e9) == (
        status["host_memory_bytes"],
        status["step_s"],
    )


def test_the_time_limit_counts_granted_time_only(client):
    with trainer(compute_s=0.09, wait_s=0.01):
        within, beyond = (
            client.submit(["sleep", seconds], time_limit=limit) for seconds, limit in ((1, 0.6), (99, 0.1))
        )
        within, beyond = client.wait(within, beyond, timeout=60)
    assert within["state"] == "done"
    assert (beyond["state"], beyond["reason"]) == ("failed", "reached its time limit of 0.1 s")


@pytest.mark.slow
def test_pause_needs_no_agent_that_answers_and_outlasts_it(paths):
    client = Client()
    with trainer():
        with running_agent([CORE]) as agent:
            advances(client, task_id := client.submit(LEDGER, "out.txt", ENDLESS))
            pid, page = task_status(client, task_id)["pid"], Page(paths.page(CORE))
            agent.process.send_signal(signal.SIGSTOP)
            assert cli("pause").returncode == 0
            eventually(lambda: is_stopped(pid))
            before = page.fields.bubble_count, page.slot(1).steps
            agent.process.send_signal(signal.SIGCONT)
            time.sleep(0.5)
            assert (page.fields.bubble_count, page.slot(1).steps) == before
            assert task_status(client, task_id)["state"] == "paused"

            assert cli("pause", "--evict").returncode == 0
            assert is_gone(pid)
            assert len(Path("out.txt").read_text().splitlines()) == task_status(client, task_id)["steps"]
        with running_agent([CORE]):
            time.sleep(0.5)
            assert "paused" in task_status(client, task_id)["reason"]
            assert cli("resume").returncode == 0
            advances(client, task_id)


def test_children_are_found_when_agent_and_supervisor_die_together():
    client = Client()
    task_id = client.submit(["sh", "-c", "setsid sleep 1000 & echo $!; wait"])
    with running_agent([CORE]) as agent, trainer():
        child = int(eventually(lambda: client.logs(task_id)))
        supervisor = psutil.Process(task_status(client, task_id)["pid"]).parent()
        agent.process.send_signal(signal.SIGSTOP)
        supervisor.kill(), agent.process.kill()
    assert not is_gone(child)
    with running_agent([CORE]):
        eventually(lambda: is_gone(child))
        assert task_status(client, task_id)["reason"].startswith("interrupted")


@pytest.mark.parametrize(
    "command",
    [
        ["/usr/bin/docker", "run", "image"],
        ["env", "-u", "HOME", "A=b", "nice", "-n", "5", "timeout", "2h", "podman", "run"],
        ["sudo", "python"],
        ["bash", "-lc", "cd /data&&A=1 docker compose up"],
        ["sh", "-c", "echo start\nsystemd-run --user python"],
    ],
)
def test_a_command_that_would_escape_is_refused(command):
    with pytest.raises(FreeRideError, match="would escape the gate"):
        Client().submit(command)


@pytest.mark.parametrize(
    "command",
    [["python", "docker", "run"], ["sh", "-c", "echo 'a; docker run' ssh"], ["apptainer", "exec"], ["sh", "-c", "'"]],
)
def test_one_that_only_names_a_daemon_is_not(command):
    assert escapes.refuse(command) is None


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_another_user_cannot_submit_read_logs_or_write_the_page(monkeypatch, request):
    """Everything above FreeRide's own folders is open to all here."""
    home = Path(tempfile.mkdtemp(dir="/dev/shm"))
    request.addfinalizer(lambda: shutil.rmtree(home))
    (home / "state").mkdir()
    for folder in (home, home / "state"):
        folder.chmod(0o755)
    monkeypatch.setenv("FREERIDE_DIR", str(home))
    monkeypatch.chdir(home)
    client = Client()
    with running_agent([CORE]), trainer():
        client.wait(task_id := client.submit(["echo", "private"]))
        attempts = [
            lambda: client.submit(["true"]),
            lambda: client.logs(task_id),
            lambda: (home / "state/tasks" / task_id / "log.0").read_text(),
            lambda: (home / "state/index/open" / task_id).touch(),
            lambda: Paths.from_environment().page(CORE).open("r+b").close(),
            lambda: os.stat(Paths.from_environment().live / "control"),
        ]
        os.seteuid(65534)
        try:
            for attempt in attempts:
                with pytest.raises((FreeRideError, PermissionError)):
                    attempt()
        finally:
            os.seteuid(0)
        for attempt in attempts:
            attempt()
