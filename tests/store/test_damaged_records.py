"""A stored file that cannot be read costs only its own task, and those that were to run after it."""

import json
import shutil
from pathlib import Path

import pytest

from freeride import Client, FreeRideError
from freeride.agents.temporary import running_agent
from freeride.store.queue import Store
from tests.helpers import CORE, cli, eventually, task_status, trainer

pytestmark = pytest.mark.lane("untimed")


def rewrite(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def make_it_a_folder(path):
    path.unlink()
    path.mkdir()


LOSSES = {
    "is damaged": lambda record: record.write_text(record.read_text()[:40]),
    "from a newer FreeRide": lambda record: rewrite(record, lambda fields: fields.update(format_version=3)),
    "was removed": lambda record: shutil.rmtree(record.parent),
    "Is a directory": make_it_a_folder,
}


@pytest.mark.parametrize("agent_knew_it", [False, True])
def test_a_task_does_not_run_after_one_whose_record_is_lost(paths, agent_knew_it):
    client = Client()
    earlier = [client.submit(["true"], device="cpu:4095") for _ in LOSSES]  # no agent serves that core
    later = [client.submit(["touch", "ran"], after=each) for each in earlier]
    last = client.submit(["touch", "ran"], after=later[0])

    def lose_them():
        for task_id, lose in zip(earlier, LOSSES.values(), strict=True):
            lose(paths.state / "tasks" / task_id / "task.json")

    if not agent_knew_it:
        lose_them()
    with running_agent([CORE]), trainer():
        if agent_knew_it:
            lose_them()
        tasks = client.wait(*later, last, timeout=30)
    assert [task["state"] for task in tasks] == ["failed"] * 5
    for task, task_id, cause in zip(tasks, earlier, LOSSES, strict=False):
        assert task_id in task["reason"] and cause in task["reason"]
    assert "was removed" in cli("run", "--resume", later[2]).stderr
    assert not Path("ran").exists()


def test_a_task_that_has_started_no_longer_needs_the_one_before_it(paths):
    client = Client()
    first = client.submit(["true"])
    second = client.submit(["sh", "-c", "[ $FREERIDE_ATTEMPT = 3 ]"], after=first)
    with running_agent([CORE]), trainer():
        client.wait(second, timeout=60)
        shutil.rmtree(paths.state / "tasks" / first)
        client.retry(second)
        assert client.wait(second, timeout=60)[0]["attempts"] == 2
    assert cli("run", "--resume", second).returncode == 0


def test_every_field_of_a_record_is_checked(paths):
    store, task_id = Store(paths.state), Client().submit(["true"])
    path = store.directory(task_id) / "task.json"
    sound = path.read_text()
    changes = [
        *(lambda fields, name=name: fields.update({name: [[]]}) for name in json.loads(sound)),
        *(lambda fields, name=name: fields.pop(name) for name in json.loads(sound)),
        *(lambda fields, name=name: fields["request"].update({name: [[]]}) for name in json.loads(sound)["request"]),
        lambda fields: fields.update(failures=-1),
        lambda fields: fields.update(steps=10**30),
        lambda fields: fields.update(id="t" + "0" * 14),
        lambda fields: fields["request"].update(argv=[]),
        lambda fields: fields["request"].update(after=["../../elsewhere"]),
        lambda fields: fields["request"].update(aftfr=fields["request"].pop("after")),
    ]
    for change in changes:
        path.write_text(sound)
        rewrite(path, change)
        with pytest.raises(FreeRideError, match="is damaged"):
            store.read(task_id)


def test_what_a_submitter_may_give_is_never_taken_for_damage(paths):
    task_id = Client().submit(["echo", "caf\udce9"], env={"A": "\udcff"}, priority=-5, time_limit="999999999d")
    with Store(paths.state).claim(task_id) as claim:
        assert (claim.record.request.argv[1], claim.environment()["A"]) == ("caf\udce9", "\udcff")


def test_a_bad_record_is_named_in_status_and_its_task_runs_once_it_is_mended(paths):
    client = Client()
    bad, without_variables, good = (client.submit(["true"]) for _ in range(3))
    record = paths.state / "tasks" / bad / "task.json"
    rewrite(record, lambda fields: fields["request"].update(priority="high"))
    rewrite(paths.state / "tasks" / without_variables / "environment", lambda fields: fields.update(variables=7))
    assert bad in cli("status").stdout
    with running_agent([CORE]), trainer():
        failed, done = client.wait(without_variables, good, timeout=60)
        assert (done["state"], failed["state"], "is damaged" in failed["reason"]) == ("done", "failed", True)
        (entry,) = client.status()["unreadable"]
        assert (entry["id"], "request.priority" in entry["reason"]) == (bad, True)
        assert entry["reason"] in cli("status").stdout
        rewrite(record, lambda fields: fields["request"].update(priority=1))
        eventually(lambda: not client.status()["unreadable"])
        eventually(lambda: task_status(client, bad)["state"] == "done")
