"""A task with no work hands its bubbles on, and gets them back when it has some."""

import socket
import statistics
import sys
import time
from pathlib import Path

import pytest

from bench.harness.supervised import Supervised
from freeride.bus import native
from freeride.bus.page import Page
from tests.helpers import CORE, PROGRAMS, eventually, is_stopped, task_status, trainer, write

USER = [sys.executable, "-S", str(PROGRAMS / "stand_in_user.py")]
SERVER = """
    import socket, time
    server = socket.socket(socket.AF_UNIX)
    server.bind("socket")
    server.listen()
    while True:
        with server.accept()[0] as client:
            end_s = time.process_time() + float(client.recv(100))
            while time.process_time() < end_s:
                pass
            client.send(b"done")
"""


def ask_for(work_s):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect("socket")
        connection.send(str(work_s).encode())
        assert connection.recv(100) == b"done"


@pytest.mark.slow
@pytest.mark.lane("sleepy")
def test_an_idle_server_of_higher_priority_leaves_the_bubbles_to_a_batch_task(client, paths):
    page = Page(paths.page(CORE))

    def counts():
        return page.fields.bubble_total_ns, page.slot(1).used_ns, page.slot(2).used_ns

    def shares_used(action):
        before = counts()
        action()
        bubble_ns, *used_ns = (after - earlier for earlier, after in zip(before, counts(), strict=True))
        return [each / bubble_ns for each in used_ns]

    with trainer():
        server = client.submit([sys.executable, "-S", write("server.py", SERVER)], priority=1)
        eventually(Path("socket").exists)
        batch = client.submit(["sh", "-c", "while :; do :; done"])
        eventually(lambda: page.slot(2).used_ns and page.slot(1).is_idle)
        of_server, of_batch = shares_used(lambda: time.sleep(1.5))
        assert of_server == 0 and of_batch > 0.9

        waits = []
        for _ in range(5):
            count = page.fields.bubble_count
            ask_for(0.002)
            waits.append(page.fields.bubble_count - count)
            time.sleep(0.07)
        assert statistics.median(waits) <= 1

        of_server, of_batch = shares_used(lambda: ask_for(0.5))
        assert of_server > 0.8 and of_batch < 0.2
        assert task_status(client, batch)["used_s"] > 1
        told = task_status(client, server)
        assert 0.4 < told["used_s"] < told["granted_s"] - 1.5


@pytest.mark.lane("untimed")
def test_on_a_gpu_the_lease_follows_the_launches(stand_in_gpu, page, tmp_path):
    def start(owner, *arguments):
        return Supervised(page, owner, [*USER, *arguments], tmp_path / f"log{owner}-")

    with start(1, "serves", "request") as server, start(2, "computes", 200, 4) as batch:
        server.slot.host = batch.slot.host = native.HOST_HELD
        page.fields.run_queue = 0x21
        page.open(page.epoch, 1000 * 10**9)
        page.announce()
        eventually(lambda: server.slot.lane_count and server.slot.is_idle and batch.slot.used_ns and page.owner == 2)
        used_ns = server.slot.used_ns
        Path("request").touch()
        eventually(lambda: page.owner == 1 and server.slot.used_ns > used_ns + 20_000_000)
        Path("request").unlink()
        eventually(lambda: page.owner == 2)

        page.close()  # between bubbles an idle task is held like any other
        eventually(lambda: is_stopped(server.pid))
        page.open(page.epoch, 1000 * 10**9)
        assert page.owner == 2
        page.announce()
        eventually(lambda: not is_stopped(server.pid))


@pytest.mark.lane("untimed")
def test_a_task_that_the_gate_does_not_watch_is_never_taken_for_idle(page, tmp_path):
    with Supervised(page, 1, ["sleep", 1000], tmp_path / "log", FREERIDE_GATED="0") as task:
        task.slot.host = native.HOST_HELD
        page.open(page.epoch, 1000 * 10**9)
        page.announce()
        eventually(lambda: task.slot.used_ns > 100_000_000)
        assert not task.slot.is_idle
