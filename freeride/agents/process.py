"""One run of a task, under its supervisor (native/supervisor)."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

from freeride.agents.device import OWNER, DeviceAgent
from freeride.agents.scheduler import Exited, ProgressSeen, Task, Trainer
from freeride.bus import native
from freeride.bus import task_environment as variables
from freeride.bus.devices import core_of
from freeride.bus.page import OWNER_VARIABLE, PAGE_VARIABLE
from freeride.bus.paths import Paths, make_private

GRACE_S = 5.0
MAX_REASON_LENGTH = 300
GPU_TASK_THREADS = 4


def log_path(paths: Paths, task_id: str) -> Path:
    return paths.task_dir(task_id) / "log"


class TaskProcess:
    def __init__(self, task: Task, device: DeviceAgent, paths: Paths) -> None:
        self._task = task
        self._device = device
        self._paths = paths
        self._directory = paths.task_dir(task.id)
        self._pid: int | None = None
        self._end_requested = asyncio.Event()
        device.page.clear_slot(OWNER)
        self._slot = device.page.slot(OWNER)
        self._slot.host = native.HOST_FREE if task.request.iterative else native.HOST_HELD

    def progress(self) -> ProgressSeen:
        slot = self._slot
        uses_device = self._pid is not None and slot.host != native.HOST_FREE
        return ProgressSeen(self._task.id, self._pid, uses_device, slot.steps, slot.total or None)

    def terminate(self) -> None:
        self._end_requested.set()

    async def run(self) -> Exited:
        """Returns once every process of the task is gone. If cancelled, it kills them first."""
        try:
            supervisor = await self._spawn()
        except (OSError, ValueError) as error:
            return Exited(self._task.id, None, f"could not start: {error}")
        assert supervisor.stdin and supervisor.stdout
        self._device.set_task(OWNER, self._task.gated)
        ending = asyncio.create_task(self._end_on_request(supervisor.stdin))
        exit_code = None
        try:
            self._pid = await _read_number(supervisor.stdout)
            exit_code = await _read_number(supervisor.stdout)
        finally:
            ending.cancel()
            self._device.set_task(native.NOBODY)
            supervisor.stdin.close()
            if await supervisor.wait() < 0 and self._pid:  # killed itself, it left the task's children behind
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._pid, signal.SIGKILL)
        return Exited(self._task.id, exit_code, self._failure(exit_code))

    async def _end_on_request(self, requests: asyncio.StreamWriter) -> None:
        await self._end_requested.wait()
        if self._device.trainer is Trainer.ABSENT:  # no bubble will come in which to handle the signal
            self._slot.released = 1
            self._device.page.ring(OWNER)
        if not requests.is_closing():
            requests.write(b"T")
        await asyncio.sleep(GRACE_S)
        requests.close()

    async def _spawn(self) -> asyncio.subprocess.Process:
        request, core = self._task.request, core_of(self._device.id)
        if not os.path.isdir(request.cwd):
            raise ValueError(f"its directory, {os.fsdecode(request.cwd)}, is gone")
        make_private(self._directory)
        make_private(self._directory / "files")
        with log_path(self._paths, self._task.id).open("ab") as log:
            return await asyncio.create_subprocess_exec(
                native.SUPERVISOR,
                str(-1 if core is None else core),
                str(int(self._task.gated)),
                *request.argv,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                cwd=os.fsdecode(request.cwd),
                env=self._environment(on_gpu=core is None),
                start_new_session=True,
            )

    def _environment(self, *, on_gpu: bool) -> dict[str, str]:
        task = self._task
        environment = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(GPU_TASK_THREADS if on_gpu else 1)}
        environment |= {os.fsdecode(key): os.fsdecode(value) for key, value in task.request.environment.items()}
        environment |= {
            "CUDA_VISIBLE_DEVICES": self._device.id if on_gpu else "",
            PAGE_VARIABLE: str(self._device.page.path),
            OWNER_VARIABLE: str(OWNER),
            variables.BACKEND: "cuda" if on_gpu else "cpu",
            variables.GATED: str(int(task.gated)),
            variables.TASK_DIR: str(self._directory / "files"),
            variables.ATTEMPT: str(task.attempts),
            variables.ERROR_FILE: str(self._directory / "error"),
        }
        if task.gated:
            environment["LD_PRELOAD"] = f"{self._paths.gate_link}:{environment.get('LD_PRELOAD', '')}".rstrip(":")
        return environment

    def _failure(self, exit_code: int | None) -> str | None:
        if exit_code == 0:
            return None
        if exit_code is None:
            return "its supervisor died"
        if exit_code < 0:
            return f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        with contextlib.suppress(OSError), (self._directory / "error").open(errors="replace") as error:
            return " ".join(error.read(MAX_REASON_LENGTH).split())
        last_line = _last_line(log_path(self._paths, self._task.id))
        return f"exited with status {exit_code}" + (f": {last_line}" if last_line else "")


async def _read_number(stream: asyncio.StreamReader) -> int | None:
    line = await stream.readline()
    return int(line) if line else None


def _last_line(path: Path) -> str:
    with contextlib.suppress(OSError, IndexError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        return file.read(4096).decode(errors="replace").strip().splitlines()[-1][:MAX_REASON_LENGTH]
    return ""
