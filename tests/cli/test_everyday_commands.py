"""Names, several ids, `prune`, and what `status` and `wait` show. Few of these need an agent."""

import asyncio
import json
import os
import pty
import subprocess
import sys
import threading
import time
import tomllib
import warnings
from pathlib import Path

import pytest

import freeride as package
from freeride import AsyncClient, Client, FreeRideError
from freeride.client import commands
from freeride.store.queue import Store
from tests.cli.in_process import freeride, resume
from tests.helpers import ROOT, eventually, task_status, trainer, write

pytestmark = pytest.mark.lane("untimed")


def states(*options):
    return {task["id"]: task["state"] for task in json.loads(freeride("status", "--json", *options).stdout)["tasks"]}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python a.py --config b.py", "a.py"),
        ("env A=1 /usr/bin/python3.11 -u -W ignore jobs/b.py", "b.py"),
        ("python -m lm_eval --include_path x.py", "lm_eval"),
        ("python -c pass a.py", "python"),
        ("bash -e run.sh", "run.sh"),
        ("torchrun --nproc-per-node 1 train.py -m 3", "train.py"),
        ("uv run python a.py", "a.py"),
        ("./evaluate a.py", "evaluate"),
    ],
)
def test_a_default_name_tells_programs_apart(command, name):
    assert commands.default_name(command.split(), None) == name


def test_a_key_from_before_the_present_default_names_gets_no_warning():
    first = Client().submit([sys.executable, "a.py"], key="k", name="python")
    with warnings.catch_warnings(action="error"):
        assert Client().submit([sys.executable, "a.py"], key="k") == first


def test_a_name_or_the_start_of_an_id_serves_as_the_id():
    client = Client()
    first, second, third = (client.submit([sys.executable, script]) for script in ("a.py", "b.py", "b.py"))
    whole = client.submit(["true"], shards=2, name="split", after="a.py")
    assert list(states("a.py")) == list(states(first[:-1])) == [first]
    assert next(iter(states("split"))) == whole
    for text, candidates in (("b.py", [second, third]), ("t", [first, second, third])):
        refused = freeride("cancel", "a.py", text)
        assert (refused.returncode, all(f"{each} (queued)" in refused.stderr for each in candidates)) == (1, True)
    for text in ("", "c.py", "t" + "0" * 14):
        with pytest.raises(FreeRideError, match="no task has the id"):
            client.cancel("a.py", text)
    assert set(states().values()) == {"queued"}
    assert freeride("cancel", "split", second).returncode == 0
    assert list(states("--state=queued")) == [first, third]
    assert (client.wait("split")[0]["id"], client.logs("split"), client.retry("split")) == (whole, "", None)
    assert "give one of queued" in freeride("status", "--state=finished").stderr


def test_status_of_one_task_is_in_full(paths):
    long_word = "x" * 400
    task_id = Client().submit(["echo", "a b\x1b", long_word], time_limit="2h")
    shown = freeride("status", task_id).stdout
    for fact in (f"echo 'a b\\x1b' {long_word}\n", f"{Path.cwd()}\n", " s ago", "2.0 h", f"{task_id}/log.0"):
        assert fact in shown
    (listed,) = json.loads(freeride("status", "--json").stdout)["tasks"]
    assert (len(listed["command"]), listed["remaining_s"]) == (300, None)
    assert abs(listed["submitted_at"] - time.time()) < 300


def test_all_that_is_queued_runs_in_its_order_and_past_a_failure():
    client = Client()

    def submit(name, **options):
        return client.submit(["sh", "-c", f"echo {name} >> order; [ {name} != bad ]"], **options)

    bad, first = submit("bad"), submit("first")
    doomed, second = submit("doomed", after=bad), submit("second", after=first, priority=2)
    submit("urgent", priority=1)
    client.cancel(dropped := submit("dropped"))
    result = resume("--all")
    assert Path("order").read_text().split() == ["first", "second", "urgent", "bad"]
    assert (result.returncode, [bad in line for line in result.stderr.splitlines()]) == (1, [True, True])
    assert freeride("run", f"--resume={second}", dropped, "--device", "cpu").returncode == 0
    assert freeride("cancel", "--all").returncode == 0
    assert (states()[dropped], states()[doomed], states()[bad]) == ("done", "cancelled", "failed")
    for mistake in ("cancel", f"cancel {bad} --all", "wait", f"wait {bad} --all", "run --all", "run --resume"):
        assert "give either" in freeride(*mistake.split()).stderr


def test_a_signal_stops_the_whole_of_run_resume_all():
    first, second = Client().submit(["sh", "-c", "kill -INT $PPID; exec sleep 60"]), Client().submit(["true"])
    assert "interrupted" in resume("--all").stderr
    assert states() == {first: "queued", second: "queued"}


