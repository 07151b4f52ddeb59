"""Child processes that never outlive their parent."""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from freeride.errors import FreeRideError
from freeride.system import task_environment

END_TIMEOUT_S = 20
_PR_SET_PDEATHSIG = 1


def _end_with_parent(libc: ctypes.CDLL, end_signal: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job hands it down ignored
    libc.prctl(_PR_SET_PDEATHSIG, int(end_signal))


def cpu_seconds(pid: int) -> float:
    """From the kernel's own clock for the process, which is finer than its accounting in ticks."""
    return time.clock_gettime((~pid << 3) | 2)  # the id that clock_getcpuclockid gives


class Child:
    """A Python process in a session of its own, so that Ctrl-C reaches only its parent, which cleans up in order."""

    def __init__(
        self,
        arguments: Sequence[object],
        environment: dict[str, str] | None = None,
        *,
        talks: bool = False,
        end_signal: int = signal.SIGKILL,
    ) -> None:
        self._end_signal = end_signal
        # Killing a busy MPS client can hang the server for everyone, so it gets as long as it takes.
        self._patience_s = None if "CUDA_MPS_PIPE_DIRECTORY" in (environment or {}) else END_TIMEOUT_S
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", *map(str, arguments)],
            env=task_environment.inheritable(os.environ) | {"PYTHONUNBUFFERED": "1"} | (environment or {}),
            stdin=subprocess.PIPE if talks else subprocess.DEVNULL,
            stdout=subprocess.PIPE if talks else self._log,
            stderr=self._log,
            text=True,
            start_new_session=True,
            preexec_fn=functools.partial(_end_with_parent, ctypes.CDLL(None), end_signal),
        )

    def output(self) -> str:
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    def require_alive(self, what: str) -> None:
        if self.process.poll() is not None:
            print(output := self.output()[-3000:], file=sys.stderr)
            raise FreeRideError(f"{what} ended early: {(output.strip().splitlines() or ['no output'])[-1]}")

    def close(self) -> None:
        self.process.send_signal(self._end_signal)
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(self._patience_s)
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.process:
            self._log.close()

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
