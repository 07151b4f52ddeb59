"""The durable queue, and what makes a backlog scriptable."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from bench.harness.careless_tasks import ledger_lines
from freeride import Client, FreeRideError
from freeride.agents.temporary import running_agent
from freeride.store import queue, runs
from tests.helpers import CORE, LEDGER, cli, eventually, task_status, trainer

pytestmark = pytest.mark.lane("sleepy")


def stored_bytes(paths):
    return b"".join(path.read_bytes() for path in paths.state.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_backlog_is_submitted_with_no_agent_and_runs_in_its_order(paths):
    client = Client()
    make = client.submit(["sh", "-c", "sleep 0.3; echo 1 2 > edges.txt; echo $TOKEN"], env={"TOKEN": "s3cret"})
    rank = client.submit("pagerank", "edges.txt", "--out=ranks.csv", after=make, priority=5)
    fails = client.submit(["test", "-e", "mended"], env={"KEPT": "for-a-retry"})
    doomed = client.submit(["true"], after=[fails, make])
    client.cancel(dropped := client.submit(["false"], env={"DROPPED": "t0ken"}))
    listing = cli("status", "--json")
    assert (listing.returncode, len(json.loads(listing.stdout)["tasks"])) == (1, 5)
    with running_agent([CORE]), trainer():
        tasks = client.wait(make, rank, fails, doomed, dropped, timeout=60)
        assert [task["state"] for task in tasks] == ["done", "done", "failed", "failed", "cancelled"]
        assert tasks[3]["reason"] == f"task {fails}, which it was to run after, is failed"
        assert b"t0ken" not in stored_bytes(paths)
        assert b'"TOKEN"' not in stored_bytes(paths)
        assert b"for-a-retry" in stored_bytes(paths)
        Path("mended").touch()
        client.retry(fails), client.retry(doomed)
        assert [task["attempts"] for task in client.wait(fails, doomed, timeout=60)] == [2, 1]
        with pytest.raises(FreeRideError, match="is done"):
            client.retry(make)
    assert client.logs(make) == "s3cret\n"
    with running_agent([CORE]):
        assert [task["state"] for task in client.status()["tasks"]] == ["done"] * 4 + ["cancelled"]


def test_submits_with_one_key_make_one_task(paths):
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: Client().submit(["true"], key="../nightly"), range(16)))
    assert ids == set(os.listdir(paths.state / "tasks"))
    assert len(ids) == 1
    assert Client().submit(["true"], key="other") not in ids


def test_a_full_queue_refuses(monkeypatch):
    monkeypatch.setattr(queue, "MAX_UNFINISHED_TASKS", 1)
    Client().submit(["true"])
    with pytest.raises(FreeRideError, match="queue is full"):
        Client().submit(["true"])


@pytest.mark.slow
def test_two_nodes_on_one_state_directory_run_each_task_once(monkeypatch, tmp_path):
    monkeypatch.setenv("FREERIDE_STATE_DIR", str(tmp_path / "shared"))
    first = Client()
    with running_agent([CORE]), trainer():
        monkeypatch.setenv("FREERIDE_DIR", str(tmp_path / "second"))
        with running_agent([CORE]), trainer():
            eventually(lambda: Client().status()["devices"][0]["trainer"])
            script = "echo $0 $FREERIDE_PAGE >> ran.txt; sleep 0.5"
            ids = [first.submit(["sh", "-c", script, str(number)]) for number in range(24)]
            assert {task["state"] for task in Client().wait(*ids, timeout=60)} == {"done"}
            endless = Client().submit(["sleep", "1000"])
            runner = eventually(lambda: [each for each in (first, Client()) if task_status(each, endless)["pid"]])
            assert "is running" in cli("run", "--resume", endless).stderr
            (Client() if runner[0] is first else first).cancel(endless)
            assert first.wait(endless, timeout=60)[0]["state"] == "cancelled"
    numbers, pages = zip(*map(str.split, Path("ran.txt").read_text().splitlines()), strict=True)
    assert (sorted(map(int, numbers)), len(set(pages))) == (list(range(24)), 2)


@pytest.mark.slow
def test_a_stopped_agent_evicts_and_run_resume_finishes_alone():
    client = Client()
    task_id = client.submit(LEDGER, "out.txt", 1500)
    with running_agent([CORE]), trainer():
        eventually(lambda: task_status(client, task_id)["steps"] > 20)
    evicted = len(Path("out.txt").read_text().splitlines())
    assert 20 < evicted < 1500

    with subprocess.Popen([sys.executable, "-m", "freeride", "run", "--resume", task_id]) as alone:
        eventually(lambda: len(Path("out.txt").read_text().splitlines()) > evicted)
        alone.send_signal(signal.SIGINT)
    assert alone.returncode == 1
    assert cli("run", "--resume", task_id).returncode == 0
    assert Path("out.txt").read_text().splitlines() == ledger_lines(1500)
    (status,) = client.wait(task_id, timeout=0)
    assert (status["state"], status["steps"], status["attempts"]) == ("done", 1500, 3)


def test_a_damaged_or_newer_record_is_left_alone_and_the_rest_run(paths):
    client = Client()
    damaged, newer, good = (client.submit(["true"]) for _ in range(3))
    for task_id, text in ((damaged, '{"format_version": 1, "id'), (newer, '{"format_version": 3}')):
        (paths.state / "tasks" / task_id / "task.json").write_text(text)
    with running_agent([CORE]), trainer():
        assert client.wait(good, timeout=60)[0]["state"] == "done"
        for task_id, complaint in ((damaged, "is damaged"), (newer, "newer FreeRide")):
            with pytest.raises(FreeRideError, match=complaint):
                client.status(task_id)
    assert set(os.listdir(paths.state / "index/open")) == {damaged, newer}


def test_a_client_finds_the_agents_state_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("FREERIDE_STATE_DIR", str(tmp_path / "elsewhere"))
    with running_agent([CORE]):
        monkeypatch.setenv("FREERIDE_STATE_DIR", str(tmp_path / "wrong"))
        with pytest.raises(FreeRideError, match="keeps its queue in"):
            Client().submit(["true"])
        monkeypatch.delenv("FREERIDE_STATE_DIR")
        assert (tmp_path / "elsewhere/tasks" / Client().submit(["true"])).is_dir()


def test_a_run_that_a_power_cut_took_out_of_the_index_is_queued_again(paths):
    store, task_id = queue.Store(paths.state), Client().submit(["false"], env={"TOKEN": "s3cret"})
    with store.claim(task_id) as claim:
        runs.begin(claim, CORE, gated=False)
    store.entry("running", task_id).unlink()
    with running_agent([CORE]), trainer():
        assert Client().wait(task_id, timeout=60)[0]["attempts"] == 2
        assert b"s3cret" in stored_bytes(paths)
        Client().cancel(task_id)
        assert b"s3cret" not in stored_bytes(paths)


def test_a_task_cannot_be_claimed_while_its_supervisor_lives(agent, paths):
    with trainer():
        task_id = Client().submit(["sh", "-c", "ls /proc/$$/fd; exec sleep 1000"])
        assert eventually(lambda: Client().logs(task_id)).split() == ["0", "1", "2"]
        supervisor = psutil.Process(task_status(Client(), task_id)["pid"]).parent()
        agent.process.send_signal(signal.SIGSTOP)
        supervisor.suspend()
        agent.process.kill(), agent.process.wait()
        try:
            assert queue.Store(paths.state).claim(task_id) is None
        finally:
            supervisor.resume()
        with queue.Store(paths.state).claim(task_id, patience_s=30) as claim:
            assert claim.record.state == "queued"


def test_a_task_whose_end_is_not_stored_yet_can_be_retried(client, paths):
    """Its first attempt blocks the writing of its record, and fails."""
    with trainer():
        script = '[ $FREERIDE_ATTEMPT = 2 ] || { mkdir "$FREERIDE_TASK_DIR/../task.json.new"; exit 1; }'
        task_id = client.submit(["sh", "-c", script])
        assert client.wait(task_id, timeout=60)[0]["state"] == "failed"
        assert not queue.Store(paths.state).read(task_id).has_ended
        (paths.state / "tasks" / task_id / "task.json.new").rmdir()
        client.retry(task_id)
        assert client.wait(task_id, timeout=60)[0]["state"] == "done"
