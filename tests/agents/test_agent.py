"""A real agent, trainer and side tasks, each in its own process."""

import asyncio
import bisect
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import msgpack
import psutil
import pytest
import zmq

import freeride
from freeride.agents.temporary import running_agent
from freeride.bus import messages
from tests.helpers import CORE, eventually, is_gone, is_stopped, task_status, trainer, write

pytestmark = pytest.mark.lane("sleepy")

TICKER = """
    import sys, time, freeride

    def tick():
        start_s = time.monotonic()
        while time.monotonic() < start_s + 0.002:
            pass
        print(start_s)

    @freeride.task
    async def ticks(ctx, count: int):
        async for _ in ctx.steps(range(count)):
            tick()

    if __name__ == "__main__":
        for _ in range(int(sys.argv[1])):
            tick()
"""
FAMILY = """
    import subprocess, sys, time
    for detached in (False, True):
        print(subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"], start_new_session=detached).pid)
    time.sleep(1000)
"""


def finish(client, task_id):
    return client.wait(task_id, timeout=120)[0]


def start_family(client):
    task_id = client.submit([sys.executable, write("family.py", FAMILY)])
    eventually(lambda: len(client.logs(task_id).split()) == 2)
    return task_id, [task_status(client, task_id)["pid"], *map(int, client.logs(task_id).split())]


@pytest.mark.parametrize(
    "task", [["ticker.py:ticks", 200], [[sys.executable, "ticker.py", 200]]], ids=["steps", "command"]
)
@pytest.mark.lane("alone")
def test_work_falls_inside_bubbles(client, task):
    write("ticker.py", TICKER)
    with trainer(compute_s=0.05, wait_s=0.05) as training:
        task_id = client.submit(*task)
        status = finish(client, task_id)
        eventually(lambda: float(training.output().split()[-1]) > float(client.logs(task_id).split()[-1]))
        edges_s = list(map(float, training.output().split()))
    ticks_s = list(map(float, client.logs(task_id).split()))
    assert (status["state"], status["exit_code"], status["attempts"], len(ticks_s)) == ("done", 0, 1, 200)
    assert sum(bisect.bisect(edges_s, tick_s) % 2 for tick_s in ticks_s) >= 194


def test_a_step_longer_than_any_bubble_still_ends(client):
    source = """
        import time, freeride

        @freeride.task
        def slow(ctx):
            for _ in ctx.steps(range(3)):
                end_s = time.process_time() + 0.1
                while time.process_time() < end_s:
                    pass
    """
    with trainer(wait_s=0.02):
        status = finish(client, client.submit(write("slow.py", source) + ":slow"))
    assert (status["state"], status["steps"], status["total"]) == ("done", 3, 3)


def test_a_wait_with_no_forecast_is_lent_too(client):
    with trainer(wait_s=1000):
        assert finish(client, client.submit(write("ticker.py", TICKER) + ":ticks", 50))["state"] == "done"


def test_tasks_wait_for_a_trainer_before_and_after(client):
    task_id = client.submit(write("ticker.py", TICKER) + ":ticks", 10**9)
    assert task_status(client, task_id)["state"] == "queued"
    assert "no trainer" in task_status(client, task_id)["reason"]
    for _ in range(2):
        before = task_status(client, task_id)["steps"]
        with trainer(wait_s=0.5):  # killed inside a bubble, most likely
            eventually(lambda: task_status(client, task_id)["steps"] > before + 20)  # noqa: B023
            assert client.status()["devices"][0]["trainer"]
        eventually(lambda: "no trainer" in (task_status(client, task_id)["reason"] or ""))
        time.sleep(0.5)  # the dead trainer's last lease runs out
        held = task_status(client, task_id)
        time.sleep(0.3)
        assert task_status(client, task_id)["steps"] == held["steps"]
        assert held["state"] == "running"


