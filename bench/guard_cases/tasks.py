"""Two tasks that fill the room beside guard.py's trainer: under a running agent, or under their supervisors alone."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import common
from harness.supervised import Supervised

from freeride.bus.page import Page
from freeride.client import Client
from freeride.errors import FreeRideError
from freeride.system import devices

PROGRAMS = str(Path(__file__).resolve().with_name("programs.py"))
TASK = [sys.executable, "-S", PROGRAMS, "task"]
G = 2**30
HEADROOM_BYTES = 5 * G
SPARE_BYTES = G // 4  # the trainer's peak moves a little, and a context's size is not known beforehand
TIMEOUT_S = 30

Order = Callable[..., Any]  # it gives the trainer an order, and returns the reply
_wait_until = functools.partial(common.wait_until, every_s=0.01, patience_s=TIMEOUT_S)


def _require_holding(outputs: list[str]) -> None:
    if set(outputs) != {"holding\n"}:
        raise FreeRideError(f"a task did not start: {outputs}")


@contextlib.contextmanager
def with_no_agent(page: Page, directory: Path, gpu: str, _order: Order) -> Iterator[None]:
    """As when the agent is stopped."""
    page.fields.memory_wanted_until_ns = 0
    each_bytes = (devices.gpu_memory(gpu).free_bytes - HEADROOM_BYTES) // 2
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(Supervised(page, owner, [*TASK, each_bytes], directory / f"log{owner}-"))
            for owner in (1, 2)
        ]
        for owner, task in enumerate(tasks, 1):
            task.slot.released = 1  # it needs no bubble for its context
            task.slot.gpu_unseen_bytes = G // 2
            page.ring(owner)

        def outputs() -> list[str]:
            return [task.output() for task in tasks]

        _wait_until(lambda: all(outputs()), lambda: f"the tasks to start: {outputs()}")
        _require_holding(outputs())
        yield


@contextlib.contextmanager
def under_the_agent(client: Client, gpu: str, order: Order) -> Iterator[None]:
    """An agent leaves no room beside a trainer that has jumped once. So the trainer comes as a new one each time."""

    def device() -> dict[str, Any]:
        return dict(client.status()["devices"][0])

    def iterate_until(check: Callable[[], object], what: Callable[[], str]) -> None:
        def iterate_and_check() -> object:
            order("iterate")
            return check()

        _wait_until(iterate_and_check, what, every_s=0)

    order("come", gpu)
    iterate_until(lambda: device()["room_bytes"], lambda: f"room: {device()}")
    each_bytes = device()["room_bytes"] // 2 - SPARE_BYTES
    task_ids = [client.submit([*TASK, each_bytes - SPARE_BYTES], gpu_memory=each_bytes) for _ in range(2)]
    iterate_until(lambda: all(map(client.logs, task_ids)), lambda: f"the tasks to start: {client.status()}")
    _require_holding([client.logs(task_id) for task_id in task_ids])
    yield
    client.cancel(*task_ids)
    for task in client.wait(*task_ids, timeout=TIMEOUT_S):
        if task["state"] != "cancelled":
            raise FreeRideError(f"a task was not queued again: it is {task['state']}, {task['reason']}")
    order("leave")
    _wait_until(lambda: not device()["trainer"], lambda: f"the trainer to be forgotten: {device()}")
