"""Watches one GPU's memory from outside, through NVML."""

import contextlib
from dataclasses import dataclass
from time import monotonic_ns

import psutil

from freeride.agents.device import DeviceAgent
from freeride.agents.options import Options
from freeride.agents.policy.memory import GpuSample, TrainerMemory, headroom_bytes
from freeride.agents.policy.model import Trainer
from freeride.agents.process import TaskProcess
from freeride.agents.sharing import Sharing
from freeride.store.records import Memory
from freeride.system import devices

# With no figure for this long, nothing says that the trainer still has room.
BLIND_AFTER_NS = 2_000_000_000


@dataclass(frozen=True)
class Reading:
    total_bytes: int
    used_bytes: int
    bytes_by_pid: dict[int, int]
    counted_before: dict[TaskProcess, dict[int, int]]


class GpuWatch:
    def __init__(self, agent: DeviceAgent, options: Options, sharing: Sharing) -> None:
        self.trainer_memory = TrainerMemory()
        self._agent = agent
        self._options = options
        self._sharing = sharing
        self._ancestors: dict[int, set[int]] = {}
        self._first_bubble = self._first_iteration = self._memory_requests = 0
        self._mode_obstacle = self._find_mode_obstacle()
        memory = devices.gpu_memory(agent.id)
        self.total_bytes = memory.total_bytes if memory else None
        self._blind_since_ns: int | None = None if memory else 0

    @property
    def room_bytes(self) -> int:
        if self.total_bytes is None:
            return 0
        kept_bytes = headroom_bytes(Memory.GPU, self.total_bytes) + self._options.reserve_bytes
        return self.total_bytes - kept_bytes - self.trainer_memory.peak_bytes

    @property
    def obstacle(self) -> str | None:
        """Why no task may run on this GPU."""
        if self._mode_obstacle:
            return self._mode_obstacle
        if self._blind_since_ns is not None and monotonic_ns() >= self._blind_since_ns + BLIND_AFTER_NS:
            return f"NVML gives no memory figure for {self._agent.id}, so its trainer's memory cannot be protected"
        return None

    def _find_mode_obstacle(self) -> str | None:
        gpu = self._agent.id
        if devices.gpu_has_mig(gpu):
            return f"{gpu} is split by MIG, and FreeRide lends only whole GPUs"
        return self._sharing.obstacle(gpu)

    def forget_the_trainer(self) -> None:
        fields = self._agent.page.fields
        self.trainer_memory = TrainerMemory()
        self._first_bubble, self._first_iteration = fields.bubble_count, fields.iteration_count

    def note_the_guards_requests(self) -> None:
        """Before any task is placed: the trainer has just taken memory that NVML has yet to show."""
        earlier, self._memory_requests = self._memory_requests, self._agent.page.fields.memory_requests
        if self._memory_requests != earlier and self.total_bytes:
            self.trainer_memory.note_ran_out(monotonic_ns(), self.total_bytes)

    def read(self, processes: list[TaskProcess]) -> Reading | None:
        """On any thread: NVML can take long while a context is being made."""
        counted = {process: process.counted_gpu_bytes() for process in processes}
        if not processes:
            self._mode_obstacle = self._find_mode_obstacle()
        if (memory := devices.gpu_memory(self._agent.id)) is None:
            return None
        bytes_by_pid = devices.gpu_process_bytes(self._agent.id) if processes else {}
        self._ancestors = {pid: self._ancestors.get(pid) or _ancestors(pid) for pid in bytes_by_pid}
        return Reading(memory.total_bytes, memory.total_bytes - memory.free_bytes, bytes_by_pid, counted)

    def learn(self, reading: Reading | None) -> None:
        if reading is None:
            if self._blind_since_ns is None:
                self._blind_since_ns = monotonic_ns()
            return
        self.total_bytes, self._blind_since_ns = reading.total_bytes, None
        side_bytes = 0
        for process, counted in reading.counted_before.items():
            own = {
                pid: size_bytes
                for pid, size_bytes in reading.bytes_by_pid.items()
                if process.supervisor_pid in self._ancestors[pid]
            }
            process.nvml_bytes = sum(own.values()) if own else None  # missing is not zero
            if own and own.keys() == counted.keys() and counted == process.counted_gpu_bytes():
                process.slot.gpu_unseen_bytes = max(0, sum(own.values()) - sum(counted.values())) // len(own)
            side_bytes += process.usage().used_bytes[Memory.GPU]
        page = self._agent.page
        fields, is_there = page.fields, self._agent.trainer is not Trainer.ABSENT
        self.trainer_memory.observe(
            GpuSample(
                monotonic_ns(),
                reading.used_bytes,
                side_bytes,
                fields.reserved_bytes * is_there,
                fields.peak_reserved_bytes * is_there,
                has_lent=self._agent.trainer is Trainer.LENDING
                and (fields.bubble_count > self._first_bubble or page.open_bubble() is not None),
                iterations=fields.iteration_count - self._first_iteration if fields.marks_iterations else None,
            )
        )


def _ancestors(pid: int) -> set[int]:
    with contextlib.suppress(psutil.Error):
        return {pid, *(parent.pid for parent in psutil.Process(pid).parents())}
    return {pid}
