"""A real DeepSpeed pipeline on two cores that trains all the time, an agent, and the checks after each fault."""

import contextlib
import dataclasses
import io
import os
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from harness import careless_tasks

from freeride.agents.temporary import running_agent
from freeride.client import Client
from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from freeride.errors import FreeRideError
from freeride.system.paths import Paths
from freeride.system.processes import Child

BLOCK_ITERATIONS = 10
LEDGER_ITEMS = 350
TIMEOUT_S = 120
RANK_THAT_SAVES_ON_A_SIGNAL = """
import io, signal, torch
from freeride.demo import rank
torch.save(torch.ones(2), io.BytesIO())  # the first save imports a module, which a nested handler would find half done
signal.signal(signal.SIGUSR1, lambda *_: torch.save(torch.ones(2), io.BytesIO()))
rank.main()
"""


class Violation(Exception):
    pass


def check(condition: object, complaint: str) -> None:
    if not condition:
        raise Violation(complaint)


def until(condition: Callable[[], object], complaint: str, timeout_s: float = TIMEOUT_S) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        check(time.monotonic() < deadline_s, complaint)
        time.sleep(0.01)


class Training:
    """Trains one block over and over with the hooks on, and compares its losses with those of the block alone."""

    def __init__(self, plan: Plan) -> None:
        self.blocks = 0
        self.complaint: str | None = None
        self._plan = plan
        self._alone: list[float] = []
        self._start()

    @property
    def ranks(self) -> list[Child]:
        return self._pipeline.ranks

    def _start(self) -> None:
        self._pipeline = Pipeline(self._plan, program=("-c", RANK_THAT_SAVES_ON_A_SIGNAL))
        self._pipeline.warm_up()
        self._pipeline.order("save")
        if not self._alone:
            _, self._alone = self._pipeline.train(BLOCK_ITERATIONS, hooked=False)
        self._is_ending = False
        self._thread = threading.Thread(target=self._train, daemon=True)
        self._thread.start()

    def _train(self) -> None:
        try:
            while not self._is_ending:
                self._pipeline.order("restore")
                _, losses = self._pipeline.train(BLOCK_ITERATIONS, hooked=True)
                if losses != self._alone:
                    self.complaint = f"the losses differ: {losses} beside {self._alone}"
                self.blocks += 1
        except FreeRideError as error:
            if not self._is_ending:
                self.complaint = f"the training ended: {error}"

    def close(self, first_stage: int = 0) -> None:
        self._is_ending = True
        with contextlib.redirect_stderr(io.StringIO()):
            for rank in (self.ranks[first_stage], self.ranks[1 - first_stage]):
                rank.process.kill()
            self._thread.join()
        self._pipeline.close()

    def kill_and_restart(self, first_stage: int) -> None:
        self.close(first_stage)
        self._start()


class Arena(contextlib.ExitStack):
    def __init__(self, disk: Path, seed: int) -> None:
        super().__init__()
        self.disk = disk
        self.random = random.Random(seed)
        self.paths, self.client = Paths.from_environment(), Client()
        self.devices = [f"cpu:{core}" for core in sorted(os.sched_getaffinity(0))[-2:]]
        self._expected: dict[str, tuple[str, str]] = {}
        self._ledgers: dict[Path, int] = {}
        self._ledger_count = 0
        self.training = Training(dataclasses.replace(Plan.on_cores(self.devices), depth=1, micro_batches=1))
        self.callback(self.training.close)
        until(lambda: self.training.blocks, "the training does not advance with no agent")
        self.start_agent()

    def start_agent(self) -> None:
        self.agent = self.enter_context(running_agent(self.devices))

    def pause_at_random(self) -> None:
        time.sleep(self.random.uniform(0.05, 1.0))

    def status(self, task_id: str) -> dict[str, Any]:
        return dict(self.client.status(task_id)["tasks"][0])

    def submit(self, name: str, *arguments: object, ends: tuple[str, str] = ("done", ""), **options: Any) -> str:
        task_id = self.client.submit(f"{careless_tasks.__file__}:{name}", *map(str, arguments), **options)
        self._expected[task_id] = ends
        return task_id

    def submit_ledger(self, items: int = LEDGER_ITEMS) -> str:
        self._ledger_count += 1
        out = self.disk / f"ledger-{self._ledger_count}"
        task_id = self.submit("ledger", out, items)
        self._ledgers[out] = items
        return task_id

    def suffer(self, fault: Callable[["Arena", str], None]) -> None:
        """Raises Violation unless everything is as if the fault had not happened."""
        self._expected, self._ledgers = {}, {}
        task_id = self.submit_ledger()
        fault_step = self.random.randrange(LEDGER_ITEMS - 60)
        until(lambda: self._has_reached(task_id, fault_step), "the task does not advance")
        fault(self, task_id)
        for task in self.client.wait(*self._expected, timeout=TIMEOUT_S):
            state, reason = self._expected[task["id"]]
            check(task["state"] == state and reason in (task["reason"] or ""), f"a task ended wrongly: {task}")
        for path, items in self._ledgers.items():
            check(path.read_text().splitlines() == careless_tasks.ledger_lines(items), f"{path.name} is wrong")
        blocks = self.training.blocks
        until(lambda: self.training.complaint or self.training.blocks > blocks, "the training does not advance")
        check(not self.training.complaint, str(self.training.complaint))
        until(lambda: not self._strays(), "a task's process is left over", timeout_s=5)
        ours = psutil.Process().children(recursive=True)
        check(all(each.status() != psutil.STATUS_STOPPED for each in ours), "a process is left stopped")

    def _has_reached(self, task_id: str, step: int) -> bool:
        task = self.status(task_id)
        return task["pid"] is not None and task["steps"] >= step

    def _strays(self) -> list[psutil.Process]:
        strays = []
        for process in psutil.process_iter(["environ"]):
            environment = process.info["environ"] or {}
            if environment.get("FREERIDE_TASK_DIR", "").startswith(str(self.paths.state)):
                strays.append(process)
        return strays
