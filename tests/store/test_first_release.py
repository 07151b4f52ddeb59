"""Opens a queue, checkpoints and a history that the first release wrote (see stored/write.py), and finishes them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from freeride import Client
from freeride.agents.temporary import running_agent
from tests.helpers import CORE, ROOT, cli, run_alone, trainer

pytestmark = pytest.mark.lane("untimed")

STORED = ROOT / "tests/stored"


@pytest.fixture
def ids(paths, monkeypatch):
    """Lays the files out as they were, and returns the tasks' ids by name."""
    shutil.copytree(STORED / "first_release", paths.home, symlinks=True)
    marks = {b"@ROOT@": paths.home, b"@PYTHON@": sys.executable, b"@SOURCE@": ROOT}
    for path in paths.home.rglob("*"):
        if path.is_dir():
            path.chmod(0o700)  # git keeps neither this nor an empty folder
        elif path.is_file():
            data = path.read_bytes()
            for mark, value in marks.items():
                data = data.replace(mark, str(value).encode())
            path.write_bytes(data)
    (paths.state / "index/cancel").mkdir(exist_ok=True)
    monkeypatch.chdir(paths.home / "work")
    shutil.copy(STORED / "jobs.py", ".")
    return json.loads((paths.home / "ids.json").read_text())


def resumed(task_id):
    result = cli("run", "--device=cpu", "--resume", task_id)
    assert result.returncode == 0, result.stderr
    return result


def assert_as_if_undisturbed(name):
    run_alone(f"jobs.py:{name}", "expected")
    for expected in Path("expected").iterdir():
        assert Path("out", expected.name).read_bytes() == expected.read_bytes()


def test_its_queue_is_listed_whole_and_its_commands_run(ids, paths):
    stored = json.loads(cli("status", "--json").stdout)
    states = {task["id"]: task["state"] for task in stored["tasks"]}
    assert (set(ids.values()) <= states.keys(), stored["unreadable"]) == (True, [])
    assert all(states[ids[name]] == name for name in ("done", "failed", "cancelled"))
    assert json.loads(cli("report", "--json").stdout)["total"]["bubbles"] == 3
    client = Client()
    assert client.submit(["true"], key="nightly") == ids["done"]
    for name in ("sums", "epochs", "fit", "shards", "pagerank"):
        client.cancel(ids[name])
    Path("mended").touch()
    client.retry(ids["failed"]), client.retry(ids["cancelled"])
    with running_agent([CORE]), trainer():
        tasks = client.wait(*(ids[name] for name in ("running", "after", "failed", "cancelled")), timeout=120)
    assert {task["state"] for task in tasks} == {"done"}
    assert (client.logs(ids["running"]), client.logs(ids["after"])) == ("attempt 1\nattempt 2\n", "the submitter\n")


@pytest.mark.parametrize("name", ["sums", "fit"])
def test_a_function_goes_on_from_its_checkpoint(ids, name):
    assert resumed(ids[name]).stdout == "step 4\nstep 5\n"
    assert_as_if_undisturbed(name)


def test_a_checkpoint_without_the_state_between_its_loops_is_not_used(ids):
    assert "starts over" in resumed(ids["epochs"]).stderr
    assert_as_if_undisturbed("epochs")


def test_a_state_that_was_cut_short_is_not_used(ids, paths):
    (state,) = (paths.state / "tasks" / ids["sums"]).glob("checkpoint/state-*")
    state.write_bytes(state.read_bytes()[:-1])
    assert f"{state.name} is damaged" in resumed(ids["sums"]).stderr
    assert_as_if_undisturbed("sums")


def test_a_shard_goes_on_and_is_joined_to_one_that_was_handed_in(ids):
    assert resumed(ids["shards"]).stdout == "step 4\nstep 5\n"
    lines = list(map(json.loads, Path("out/joined").read_text().splitlines()))
    assert lines == [[index, row] for index in range(2) for row in range(6)]


def test_a_built_in_task_goes_on_from_its_checkpoint(ids):
    result = resumed(ids["pagerank"])
    assert "30000 iterations" in result.stdout and "starts over" not in result.stderr
    run_alone("pagerank", "edges.txt", "--iterations=300", "--out=expected.csv")
    found, expected = (np.loadtxt(name, delimiter=",", skiprows=1) for name in ("ranks.csv", "expected.csv"))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
