"""Runs a task function in a process of its own, and sends it a real signal at a chosen point.

The processes are forked from a server that has done the imports, so one takes a few hundredths of a second.
"""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

from freeride.system import durable, task_environment
from freeride.worker import __main__ as worker
from freeride.worker import saving
from freeride.worker.pacing import Pacer
from freeride.worker.runner import run_task

_PROCESSES = multiprocessing.get_context("forkserver")
# The server can import only what is installed, which leaves out this module.
_PROCESSES.set_forkserver_preload(["numpy.random", "pytest", worker.__name__])
_WORKER_FILES = (os.path.dirname(worker.__file__), durable.__file__)


class SteppedClock(Pacer):
    """Makes a checkpoint due every third step, however fast the machine is."""

    def __init__(self):
        super().__init__(lambda *_: None)
        self.steps = 0

    def granted_ns(self):
        return self.steps * saving.SAVE_INTERVAL_NS[0] // 3

    def running_ns(self):
        return 0

    def before_step(self):
        self.steps += 1


class Crash(BaseException):
    pass


class Interrupting(SteppedClock):
    """Sends SIGTERM in its nth step, or crashes before it."""

    def __init__(self, at_step, how):
        super().__init__()
        self._at_step, self._how = at_step, how

    def before_step(self):
        super().before_step()
        if self.steps == self._at_step:
            if self._how == "crash":
                raise Crash
            signal.raise_signal(signal.SIGTERM)


def attempt_in_this_process(*task, at_step=0, how="evict", backend="cpu"):
    """For tasks with slow imports, such as torch. Returns whether the task finished, and how many steps it took."""
    pacer = Interrupting(at_step, how)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        run_task(task[0], list(map(str, task[1:])), backend, pacer, Path("checkpoint").resolve())
    except (Crash, SystemExit):
        return False, pacer.steps
    finally:
        signal.signal(signal.SIGTERM, handler)
    return True, pacer.steps


def _run(words, checkpoint, stop_signal, at_line, traces_the_worker):
    traced = (os.path.abspath(words[0].split(":")[0]), *(_WORKER_FILES if traces_the_worker else ()))
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if event == "line" and (lines := lines + 1) == at_line:
            signal.raise_signal(stop_signal)
        return trace if frame.f_code.co_filename.startswith(traced) else None

    os.environ[task_environment.CHECKPOINT_DIR] = os.path.abspath(f"{checkpoint}/checkpoint")
    os.environ[task_environment.ERROR_FILE] = os.path.abspath(f"{checkpoint}/error")
    os.environ[task_environment.BACKEND] = "cpu"
    os.dup2(os.open(f"{checkpoint}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.argv[1:], sys.dont_write_bytecode, worker._pacer = words, True, SteppedClock
    sys.settrace(trace if stop_signal else None)
    try:
        worker.main()
    finally:
        sys.settrace(None)
        Path(f"{checkpoint}/lines").write_text(str(lines))


def start(*words, folder="task", stop_signal=None, at_line=0, traces_the_worker=False):
    """`at_line` counts the lines that are run, in the task's file and perhaps in the worker's."""
    Path(folder).mkdir(exist_ok=True)
    arguments = list(map(str, words)), folder, stop_signal, at_line, traces_the_worker
    (process := _PROCESSES.Process(target=_run, args=arguments)).start()
    return process


def attempt(*words, **options):
    """Returns the exit code."""
    (process := start(*words, **options)).join()
    return process.exitcode


def finish(*words, folder="task"):
    """Starts it again for as long as it asks for that, as its agent would."""
    for _ in range(3):
        if (exit_code := attempt(*words, folder=folder)) != os.EX_TEMPFAIL:
            break
    assert exit_code == 0, log(folder)


def log(folder="task"):
    return Path(folder, "log").read_text()


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
