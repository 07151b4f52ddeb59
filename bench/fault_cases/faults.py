"""Faults for bench/soak.py. Each gets the arena and a task that is under way, and returns once it has done its harm."""

import contextlib
import io
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgpack
import psutil
import zmq

from fault_cases.arena import Arena, check, until
from freeride.bus import messages
from freeride.errors import FreeRideError
from freeride.store.logs import SEGMENT_BYTES

Fault = Callable[[Arena, str], None]
FAULTS: dict[str, Fault] = {}
NEED_MOUNTS = ("full-disk", "full-shared-memory")


def fault(function: Fault) -> Fault:
    FAULTS[function.__name__.replace("_", "-")] = function
    return function


def _signal_task(arena: Arena, task_id: str, number: int, *, its_supervisor: bool = False) -> None:
    pid = arena.status(task_id)["pid"]
    check(pid is not None, "the task ended before the fault came")
    process = psutil.Process(pid)
    if its_supervisor:
        process = process.parent()
    process.send_signal(number)


@fault
def kill_agent(arena: Arena, _: str) -> None:
    arena.agent.process.kill()
    arena.agent.process.wait()
    arena.submit_ledger(items=5)
    arena.pause_at_random()
    arena.start_agent()


@fault
def stop_agent(arena: Arena, _: str) -> None:
    arena.agent.process.send_signal(signal.SIGSTOP)
    arena.pause_at_random()
    arena.agent.process.send_signal(signal.SIGCONT)


@fault
def kill_task(arena: Arena, task_id: str) -> None:
    _signal_task(arena, task_id, signal.SIGKILL)


@fault
def stop_task(arena: Arena, task_id: str) -> None:
    _signal_task(arena, task_id, signal.SIGSTOP)


@fault
def kill_supervisor(arena: Arena, task_id: str) -> None:
    _signal_task(arena, task_id, signal.SIGKILL, its_supervisor=True)


@fault
def stop_supervisor(arena: Arena, task_id: str) -> None:
    _signal_task(arena, task_id, signal.SIGSTOP, its_supervisor=True)


@fault
def kill_trainer(arena: Arena, _: str) -> None:
    arena.training.kill_and_restart(arena.random.randrange(2))


@fault
def stop_trainer(arena: Arena, _: str) -> None:
    rank = arena.random.choice(arena.training.ranks).process
    rank.send_signal(signal.SIGSTOP)
    arena.pause_at_random()
    rank.send_signal(signal.SIGCONT)


@fault
def warn_every_process(arena: Arena, task_id: str) -> None:
    """As a scheduler does before a job's time is up. The trainer saves a checkpoint when it gets SIGUSR1."""
    task = psutil.Process(arena.status(task_id)["pid"])
    number = arena.random.choice([signal.SIGUSR1, signal.SIGHUP])
    for process in (arena.agent.process, task.parent(), task):
        process.send_signal(number)
    for _ in range(20):
        arena.random.choice(arena.training.ranks).process.send_signal(signal.SIGUSR1)
        time.sleep(arena.random.uniform(0, 0.02))
    check(arena.agent.process.poll() is None, "the agent died")
    (ended,) = arena.client.wait(task_id, timeout=120)
    check(ended["attempts"] == 1, "the task had to start again")


@fault
def terminate_supervisor(arena: Arena, task_id: str) -> None:
    _signal_task(arena, task_id, signal.SIGTERM, its_supervisor=True)


@fault
def kill_supervisor_of_a_family(arena: Arena, _: str) -> None:
    pid_file = arena.disk / "child"
    pid_file.unlink(missing_ok=True)
    task_id = arena.submit("has_a_child_with_its_own_environment", pid_file)
    until(lambda: pid_file.exists() and pid_file.read_text(), "the task started no child")
    child = psutil.Process(int(pid_file.read_text()))
    _signal_task(arena, task_id, signal.SIGKILL, its_supervisor=True)
    arena.client.wait(task_id, timeout=120)
    with contextlib.suppress(psutil.NoSuchProcess):
        check(child.status() == psutil.STATUS_ZOMBIE, "the child outlived its task")


