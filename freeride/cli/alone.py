"""Runs a task here and now, with no agent."""

import contextlib
import dataclasses
import os
import signal
import subprocess
from pathlib import Path
from typing import Annotated

import typer

from freeride.client.connection import Connection
from freeride.errors import FreeRideError
from freeride.store import exits, runs
from freeride.store.queue import Claim, UnknownTask
from freeride.store.records import State, why_it_cannot_start
from freeride.system import devices, task_environment
from freeride.worker import checkpoint_format
from freeride.worker.pacing import Pacer, StepPrinter
from freeride.worker.runner import run_task

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(
    target: Annotated[str | None, typer.Argument(metavar="TASK")] = None,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGUMENTS]")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cpu:N or a GPU; by default the first GPU, if any.")] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="ID", help="Finish a submitted task, from its last checkpoint.")
    ] = None,
) -> None:
    """Run a task alone, here and now, with no agent. `freeride run TASK --help` lists its arguments.

    \b
    Examples:
      freeride run pagerank edges.txt --out ranks.csv
      freeride run --resume t6b2e8f3f9a61c0
    """
    if (target is None) == (resume is None):
        raise FreeRideError("give either a task or --resume ID; see `freeride run --help`")
    backend = _take_device(device)
    if resume is None:
        run_task(str(target), arguments or [], backend, Pacer(StepPrinter()))
        return
    connection = Connection(address="")
    for part in connection.parts(resume):
        _resume(part, backend, connection)


def _resume(task_id: str, backend: str, connection: Connection) -> None:
    with connection.store() as store:
        if store.read(task_id).state is State.DONE:
            return
        for earlier_id in store.read(task_id).prerequisites:
            try:
                earlier = store.read(earlier_id)
            except UnknownTask:
                raise FreeRideError(f"task {task_id} cannot start: {why_it_cannot_start(earlier_id, None)}") from None
            if earlier.state is not State.DONE:
                raise FreeRideError(f"task {task_id} runs after task {earlier.id}, which is {earlier.state}")
        with store.reopen(task_id, task_environment.inheritable(os.environ)) as claim:
            while _run_once(claim, backend, connection):
                pass
    connection.tell_the_agent(task_id)
    if claim.record.state is not State.DONE:
        raise FreeRideError(f"task {task_id} is {claim.record.state}: {claim.record.reason or 'as was asked'}")


def _take_device(device: str | None) -> str:
    if device in (None, "cpu"):
        return "cuda" if device is None and devices.visible_gpus() else "cpu"
    devices.require_present(chosen := devices.resolve(str(device)))
    if (core := devices.core_of(chosen)) is not None:
        os.sched_setaffinity(0, {core})
        return "cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = chosen
    return "cuda"


def _run_once(claim: Claim, backend: str, connection: Connection) -> bool:
    """Returns whether the task asks for another start. Its process shares the claim, so nobody else starts it."""
    runs.begin(claim, None, gated=False)
    claim.save(claim.record.moved_to(State.RUNNING))
    connection.tell_the_agent(claim.record.id)
    request, environment = claim.record.request, runs.prepare(claim) | {task_environment.BACKEND: backend}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES") if backend == "cuda" else "") is not None:
        environment["CUDA_VISIBLE_DEVICES"] = visible
    try:
        process = subprocess.Popen(
            request.argv,
            cwd=request.cwd,
            env=environment,
            pass_fds=[claim.lock.fileno()],
            umask=-1 if request.umask is None else request.umask,
        )
    except OSError as error:
        claim.save(claim.record.moved_to(State.FAILED, reason=f"could not start: {error}"))
        return False
    was_stopped = False

    def stop(*_: object) -> None:
        nonlocal was_stopped
        (process.kill if was_stopped else process.terminate)()
        was_stopped = True

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    while process.returncode is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
        if not was_stopped and claim.is_to_be_cancelled():
            stop()
    record = dataclasses.replace(claim.record, exit_code=process.returncode, run=None)
    with contextlib.suppress(FreeRideError):
        if steps := checkpoint_format.steps_saved(Path(environment[task_environment.CHECKPOINT_DIR])):
            record = dataclasses.replace(record, steps=steps, total=record.total if process.returncode else steps)
    if was_stopped:
        claim.save(record.moved_to(State.QUEUED, reason="interrupted while it ran alone"))
        claim.recover()
        return False
    failure = runs.failure(claim, process.returncode)
    claim.save(exits.after_exit(record, process.returncode, failure, may_retry=False))
    return claim.record.state is State.QUEUED
