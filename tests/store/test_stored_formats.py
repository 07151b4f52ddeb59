"""What version 1 of each format holds, spelt out. These must open in every later version."""

import hashlib
import json
import pickle
import random
import signal
import sys
from pathlib import Path

import pytest

from freeride import Client
from freeride.agents.temporary import running_agent
from freeride.store.queue import Store
from freeride.worker.pacing import Pacer
from freeride.worker.runner import run_task
from tests.helpers import CORE, LEDGER, cli, trainer

pytestmark = pytest.mark.lane("sleepy")

TASK_ID = "t6b2e8f3f9a61c0"
RECORD = """{"format_version": 1, "id": "t6b2e8f3f9a61c0", "submitted_ns": 1, "state": "running", "reason": null,
"request": {"name": "greet", "argv": ["/bin/sh", "-c", "echo $WHO"], "cwd": "/", "iterative": false, "gate": true,
    "priority": 0, "device": null, "memory_bytes": {"GPU": 1073741824}, "after": [], "retries": null,
    "time_limit_ns": null},
"node": "elsewhere", "device": "cpu:0", "gated": false, "run": "0f", "attempts": 1, "failures": 0, "overruns": 0,
"steps": 0, "total": null, "granted_ns": 5, "exit_code": null, "least_bytes": {"host": 1048576},
"measured": {"memory_bytes": {"host": 1048576}, "step_ns": 0}}"""


def test_a_queue_of_version_1_runs(paths):
    for folder in ("tasks", f"tasks/{TASK_ID}", "index", "index/open"):
        (paths.state / folder).mkdir(mode=0o700, parents=True)
    folder = paths.state / "tasks" / TASK_ID
    (folder / "task.json").write_text(RECORD)
    (folder / "environment").write_text('{"format_version": 1, "variables": {"WHO": "again"}}')
    (folder / "log.0").write_text("once\n")
    (paths.state / "index/open" / TASK_ID).touch()
    with running_agent([CORE]), trainer():
        assert Client().wait(TASK_ID, timeout=60)[0]["attempts"] == 2
    assert Client().logs(TASK_ID) == "once\nagain\n"


def test_a_checkpoint_of_version_1_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a task adds its folder
    Path("out.txt").write_text("kept\nnot committed\n")
    state = {"states": {"books": {"total": 100}}, "generators": {"python": random.getstate()}}
    Path("state-00").write_bytes(pickle.dumps(state))
    header = {"format_version": 1, "steps": 2, "loops": [2], "last_loop_length": 3, "finished": False}
    files = {"output_bytes": {str(tmp_path / "out.txt"): 5}, "state_file": "state-00", "codec": "pickle"}
    Path("checkpoint.json").write_text(json.dumps(header | files))
    run_task(LEDGER, ["out.txt", "3"], "cpu", Pacer(lambda *_: None), tmp_path)
    assert Path("out.txt").read_text() == "kept\n2 102\n"


def test_a_sharded_task_of_version_1_runs(paths):
    whole_id = "s" + TASK_ID[1:]
    store = Store(paths.state)
    record = json.loads(RECORD) | {"state": "queued"}
    record["request"] |= {"argv": ["/bin/sh", "-c", "echo $FREERIDE_SHARD"]}
    record["request"] |= {"shard": {"whole_id": whole_id, "index": 1, "count": 2}}
    store.create()
    for task_id, name, text in (
        (whole_id, "shards.json", f'{{"format_version": 1, "ids": ["{TASK_ID}"]}}'),
        (TASK_ID, "task.json", json.dumps(record)),
        (TASK_ID, "environment", '{"format_version": 1, "variables": {}}'),
    ):
        store.directory(task_id).mkdir(exist_ok=True)
        (store.directory(task_id) / name).write_text(text)
    assert cli("run", "--device=cpu", "--resume", whole_id).stdout == "1/2\n"


def test_a_watch_as_first_stored_goes_on_where_it_was(paths):
    watch_id, store = "w" + TASK_ID[1:], Store(paths.state)
    request = json.loads(RECORD)["request"] | {"argv": ["/bin/cat", "{}"], "cwd": str(Path.cwd())}
    watch = {"request": request, "pattern": "step-*", "settle_ns": 0, "latest": False, "path_is_in_code": False}
    store.create()
    folder = store.directory(watch_id)
    for name in ("made", "outputs"):
        (folder / name).mkdir(parents=True)
    (folder / "watch.json").write_text(json.dumps({"format_version": 1, "submitted_ns": 1} | watch))
    (folder / "pending.json").write_text('{"format_version": 1, "paths": ["step-1"], "problem": null}')
    (folder / "environment").write_text('{"format_version": 1, "variables": {}}')
    (folder / "outputs" / hashlib.sha256(b"step-2").hexdigest()[:32]).touch()
    (paths.state / "index/watching" / watch_id).touch()
    for name in ("step-1", "step-2"):
        Path(name).write_text(f"weights of {name}\n")
    with running_agent([CORE]), trainer():
        assert cli("wait", "--all", "--timeout=60").returncode == 0
    assert "weights of step-1" in Client().logs(watch_id) and "step-2" not in Client().logs(watch_id)
