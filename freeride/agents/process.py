"""One run of a task, under its supervisor (native/supervisor)."""

import asyncio
import contextlib
import functools
import math
import os
import signal
from time import monotonic

from freeride.agents.device import DeviceAgent
from freeride.agents.policy.model import Haste, Swap, Task, Usage
from freeride.agents.sharing import Sharing
from freeride.bus import native
from freeride.store import logs, runs
from freeride.store.queue import Claim
from freeride.store.records import Memory
from freeride.system import binaries, leftovers
from freeride.system import task_environment as variables
from freeride.system.devices import core_of
from freeride.system.paths import Paths

GRACE_S = {Haste.GRACE: 5.0, Haste.STOP: 0.25, Haste.NOW: 0.0}
# A task that is in the middle of a checkpoint gets up to this much more.
SAVING_S = 60.0
GPU_TASK_THREADS = 4
# Until NVML gives the true figure. A context takes 520 MiB on an H200, and less on smaller GPUs.
CONTEXT_BYTES = 600 * 2**20
# A stream that waits for a held one would keep the GPU from the trainer. In one queue, it never comes to that wait.
ONE_CONNECTION = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "1"}
SWAP_FAILURES = {
    native.SWAP_FAILED: "its GPU memory could not be moved",
    native.SWAP_SHARES_MEMORY: "it shares GPU memory with another process",
}
_LOOK_EVERY_S = 0.05


