"""`--lend-silent`, `--lend-memory` and idle tasks on a real GPU, with unmodified PyTorch programs."""

import contextlib
import re
import statistics
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest

from bench.harness.supervised import Supervised
from freeride.agents.policy.memory import headroom_bytes
from freeride.agents.temporary import running_agent
from freeride.bus import native
from freeride.bus.page import Page
from freeride.client import Client
from freeride.store.records import Memory
from freeride.system import binaries, devices
from freeride.system.paths import make_private
from freeride.system.processes import Child
from tests.helpers import PROGRAMS, ROOT, eventually, is_gone, task_status
from tests.helpers import trainer as marking_trainer
from tests.native import test_swap
from tests.native.test_time_slices import SILENCE_US

pytestmark = pytest.mark.gpu
G, S = 2**30, 10**9
PROGRAM = str(PROGRAMS / "idle_gpu.py")
SERVER = str(ROOT / "bench/idle_cases/server.py")
LAUNCH = ["-m", "freeride", "launch", "--", sys.executable]
SILENT = ["--lend-silent=200ms", "--max-slowdown=off"]


@pytest.fixture
def gpu(monkeypatch):
    found = devices.visible_gpus()[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", found)
    return found


class Trainer(Child):
    def __init__(self, before=(), environment=None):
        super().__init__([*before, PROGRAM, "trainer"], environment, talks=True)

    def do(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline().strip()
        assert answer, self.output()
        return answer


def assert_as_alone(output, *arguments):
    """Every loss, and the memory at the end."""
    lines = [line for line in output.splitlines() if line.startswith(("step ", "result "))]
    assert lines and lines[-1].startswith("result "), output[-2000:]
    alone = subprocess.check_output([sys.executable, PROGRAM, "task", *map(str, arguments), lines[-1].split()[1]])
    assert lines == alone.decode().splitlines()


class Rig(test_swap.Rig):
    def start(self, *arguments):
        command = [sys.executable, PROGRAM, "task", *arguments]
        self.task = self._stack.enter_context(Supervised(self.page, 1, command, Path("log"), FREERIDE_SWAPS="1"))
        self.slot = self.task.slot
        self.slot.host, self.slot.swap_room_bytes = native.HOST_HELD, 16 * G
        self.lend()
        self.let_it_train()

    def steps(self):
        assert not is_gone(self.task.pid), self.task.output()[-2000:]
        return self.task.output().count("step ")

    def let_it_train(self):
        earlier = self.steps()
        eventually(lambda: self.steps() > earlier + 20)

    def finish(self):
        Path("finish").touch()
        eventually(lambda: self.task.has_ended() or "result " in self.task.output())
        return self.task.output()


@pytest.fixture
def rig(gpu, paths):
    make_private(paths.live)
    with contextlib.ExitStack() as stack:
        yield Rig(Page.create(paths.page(gpu)), paths.live, stack)


def test_a_silent_program_lends_and_its_losses_are_unchanged(gpu, paths):
    orders, client = ["train", "capture", "train", "capture", "train"], Client()
    with Trainer() as alone:
        expected = [alone.do(order) for order in ["train", *orders]]
    task_id = client.submit([sys.executable, PROGRAM, "task", "plain", 1])

    def wait_for_side_work():
        earlier = client.logs(task_id).count("step ")
        eventually(lambda: client.logs(task_id).count("step ") > earlier + 20)

    with running_agent([gpu], *SILENT), Trainer(LAUNCH) as trainer:
        losses, page = [trainer.do("train")], Page(paths.page(gpu))
        for order in orders:
            wait_for_side_work()
            eventually(lambda: page.slot(1).slice_us == SILENCE_US)
            closed_before = page.fields.bubble_count
            losses.append(trainer.do(order))
            assert page.fields.bubble_count > closed_before
        assert losses == expected

        wait_for_side_work()
        queued_ns = time.monotonic_ns()
        trainer.do("run-ahead", 2)
        assert eventually(page.open_bubble).open_ns > queued_ns + 2 * S
        wait_for_side_work()
        assert task_status(client, task_id)["attempts"] == 1


@pytest.mark.parametrize(
    ("kind", "allocator"),
    [("plain", ""), ("plain", "expandable_segments:True"), ("plain", "backend:cudaMallocAsync"), ("graph", "")],
)
def test_a_swapped_task_ends_as_it_does_alone(rig, gpu, monkeypatch, kind, allocator):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    rig.start(kind, 2)
    for _ in range(3):
        freed_bytes = devices.gpu_memory(gpu).free_bytes + 2 * G
        rig.swap_out()
        eventually(lambda: devices.gpu_memory(gpu).free_bytes >= freed_bytes, 10)  # noqa: B023
        rig.swap_in()
        rig.let_it_train()
    assert_as_alone(rig.finish(), kind, 2)


def test_pinned_memory_is_given_back_while_the_task_trains(rig):
    rig.start("graph", 2)
    eventually(lambda: rig.slot.gpu_users[0].pinned_bytes >= 2 * G)
    rig.slot.swap_room_bytes = 3 * G
    eventually(lambda: rig.slot.gpu_users[0].pinned_bytes == 3 * G // 2)
    rig.swap_out()  # one part straight to pinned memory, and one through the buffers
    rig.swap_in()
    earlier_bytes, rig.slot.swap_room_bytes = rig.host_bytes(), 0
    eventually(lambda: earlier_bytes - rig.host_bytes() > 1.4 * G)
    rig.let_it_train()
    assert_as_alone(rig.finish(), "graph", 2)


def test_the_guard_has_a_held_task_swapped_and_not_killed(rig, gpu, paths):
    guard = {"LD_PRELOAD": str(binaries.GUARD_LIBRARY), "FREERIDE_GUARD": str(paths.live)}
    rig.start("plain", 6)
    rig.page.close()
    with Trainer(environment=guard) as trainer:
        trainer.do("train")
        trainer.do("keep", devices.gpu_memory(gpu).free_bytes + 3 * G)
        eventually(lambda: rig.slot.swap == native.SWAP_OUT, 10)
        assert not is_gone(rig.task.pid)
    rig.swap_in()
    rig.let_it_train()
    assert_as_alone(rig.finish(), "plain", 6)


def test_a_task_that_shares_a_tensor_is_restarted_once_and_finishes(gpu):
    client = Client()
    task_id = client.submit([sys.executable, PROGRAM, "shares"])
    with running_agent([gpu], *SILENT, "--lend-memory"), Trainer(LAUNCH) as trainer:
        trainer.do("train")
        (status,) = client.wait(task_id, timeout=120)
    assert (status["state"], status["attempts"]) == ("done", 2), client.logs(task_id)
    assert "mean 2.0" in client.logs(task_id)


def test_a_trainers_cache_is_lent_in_its_long_waits(gpu):
    """The trainer leaves room for the task's context, and for little more."""
    client, cached_bytes, wait_s = Client(), 16 * G, 8
    with running_agent([gpu], *SILENT, "--lend-memory"), Trainer(LAUNCH) as trainer:
        trainer.do("train")
        memory = devices.gpu_memory(gpu)
        peak_bytes = memory.free_bytes - headroom_bytes(Memory.GPU, memory.total_bytes) - 2 * G
        trainer.do("keep", peak_bytes - cached_bytes)
        trainer.do("train", cached_bytes)
        task_id = client.submit([sys.executable, PROGRAM, "task", "plain", 4], gpu_memory="6G")
        for _ in range(10):  # two for the forecast, and the rest for the task's start
            time.sleep(wait_s)
            trainer.do("train", cached_bytes)
            if "step " in client.logs(task_id):
                break
        assert (status := task_status(client, task_id))["swapped_bytes"] >= 4 * G, status["reason"]
        Path("finish").touch()
        time.sleep(wait_s)
        trainer.do("train", cached_bytes)
        status = task_status(client, task_id)
    assert (status["state"], status["attempts"]) == ("done", 1), status["reason"]
    assert_as_alone(client.logs(task_id), "plain", 4)


def test_an_idle_server_hands_its_bubbles_on_and_answers_in_the_next(gpu, paths):
    client = Client()
    with running_agent([gpu], "--max-slowdown=off"), marking_trainer(gpu):
        page = Page(paths.page(gpu))
        server_id = client.submit([sys.executable, SERVER], gpu_memory="2G", priority=1)
        port = int(eventually(lambda: re.search(r"port (\d+)\n", client.logs(server_id)), 120)[1])
        batch_id = client.submit([sys.executable, PROGRAM, "task", "plain", 1], gpu_memory="3G")
        eventually(lambda: "step 20 " in client.logs(batch_id), 120)

        server, batch = page.slot(1), page.slot(2)
        server_used_ns, batch_used_ns = server.used_ns, batch.used_ns
        eventually(lambda: batch.used_ns > batch_used_ns + S)
        assert server.is_idle and server.used_ns == server_used_ns

        bubbles_waited = []
        for _ in range(9):
            eventually(lambda: server.is_idle and page.owner == 2)
            with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                count = page.fields.bubble_count
                connection.request("GET", "/")
                assert float.fromhex(connection.getresponse().read().decode()) > 0
                bubbles_waited.append(page.fields.bubble_count - count)
        assert statistics.median(bubbles_waited) <= 1
        assert server.used_ns > server_used_ns