def test_wait_all_covers_what_is_submitted_meanwhile():
    client, results = Client(), []
    resume(client.submit(["false"]))
    first = client.submit(["true"])
    with pytest.raises(TimeoutError, match=first):
        client.wait(all=True, timeout=0)
    has_begun, look = threading.Event(), Store.all_ids
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "all_ids", lambda store: (look(store), has_begun.set())[0])
        waiter = threading.Thread(target=lambda: results.extend(asyncio.run(AsyncClient().wait(all=True))))
        waiter.start()
        has_begun.wait()
    later = client.submit(["false"])
    resume(later, first)
    waiter.join()
    assert [(task["id"], task["state"]) for task in results] == [(first, "done"), (later, "failed")]
    result = freeride("wait", "--all")
    assert (result.returncode, "2 more had failed before" in result.stderr) == (0, True)


def test_prune_keeps_keys_and_what_other_tasks_need(paths):
    client, store = Client(), Store(paths.state)
    leaves_a_file = ["sh", "-c", "touch $FREERIDE_TASK_DIR/made"]
    plain, needed, recent = (client.submit(leaves_a_file) for _ in range(3))
    keyed, split = client.submit(leaves_a_file, key="k"), client.submit(["true"], shards=2)
    over, watching = (client.submit(["cat", "{}"], each="*.txt", settle=0) for _ in range(2))
    write("a.txt", "")
    resume("--all")
    client.cancel(over)
    client.cancel(dropped := client.submit(["true"], after=needed))
    waiting = client.submit(["true"], after=dropped)
    half = client.submit(["true"], shards=2)
    resume(store.parts(half)[0])
    damaged = client.submit(["true"])
    (store.directory(damaged) / "task.json").write_text("{")
    for path in store.root.glob("tasks/*/*"):
        if path.parent.name != recent:
            os.utime(path, (time.time() - 8 * 86400,) * 2)
    stays = [keyed, needed, recent, dropped, waiting, damaged, watching, half]
    stays += [*store.parts(watching), *store.parts(half)]
    everything = store.all_ids()
    assert sorted(freeride("prune", "--dry-run").stdout.split()) == sorted([plain, keyed, split, over])
    assert (client.prune("9d"), store.all_ids()) == ([], everything)
    assert sorted(asyncio.run(AsyncClient().prune())) == sorted([plain, keyed, split, over])
    assert sorted(os.listdir(store.root / "tasks")) == sorted(stays)
    assert sorted(os.listdir(store.directory(keyed))) == ["lock", "task.json"]
    assert (client.submit(leaves_a_file, key="k"), states()[keyed], client.prune()) == (keyed, "done", [])
    assert (store.directory(needed) / "files/made").exists()
    assert resume(dropped, waiting).returncode == 0


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (package.__version__, freeride("--version").stdout) == (version, f"freeride {version}\n")


def test_the_shell_completes_commands_ids_and_names(monkeypatch):
    task_id = Client().submit([sys.executable, "tune.py"])
    Client().submit(["true"], name="t; rm x")
    monkeypatch.setenv("_FREERIDE_COMPLETE", "complete_bash")

    def completed(line):
        monkeypatch.setenv("COMP_WORDS", line)
        monkeypatch.setenv("COMP_CWORD", str(len(line.split()) - 1))
        return freeride().stdout.split()

    assert (completed("freeride pru"), completed("freeride status --state fa")) == (["prune"], ["failed"])
    assert completed("freeride cancel t")[:2] == ["tune.py", task_id]
    assert len(completed("freeride logs t")) == 3


@pytest.mark.slow
@pytest.mark.lane("sleepy")
def test_a_task_tells_how_it_starts_and_how_long_it_has_left(client):
    source = """
        import os, time, freeride
        print("loading the model")
        while not os.path.exists("loaded"):
            time.sleep(0.01)
        @freeride.task
        def work(ctx):
            for _ in ctx.steps(range(100_000)):
                time.sleep(0.005)
    """
    task_id = client.submit(write("job.py", source) + ":work")
    assert "has no trainer" in freeride("status", task_id).stdout
    with trainer():
        eventually(lambda: "so far; last output: loading the model" in (task_status(client, task_id)["reason"] or ""))
        assert "loading on the host" in freeride("status", task_id).stdout
        Path("loaded").touch()
        remaining_s = eventually(lambda: task_status(client, task_id)["remaining_s"])
        assert remaining_s > 99_000 * 0.005
        assert "Time left  about " in freeride("status", task_id).stdout
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "freeride", "wait", task_id]
        with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}) as waiter:
            os.close(theirs)
            shown = b""
            while b" left" not in shown:
                shown += os.read(ours, 4096)
            assert b"/100000, about" in shown
            assert freeride("cancel", "--all").returncode == 0
        os.close(ours)
    assert waiter.returncode == 1
    assert (client.prune(0), client.status()["tasks"]) == ([task_id], [])