def test_a_device_with_two_trainers_is_not_lent(client):
    with trainer() as first:
        task_id = client.submit(write("ticker.py", TICKER) + ":ticks", 10**9)
        eventually(lambda: task_status(client, task_id)["steps"])
        with trainer():
            eventually(lambda: "several trainers" in (task_status(client, task_id)["reason"] or ""))
            time.sleep(0.1)
            held = task_status(client, task_id)["steps"]
            time.sleep(0.3)
            assert task_status(client, task_id)["steps"] == held
            first.process.kill()
            eventually(lambda: task_status(client, task_id)["steps"] > held)


@pytest.mark.parametrize("end_signal", [signal.SIGKILL, signal.SIGTERM])
def test_the_agent_may_come_late_die_and_come_back(end_signal):
    client = freeride.Client()
    with trainer() as training:
        eventually(training.output)
        for _ in range(2):
            with running_agent([CORE]) as agent:
                task_id, pids = start_family(client)
                agent.process.send_signal(end_signal)
                eventually(lambda: all(map(is_gone, pids)))  # noqa: B023
            client.cancel(task_id)
            printed = len(training.output())
            eventually(lambda: len(training.output()) > printed)  # noqa: B023


def test_children_are_stopped_too_and_need_no_agent_for_it(client, agent):
    with trainer(compute_s=0.5, wait_s=0.5):
        task_id, pids = start_family(client)
        agent.process.send_signal(signal.SIGSTOP)
        for _ in range(2):
            eventually(lambda: all(map(is_stopped, pids)))
            eventually(lambda: not any(map(is_stopped, pids)))
        agent.process.send_signal(signal.SIGCONT)
        client.cancel(task_id)
        assert finish(client, task_id)["state"] == "cancelled"
    assert all(map(is_gone, pids))


def test_a_task_dies_with_its_supervisor(client):
    with trainer():
        task_id = client.submit(["sleep", "1000"], retries=0)
        pid = eventually(lambda: task_status(client, task_id)["pid"])
        psutil.Process(pid).parent().kill()
        assert finish(client, task_id)["reason"] == "its supervisor died"
        eventually(lambda: is_gone(pid))
        assert finish(client, client.submit(["true"]))["state"] == "done"


@pytest.mark.slow
@pytest.mark.parametrize(("handler", "exit_code"), [("lambda *_: sys.exit(7)", 7), ("signal.SIG_IGN", -9)])
def test_cancel_is_sigterm_then_sigkill_even_with_no_trainer(client, handler, exit_code):
    program = f"import signal, sys, time; signal.signal(signal.SIGTERM, {handler}); print('ready'); time.sleep(1000)"
    with trainer():
        task_id = client.submit([sys.executable, "-c", program])
        eventually(lambda: client.logs(task_id))
    client.cancel(task_id)
    status = finish(client, task_id)
    assert (status["state"], status["exit_code"]) == ("cancelled", exit_code)


@pytest.mark.parametrize("kind", ["", "async "])
def test_a_cancelled_task_cleans_up(client, kind):
    source = f"""
        import itertools, freeride

        @freeride.task
        {kind}def endless(ctx):
            try:
                {kind}for _ in ctx.steps(itertools.count()):
                    pass
            finally:
                print("cleaned up")
    """
    with trainer():
        task_id = client.submit(write("endless.py", source) + ":endless")
        eventually(lambda: task_status(client, task_id)["steps"])
        client.cancel(task_id)
        assert finish(client, task_id)["state"] == "cancelled"
    assert client.logs(task_id) == "cleaned up\n"


