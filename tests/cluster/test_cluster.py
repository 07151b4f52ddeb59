"""Two nodes of a real Ray cluster on loopback, with a DeepSpeed pipeline across both."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from freeride import Client, FreeRideError
from freeride.agents.temporary import running_agent
from freeride.bus import control
from freeride.errors import NoAgent
from freeride.system.paths import Paths
from freeride.system.processes import Child
from tests.helpers import CORE, PROGRAMS, cli, eventually, is_gone, trainer

pytestmark = pytest.mark.lane("untimed")

NUMBERS = f"{PROGRAMS}/sharded_numbers.py:numbers"
PATIENCE_S = 240
# Without the first, Ray swaps 127.0.0.1 for the address of the route to a public name server.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def soon(check):
    def answer():
        with contextlib.suppress(NoAgent):
            if result := check():
                return result
        time.sleep(0.2)  # or the asking would take the core from the cluster
        return None

    return eventually(answer, PATIENCE_S)


def power_cut(*pids):
    """Kills these and all their descendants, and lets none of them react to the others' end."""
    doomed = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            doomed += [root := psutil.Process(pid), *root.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    eventually(lambda: all(is_gone(process.pid) for process in doomed))


class RayCluster:
    def __init__(self, stack):
        self._stack, self._port = stack, free_port()
        self._temp = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # short, for Ray's sockets
        self.address = f"127.0.0.1:{self._port}"

    def start(self, role):
        node = self._stack.enter_context(Child([PROGRAMS / "ray_node.py", role, self._port, self._temp]))
        self._stack.callback(lambda: node.process.poll() is None and power_cut(node.process.pid))
        soon(lambda: node.require_alive("Ray") or "Ray is up" in node.output())
        return node


def start_rank(stack, rank, address):
    group = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    on_cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "FREERIDE_DEVICE": CORE}
    launch = ["-m", "freeride", "launch", "--devices", CORE, "--max-slowdown=off", "--address", address, "--"]
    return stack.enter_context(
        Child([*launch, sys.executable, PROGRAMS / "frameworks/uneven_pipeline.py"], group | on_cpu)
    )


