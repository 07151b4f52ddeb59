"""Records of format 1, and what an exit makes of a record."""

import json
import os
import shutil

import pytest

from freeride import FreeRideError
from freeride.store import exits
from freeride.store.queue import Store
from freeride.store.records import Record, Request, State
from tests.helpers import ROOT

pytestmark = pytest.mark.lane("untimed")


@pytest.fixture
def first_release(paths):
    store = Store(paths.state)
    store.create()
    for record in (ROOT / "tests/stored/first_release/state/tasks").glob("t*/task.json"):
        store.directory(record.parent.name).mkdir()
        shutil.copy(record, store.directory(record.parent.name))
    return store


def test_a_record_of_format_1_keeps_every_field_and_is_saved_as_format_2(first_release):
    task_ids = first_release.newest_ids(100)
    assert len(task_ids) == 11
    for task_id in task_ids:
        path = first_release.directory(task_id) / "task.json"
        old = json.loads(path.read_text()) | {"granted_ns": 7, "state": "queued"}
        path.write_text(json.dumps(old))
        with first_release.claim(task_id) as claim:
            claim.save(claim.record)
        added = {"format_version": 2, "used_ns": 7, "started_ns": None, "request": old["request"] | {"umask": None}}
        assert json.loads(path.read_text()) == old | added
        assert first_release.read(task_id).describe()["used_s"] == 7e-9


def test_a_record_of_format_1_is_checked_as_strictly(first_release):
    (task_id,) = first_release.newest_ids(1)
    path = first_release.directory(task_id) / "task.json"
    sound = json.loads(path.read_text())
    lacking = [{name: value for name, value in sound.items() if name != lost} for lost in sound]
    foreign = [sound | {"used_ns": 1}, sound | {"request": sound["request"] | {"umask": 0}}, sound | {"request": 7}]
    for fields in lacking + foreign:
        path.write_text(json.dumps(fields))
        with pytest.raises(FreeRideError, match="is damaged"):
            first_release.read(task_id)


@pytest.mark.parametrize(
    ("exit_code", "failure", "options", "earlier_failures", "state", "failures"),
    [
        (0, None, {}, 0, State.DONE, 0),
        (1, "no", {}, 0, State.FAILED, 1),
        (1, "no", {"retries": 1}, 0, State.QUEUED, 1),
        (1, "no", {"retries": 1}, 1, State.FAILED, 2),
        (-9, "killed", {}, 2, State.QUEUED, 3),
        (-9, "killed", {}, 3, State.FAILED, 4),
        (None, "lost", {}, 0, State.QUEUED, 1),
        (-9, "killed", {"retries": 0}, 0, State.FAILED, 1),
        (os.EX_TEMPFAIL, "cannot resume: damaged", {"iterative": True}, 0, State.QUEUED, 0),
        (os.EX_TEMPFAIL, "cannot resume: damaged", {}, 0, State.FAILED, 1),
    ],
)
def test_what_an_exit_means(exit_code, failure, options, earlier_failures, state, failures):
    request = Request("job", ["job"], "/", **{"iterative": False} | options)
    running = Record("t", request, 0, State.RUNNING, run="0f", failures=earlier_failures)
    ended = exits.after_exit(running, exit_code, failure)
    assert (ended.state, ended.failures, ended.reason) == (state, failures, failure)
    assert (ended.exit_code, ended.run) == (exit_code, None)
    without_retries = exits.after_exit(running, exit_code, failure, may_retry=False)
    assert without_retries.state is (State.FAILED if failures > earlier_failures else state)