def test_failures_reach_status_and_logs(client):
    source = """
        import freeride

        @freeride.task
        def broken(ctx):
            for number in ctx.steps(range(5)):
                if number == 2:
                    raise ValueError("bad batch\\nof two lines")
    """
    with trainer():
        raised, exited, killed = client.wait(
            task_id := client.submit(write("broken.py", source) + ":broken"),
            client.submit(["sh", "-c", "echo disk full >&2; exit 3"]),
            client.submit(["sh", "-c", "kill -SEGV $$"], retries=0),
        )
    assert (raised["state"], raised["steps"], raised["reason"]) == ("failed", 2, "ValueError: bad batch of two lines")
    assert 'broken.py", line 8, in broken' in client.logs(task_id)
    assert (exited["exit_code"], exited["reason"]) == (3, "exited with status 3: disk full")
    assert killed["reason"].startswith("killed by signal 11")


def test_a_task_whose_directory_is_gone_fails_alone(client, monkeypatch, tmp_path):
    os.mkdir("gone")
    monkeypatch.chdir("gone")
    task_id = client.submit(["true"])
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("gone")
    with trainer():
        assert "is gone" in finish(client, task_id)["reason"]
        assert finish(client, client.submit(["true"]))["state"] == "done"


def test_a_task_gets_the_submitters_world_less_the_launchers(client, monkeypatch):
    for name in ("RANK", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "KEPT"):
        monkeypatch.setenv(name, "1")
    program = "import json, os, sys\n"
    program += "print(json.dumps([dict(os.environ), os.getcwd(), sys.argv[1], *os.sched_getaffinity(0)]))"
    with trainer():
        task_id = client.submit([sys.executable, "-c", program, "$(echo no shell) *"], env={"ADDED": "a=b"})
        finish(client, task_id)
    environment, *rest = json.loads(client.logs(task_id))
    assert rest == [os.getcwd(), "$(echo no shell) *", int(CORE[4:])]
    assert [environment[name] for name in ("KEPT", "ADDED", "FREERIDE_ATTEMPT")] == ["1", "a=b", "1"]
    assert not environment.keys() & {"RANK", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"}
    assert Path(environment["FREERIDE_TASK_DIR"]).is_dir()


def test_async_client(client):
    async def scenario():
        remote = freeride.AsyncClient()
        quick, endless = await remote.submit(["echo", "hello"], name="greeting"), await remote.submit(["sleep", "1000"])
        with pytest.raises(TimeoutError, match="is still"):
            await remote.wait(endless, timeout=0.05)
        await remote.wait(quick)
        await remote.cancel(endless)
        await remote.wait(endless)
        return await remote.logs(quick), [(task["name"], task["state"]) for task in (await remote.status())["tasks"]]

    with trainer():
        assert asyncio.run(scenario()) == ("hello\n", [("greeting", "done"), ("sleep", "cancelled")])


def test_bad_messages_leave_the_agent_serving(client, paths):
    with zmq.Context() as context, context.socket(zmq.DEALER) as control, context.socket(zmq.XPUB) as events:
        events.connect(paths.events_endpoint)
        events.recv()  # the subscription
        control.connect(paths.control_endpoint)
        for data in (
            b"",
            b"\xc1",
            msgpack.packb([9, "Status", None]),
            messages.encode(messages.BubbleOpened("x", 1, 1, 1)),
        ):
            events.send(data)
            control.send(data)
            assert msgpack.unpackb(control.recv())[1] == "Refusal"
    assert client.status()["tasks"] == []


def test_the_agent_is_light_and_private(agent, paths):
    process = psutil.Process(agent.process.pid)
    assert not [found.path for found in process.memory_maps() if "torch" in found.path or "cupy" in found.path]
    assert process.net_connections("inet") == []
    assert {directory.stat().st_mode & 0o777 for directory in (paths.home, paths.live, paths.state)} == {0o700}
    agent.close()
    assert agent.process.returncode == 0
    assert not paths.live.exists()


def test_a_long_odd_directory_works(monkeypatch, tmp_path):
    monkeypatch.setenv("FREERIDE_DIR", str(tmp_path / ("a long: name " * 12)))
    with running_agent([CORE]), trainer():
        client = freeride.Client()
        assert finish(client, client.submit(["true"]))["state"] == "done"