def agent_pid(paths):
    """The agent that `launch` starts is nobody's child, but its log is its stdout."""
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(OSError):
            is_an_agent = "freeride.agents" in (process.info["cmdline"] or ())
            if is_an_agent and Path(f"/proc/{process.pid}/fd/1").readlink() == paths.live / "agent.log":
                return process.pid
    return None


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("head_returns", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_sharded_job_outlives_the_head_and_then_a_node(monkeypatch, tmp_path, head_returns):
    for name, value in (ON_LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}).items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as stack:
        ray = RayCluster(stack)
        with monkeypatch.context() as on_a_node:
            on_a_node.setenv("FREERIDE_STATE_DIR", str(tmp_path / "shared"))
            with_storage = Client(ray.address)
            on_a_node.setenv("FREERIDE_DIR", str(tmp_path / "first"))
            first, first_dir = Client(), Paths.from_environment().home
            first_agent = stack.enter_context(running_agent([CORE], "--max-slowdown=off", "--address", ray.address))
            first_rank = start_rank(stack, 0, ray.address)
            on_a_node.setenv("FREERIDE_DIR", str(tmp_path / "second"))
            second, second_paths = Client(), Paths.from_environment()
            stack.callback(shutil.rmtree, second_paths.live, ignore_errors=True)
            stack.callback(lambda: power_cut(*filter(None, [agent_pid(second_paths)])))
            second_rank = start_rank(stack, 1, ray.address)
        head, worker = ray.start("head"), ray.start("worker")
        client = Client(ray.address)  # it has no agent, and is not told where the queue is

        def lending_nodes():
            return {device["node"] for device in client.status()["devices"] if device["bubbles"] > 10}

        def steps_on(node):
            return sum(task["steps"] for task in node.status()["tasks"] if task["pid"] and task["shard"])

        def see_all_advance():
            for count in (
                lambda: steps_on(first),
                lambda: steps_on(second),
                lambda: second_rank.output().count("loss"),
            ):
                soon(lambda count=count, before=count(): count() > before + 2)  # noqa: B008

        soon(lambda: len(lending_nodes()) == 2)
        with pytest.raises(FreeRideError, match="no agent serves cpu:999"):
            client.submit(["true"], device="cpu:999")
        task_id = client.submit(["sh", "-c", "echo $FREERIDE_PAGE"])
        assert client.wait(task_id, timeout=PATIENCE_S)[0]["state"] == "done"
        assert client.logs(task_id) == f"{second_paths.page(CORE)}\n"  # where the bubbles are

        job = client.submit(NUMBERS, "out.txt", 200, shards=2)
        see_all_advance()
        _, *shards = json.loads(cli("status", "--json", "--address", ray.address, job).stdout)["tasks"]
        assert {shard["node"] for shard in shards} == lending_nodes()

        power_cut(head.process.pid)
        see_all_advance()
        with pytest.raises(NoAgent, match="no Ray head answers"):
            client.status()
        assert with_storage.wait(with_storage.submit(["true"]), timeout=PATIENCE_S)[0]["state"] == "done"

        if head_returns:
            power_cut(worker.process.pid)  # a new head knows nothing of the old one's nodes
            head, worker = ray.start("head"), ray.start("worker")
            soon(lambda: len(lending_nodes()) == 2)
            assert [shard["pid"] for shard in client.status(job)["tasks"][1:]] == [shard["pid"] for shard in shards]
            soon(lambda: first_agent.output().count("cluster: joined") >= 2)
        else:
            client = with_storage

        (lost,) = [task["id"] for task in second.status(job)["tasks"] if task["pid"]]
        soon((tmp_path / "shared/tasks" / lost / "checkpoint/checkpoint.json").exists)
        power_cut(worker.process.pid, second_rank.process.pid, agent_pid(second_paths))
        first_rank.close()  # a pipeline does not survive the loss of a stage, so the training starts anew
        monkeypatch.setenv("FREERIDE_DIR", str(first_dir))
        Path("go").touch()
        with trainer(compute_s=0.001):
            assert client.wait(job, timeout=PATIENCE_S)[0]["state"] == "done"
        assert Path("out.txt").read_text().split() == list(map(str, range(200)))
        assert int(re.findall(r"attempt 2 begins at step (\d+)", client.logs(lost))[0]) > 0

        client.cancel(waiting := client.submit(["true"], after=client.submit(["sleep", "1000"])))
        assert client.wait(waiting, timeout=PATIENCE_S)[0]["state"] == "cancelled"
        client.retry(waiting)
        with pytest.raises(TimeoutError, match="still queued"):
            client.wait(waiting, timeout=0)
        assert "_raylet" not in Path(f"/proc/{first_agent.process.pid}/maps").read_text()
        assert "ray" not in sys.modules


def test_a_bad_address_gets_one_line_and_the_off_switch_needs_no_cluster(monkeypatch, paths):
    for address in ("auto", "ray://head:10001", "head:0"):
        with pytest.raises(FreeRideError, match="is not an address"):
            Client(address)
    monkeypatch.setenv("FREERIDE_ADDRESS", address := f"127.0.0.1:{free_port()}")
    refused = cli("submit", "--", "true")
    assert (refused.returncode, refused.stderr) == (
        1,
        f"freeride: no Ray head answers at {address} (Connection refused)\n",
    )
    assert cli("pause", "--evict").returncode == 0
    launched = cli("launch", "--devices", CORE, "--", "echo", "trained", env=os.environ | {"FREERIDE_ADDRESS": "?"})
    assert (launched.stdout, "stays out of the cluster" in launched.stderr) == ("trained\n", True)
    soon(lambda: not control.agent_is_running(paths))