class TaskProcess:
    def __init__(self, task: Task, device: DeviceAgent, paths: Paths, sharing: Sharing) -> None:
        self._supervisor: asyncio.subprocess.Process | None = None
        self.nvml_bytes: int | None = None
        self.nvml_swap = Swap.NONE  # where its memory was when NVML gave that figure
        self._task = task
        self._owner = task.placed.owner
        self._device = device
        self._paths = paths
        self._sharing = sharing
        self._pid: int | None = None
        self._haste = Haste.GRACE
        self._kill_at_s = math.inf
        self._end_requested = asyncio.Event()
        device.page.clear_slot(self._owner)
        self.slot = device.page.slot(self._owner)
        self.slot.host = native.HOST_FREE if task.record.request.iterative else native.HOST_HELD
        self.slot.gpu_unseen_bytes = CONTEXT_BYTES
        self.slot.priority = task.priority

    @property
    def supervisor_pid(self) -> int | None:
        return self._supervisor.pid if self._supervisor else None

    def wake_supervisor(self) -> None:
        """Should someone have stopped it, its task would be left unwatched."""
        if self._supervisor and self._supervisor.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._supervisor.send_signal(signal.SIGCONT)

    def counted_gpu_bytes(self) -> dict[int, int]:
        """What the preloaded library has let through, by pid."""
        return {user.pid: user.bytes for user in self.slot.gpu_users if user.pid}

    def _gpu_bytes(self, swap: Swap) -> int:
        counted, unseen_bytes = self.counted_gpu_bytes(), self.slot.gpu_unseen_bytes
        if swap is self.nvml_swap:
            return max(sum(counted.values()) + len(counted) * unseen_bytes, self.nvml_bytes or 0)
        # What NVML last showed may include freed blocks, which a swap releases.
        return sum(counted.values()) + len(counted) * min(unseen_bytes, CONTEXT_BYTES)

    def usage(self) -> Usage:
        slot, swap = self.slot, Swap(self.slot.swap)
        users = [user for user in slot.gpu_users if user.pid] if self._task.placed.swaps else []
        swappable_bytes = sum(user.swappable_bytes for user in users)  # first, since a swap clears it last
        used_bytes = {Memory.HOST: slot.host_bytes}
        if core_of(self._device.id) is None:
            used_bytes[Memory.GPU] = self._gpu_bytes(swap)
        granted_ns = slot.granted_ns  # read first: a step that ends meanwhile must not look overdue
        return Usage(
            pid=self._pid,
            uses_device=self._pid is not None and slot.host != native.HOST_FREE,
            steps=slot.steps,
            total=slot.total or None,
            granted_ns=granted_ns,
            used_ns=slot.used_ns,
            gpu_overrun_ns=slot.overrun_ns,
            step_is_overdue=0 < slot.step_due_ns < granted_ns,
            used_bytes=used_bytes,
            refused_bytes={Memory.HOST: slot.host_refused_bytes, Memory.GPU: slot.gpu_refused_bytes},
            memory_was_wanted=slot.memory_request in (native.MEMORY_WANTED, native.MEMORY_GIVEN),
            was_terminated=bool(slot.is_terminated),
            swap=swap,
            swappable_bytes=swappable_bytes,
            swapped_bytes=sum(user.swapped_bytes for user in users),
            pinned_bytes=sum(user.pinned_bytes for user in users),
            swap_failure=SWAP_FAILURES.get(slot.swap_failure),
        )

    def apply(self, *, paused: bool) -> None:
        """Writes the scheduler's limits into the slot."""
        run = self._task.placed
        self.slot.host_limit_bytes = run.limit_bytes.get(Memory.HOST, 0)
        self.slot.gpu_limit_bytes = run.limit_bytes.get(Memory.GPU, self._task.declared_bytes(Memory.GPU))
        if self.slot.swap == native.SWAP_NONE:
            self.slot.swap_room_bytes = run.swap_room_bytes
        self._device.page.freeze(self._owner, run.leaving.haste > Haste.GRACE if run.leaving else paused)

    def end(self, haste: Haste) -> None:
        self._haste = haste
        self._kill_at_s = min(self._kill_at_s, monotonic() + GRACE_S[haste])
        self._end_requested.set()

    async def run(self, claim: Claim) -> tuple[int | None, str | None]:
        """Returns the exit code and the failure, once every process of the task is gone."""
        environment = await asyncio.to_thread(self._environment, claim)
        log_segments = await asyncio.to_thread(logs.segments, claim.directory)
        supervisor = await self._spawn(claim, environment, log_segments[-1])
        assert supervisor.stdin and supervisor.stdout
        self._supervisor = supervisor
        self._device.add_task(self._owner, claim.record.gated, self._task.priority)
        ending = asyncio.create_task(self._end_on_request(supervisor.stdin))
        exit_code = None
        try:
            self._pid = await _read_number(supervisor.stdout)
            exit_code = await _read_number(supervisor.stdout)
        finally:
            ending.cancel()
            self._device.remove_task(self._owner)
            supervisor.stdin.close()
            await supervisor.wait()
            if exit_code is None:
                await asyncio.to_thread(leftovers.end, claim.record.run)
                self.slot.supervisor_pid = 0
        return exit_code, await asyncio.to_thread(runs.failure, claim, exit_code)

    async def _end_on_request(self, requests: asyncio.StreamWriter) -> None:
        await self._end_requested.wait()
        if self._haste is Haste.GRACE and not requests.is_closing():
            # A function's loader workers must live until it has saved its state.
            requests.write(b"t" if self._task.record.request.iterative else b"T")
        while monotonic() < self._deadline_s():
            if self._haste is Haste.GRACE:
                self._device.let_leave(self._owner)
            await asyncio.sleep(_LOOK_EVERY_S)
        with contextlib.suppress(OSError):
            requests.close()

    def _deadline_s(self) -> float:
        may_finish_saving = self._haste is Haste.GRACE and self.slot.saving
        return self._kill_at_s + SAVING_S if may_finish_saving else self._kill_at_s

    async def _spawn(self, claim: Claim, environment: dict[str, str], log_segment: int) -> asyncio.subprocess.Process:
        request, core = claim.record.request, core_of(self._device.id)
        return await asyncio.create_subprocess_exec(
            binaries.SUPERVISOR,
            str(-1 if core is None else core),
            claim.directory / logs.PREFIX,
            str(log_segment),
            *request.argv,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=[claim.lock.fileno()],
            cwd=request.cwd,
            env=environment,
            start_new_session=True,
            # uvloop takes no `umask` argument.
            preexec_fn=None if request.umask is None else functools.partial(os.umask, request.umask),
        )

    def _environment(self, claim: Claim) -> dict[str, str]:
        on_gpu = core_of(self._device.id) is None
        environment = {"OMP_NUM_THREADS": str(GPU_TASK_THREADS if on_gpu else 1)} | runs.prepare(claim)
        environment |= {
            "CUDA_VISIBLE_DEVICES": "",  # on a GPU, the way of sharing names it
            variables.PAGE: str(self._device.page.path),
            variables.OWNER: str(self._owner),
            variables.BACKEND: "cuda" if on_gpu else "cpu",
            variables.GATED: str(int(claim.record.gated)),
        }
        if on_gpu:  # with --no-gate too, for the memory cap
            environment["LD_PRELOAD"] = f"{self._paths.gate_link}:{environment.get('LD_PRELOAD', '')}".rstrip(":")
            environment |= ONE_CONNECTION if claim.record.gated else {}
            environment |= {variables.SWAPS: "1"} if self._task.placed.swaps else {}
            environment |= self._sharing.variables(self._device, self._task, environment.get("PATH", os.defpath))
        return environment


async def _read_number(stream: asyncio.StreamReader) -> int | None:
    line = await stream.readline()
    return int(line) if line else None