@fault
def remove_runtime_folder(arena: Arena, _: str) -> None:
    """As systemd's RemoveIPC does. Every other time, the user then starts a second agent."""
    first, starts = arena.agent, arena.agent.output().count("serving")
    shutil.rmtree(arena.paths.live, ignore_errors=True)
    if arena.random.random() < 0.5:
        with contextlib.suppress(FreeRideError), contextlib.redirect_stderr(io.StringIO()):
            arena.start_agent()  # it is refused if the first has been quicker
    until(lambda: first.process.poll() is not None or first.output().count("serving") > starts, "the agent is deaf")
    check(arena.agent.process.poll() is None, "no agent is left")


@fault
def evict(arena: Arena, _: str) -> None:
    for command in (["pause", "--evict"], ["resume"]):
        subprocess.run([sys.executable, "-P", "-m", "freeride", *command], check=True)


@fault
def task_hangs(arena: Arena, _: str) -> None:
    arena.submit("hangs", env={"FREERIDE_STEP_LIMIT": "0.1"}, ends=("failed", "a step did not end"))


@fault
def task_forks(arena: Arena, _: str) -> None:
    arena.submit("forks")


@fault
def task_floods_its_log(arena: Arena, _: str) -> None:
    task_id = arena.submit("floods")
    arena.client.wait(task_id, timeout=120)
    log = arena.client.logs(task_id)
    check(log.endswith("the end\n") and len(log) <= 2 * SEGMENT_BYTES + 100, "the log is not bounded, or lost its end")


@fault
def task_eats_memory(arena: Arena, _: str) -> None:
    arena.submit("eats_host_memory", host_memory="100M", ends=("failed", "over its host memory limit"))


@contextlib.contextmanager
def _filled(mount: Path) -> Iterator[None]:
    filler = mount / "filler"
    with filler.open("wb", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(2**20))
    try:
        check(os.statvfs(mount).f_bavail == 0, "the mount did not fill up")
        yield
    finally:
        filler.unlink()


@fault
def full_disk(arena: Arena, task_id: str) -> None:
    """It holds the queue, the logs, the checkpoints and the outputs."""
    with _filled(arena.disk):
        with contextlib.suppress(FreeRideError):  # if it is accepted, it must be done
            arena.submit_ledger(items=5)
        arena.pause_at_random()
    (task,) = arena.client.wait(task_id, timeout=120)
    if task["state"] == "failed":  # it could not write its last lines
        arena.client.retry(task_id)


@fault
def full_shared_memory(arena: Arena, _: str) -> None:
    with _filled(Path("/dev/shm")):
        arena.pause_at_random()
        arena.agent.process.kill()
        arena.agent.process.wait()
        with contextlib.suppress(FreeRideError), contextlib.redirect_stderr(io.StringIO()):
            arena.start_agent()
    if arena.agent.process.poll() is not None:
        arena.start_agent()


def _send(arena: Arena, payloads: list[bytes]) -> None:
    with zmq.Context() as context, context.socket(zmq.DEALER) as control, context.socket(zmq.XPUB) as events:
        control.connect(arena.paths.control_endpoint)
        events.connect(arena.paths.events_endpoint)
        events.recv()  # the subscription
        for socket in (control, events):
            socket.setsockopt(zmq.LINGER, 500)
            for payload in payloads:
                socket.send(payload)
        time.sleep(0.1)


@fault
def malformed_messages(arena: Arena, _: str) -> None:
    lies = [messages.encode(messages.BubbleOpened(arena.devices[0], epoch, 0, 2**63)) for epoch in (-1, 1, 2**40 + 1)]
    _send(arena, [*lies, *(arena.random.randbytes(arena.random.randrange(60)) for _ in range(200))])


@fault
def oversized_messages(arena: Arena, _: str) -> None:
    _send(arena, [bytes(messages.MAX_MESSAGE_BYTES + 1)])


@fault
def wrong_version_messages(arena: Arena, task_id: str) -> None:
    _send(arena, [msgpack.packb([version, "Cancel", task_id]) for version in (0, messages.VERSION + 1, "2", None)])


@fault
def lost_messages(arena: Arena, _: str) -> None:
    """With the socket gone, no event arrives from the trainer's next block on."""
    socket = arena.paths.live / "events"
    hidden = socket.rename(socket.with_name("hidden"))
    arena.client.wait(arena.submit_ledger(items=100), timeout=120)
    hidden.rename(socket)
