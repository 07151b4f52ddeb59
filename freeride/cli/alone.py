"""Runs a task here and now, with no agent."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from freeride.cli.output import plain
from freeride.client.connection import LOOK_EVERY_S, Connection
from freeride.errors import FreeRideError
from freeride.store import exits, held_paths, runs, watches
from freeride.store.ids import is_watch
from freeride.store.queue import CHECKPOINT_FOLDER, Claim, Store, UnknownTask
from freeride.store.records import Record, State, why_it_cannot_start
from freeride.store.watcher import Watcher
from freeride.system import devices, gpu_numbers, task_environment
from freeride.worker import checkpoint_format
from freeride.worker.pacing import Pacer, StepPrinter
from freeride.worker.runner import run_task

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class RunCommand(TyperCommand):
    """Options after a task are the task's own. After --resume there is no task, so they are all ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        position = 0
        while position < len(args) and args[position].startswith(("--device", "--all")):
            position += 2 if args[position] == "--device" else 1
        flag, _, first_id = "".join(args[position : position + 1]).partition("=")
        ctx.allow_interspersed_args = flag == "--resume"
        if flag == "--resume" and first_id:
            args = [*args[:position], flag, first_id, *args[position + 1 :]]
        return super().parse_args(ctx, args)


def run(
    words: Annotated[list[str] | None, typer.Argument(metavar="TASK [ARGUMENTS] | --resume ID...")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cpu:N or a GPU; by default the first GPU, if any.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish submitted tasks, from their checkpoints.")] = False,
    for_all: Annotated[bool, typer.Option("--all", help="With --resume: every task that is queued.")] = False,
) -> None:
    """Run a task alone, here and now, with no agent. `freeride run TASK --help` lists its arguments.

    \b
    Examples:
      freeride run pagerank edges.txt --out ranks.csv
      freeride run --resume t6b2e8f3f9a61c0
      freeride run --resume --all
    """
    if bool(words) == for_all or (for_all and not resume):
        raise FreeRideError("give either a task or --resume with ids or --all; see `freeride run --help`")
    backend = _take_device(device)
    if words and not resume:
        run_task(words[0], words[1:], backend, Pacer(StepPrinter()))
        return
    connection = Connection(address="")
    with connection.store() as store:
        task_ids = _every_queued_task(store) if for_all else _tasks_of(store, connection.resolve(words or []))
        runner = _Runner(store, backend, connection.tell_the_agent, only_queued=for_all)
        problems = runner.finish_all(task_ids)
    for problem in problems:
        print(plain(f"freeride: {problem}"), file=sys.stderr)
    raise typer.Exit(1 if problems else 0)


def _every_queued_task(store: Store) -> list[str]:
    for watch_id in store.listed("watching"):
        _catch_up(store, watch_id)
    records = [record for record in store.listing(None)[0] if not record.has_ended]
    return [record.id for record in sorted(records, key=lambda record: -record.request.priority)]


def _tasks_of(store: Store, given_ids: list[str]) -> list[str]:
    task_ids = []
    for given_id in given_ids:
        if is_watch(given_id):
            _catch_up(store, given_id)
        records = map(store.read, store.parts(given_id))
        task_ids += [record.id for record in records if not (is_watch(given_id) and record.is_skipped)]
    return task_ids


def _catch_up(store: Store, watch_id: str) -> None:
    """Returns once each path that the watch matches has its task. It makes them itself if no agent does."""
    with contextlib.ExitStack() as stack:
        watcher = None
        while not store.is_cancelled_watch(watch_id):
            if watcher is None and (watcher := Watcher.claim(store, watch_id)):
                stack.callback(watcher.close)
            if watcher:
                watcher.look()
            if not watches.has_backlog(store, watch_id):
                return
            time.sleep(LOOK_EVERY_S)


def _take_device(device: str | None) -> str:
    if device in (None, "cpu"):
        return "cuda" if device is None and devices.visible_gpus() else "cpu"
    devices.require_present(chosen := devices.resolve(str(device)))
    if (core := devices.core_of(chosen)) is not None:
        os.sched_setaffinity(0, {core})
        return "cpu"
    os.environ.update(gpu_numbers.variables_that_select(chosen))
    return "cuda"


class _Runner:
    """Runs submitted tasks one after the other. A failure ends only its own task, and a signal ends them all."""

    def __init__(self, store: Store, backend: str, announce: Callable[[str], None], *, only_queued: bool) -> None:
        self._store = store
        self._backend = backend
        self._announce = announce
        self._only_queued = only_queued  # it leaves alone what an agent runs or ends meanwhile
        self._process: subprocess.Popen[bytes] | None = None
        self._stop_count = 0  # of the present task
        self._is_interrupted = False

    def finish_all(self, task_ids: list[str]) -> list[str]:
        """Returns what is wrong with each that is not done."""
        for number in _STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        problems: list[str] = []
        for task_id in self._earlier_tasks_first(task_ids):
            if self._is_interrupted:
                return problems or ["interrupted: the remaining tasks were not started"]
            try:
                self._finish(task_id)
            except FreeRideError as error:
                problems.append(str(error))
        return problems

    def _earlier_tasks_first(self, task_ids: list[str]) -> list[str]:
        earlier_ids = {task_id: self._store.read(task_id).prerequisites for task_id in task_ids}
        ordered, to_visit = [], task_ids[::-1]
        visited: set[str] = set()
        while to_visit:
            task_id = to_visit.pop()
            if task_id not in visited:
                visited.add(task_id)
                to_visit += [task_id, *(each for each in earlier_ids[task_id] if each in earlier_ids)]
            else:
                ordered.append(task_id)
        return list(dict.fromkeys(ordered))

    def _finish(self, task_id: str) -> None:
        record = self._store.read(task_id)
        if record.state is State.DONE or (self._only_queued and record.has_ended):
            return
        _require_earlier_tasks(self._store, record)
        if self._only_queued:
            claim = self._store.claim(task_id, patience_s=LOOK_EVERY_S)
        else:
            claim = self._store.reopen(task_id, task_environment.inheritable(os.environ))
        if claim is None:
            raise FreeRideError(f"task {task_id} is running elsewhere: `freeride wait {task_id}` waits for it")
        with claim:
            self._stop_count = 0
            while claim.record.state is State.QUEUED and not (self._stop_count or self._is_interrupted):
                self._run_once(claim)
            held_paths.release(claim)
        self._announce(task_id)
        if claim.record.state is not State.DONE and not claim.record.is_skipped:
            raise FreeRideError(f"task {task_id} is {claim.record.state}: {claim.record.reason or 'as was asked'}")

    def _run_once(self, claim: Claim) -> None:
        runs.begin(claim, None, gated=False)
        claim.save(claim.record.moved_to(State.RUNNING))
        self._announce(claim.record.id)
        try:
            process = self._process = self._start(claim)
        except (OSError, FreeRideError) as error:
            claim.save(exits.after_exit(claim.record, None, f"{exits.COULD_NOT_START}{error}", may_retry=False))
            return
        while process.returncode is None:
            if not self._stop_count and (self._is_interrupted or claim.is_to_be_cancelled()):
                self._stop_the_task()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        self._process = None
        record = _with_saved_steps(claim, process.returncode)
        if self._stop_count:
            claim.save(record.moved_to(State.QUEUED, reason="interrupted while it ran alone"))
            claim.recover()
        else:
            failure = runs.failure(claim, process.returncode)
            claim.save(exits.after_exit(record, process.returncode, failure, may_retry=False))

    def _start(self, claim: Claim) -> "subprocess.Popen[bytes]":
        request = claim.record.request
        environment = runs.prepare(claim) | {task_environment.BACKEND: self._backend}
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # the submitter's
        if self._backend != "cuda":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        elif "CUDA_VISIBLE_DEVICES" in os.environ:
            environment["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
            environment["CUDA_DEVICE_ORDER"] = os.environ.get("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
        return subprocess.Popen(
            request.argv,
            cwd=request.cwd,
            env=environment,
            pass_fds=[claim.lock.fileno()],  # the claim outlives this process, so nobody starts the task twice
            umask=-1 if request.umask is None else request.umask,
        )

    def _on_signal(self, *_: object) -> None:
        self._is_interrupted = True
        self._stop_the_task()

    def _stop_the_task(self) -> None:
        if self._process:
            self._process.send_signal(signal.SIGKILL if self._stop_count else signal.SIGTERM)
            self._stop_count += 1


def _require_earlier_tasks(store: Store, record: Record) -> None:
    for earlier_id in record.prerequisites:
        try:
            earlier = store.read(earlier_id)
        except UnknownTask:
            raise FreeRideError(f"task {record.id} cannot start: {why_it_cannot_start(earlier_id, None)}") from None
        if earlier.state is not State.DONE:
            raise FreeRideError(f"task {record.id} runs after task {earlier.id}, which is {earlier.state}")


def _with_saved_steps(claim: Claim, exit_code: int) -> Record:
    """With no page to read, the steps are known from the checkpoint alone."""
    record = dataclasses.replace(claim.record, exit_code=exit_code, run=None)
    with contextlib.suppress(FreeRideError):
        if steps := checkpoint_format.steps_saved(claim.directory / CHECKPOINT_FOLDER):
            return dataclasses.replace(record, steps=steps, total=record.total if exit_code else steps)
    return record
