"""Watches one GPU's memory from outside, through NVML."""

import contextlib
from dataclasses import dataclass
from time import monotonic_ns

import psutil

from freeride.agents.device import DeviceAgent
from freeride.agents.policy.memory import GpuSample, TrainerMemory, headroom_bytes
from freeride.agents.policy.model import Trainer
from freeride.agents.process import TaskProcess
from freeride.bus import devices
from freeride.store.records import Memory


@dataclass(frozen=True)
class Reading:
    used_bytes: int
    bytes_by_pid: dict[int, int]
    counted_before: dict[TaskProcess, dict[int, int]]


class GpuWatch:
    def __init__(self, agent: DeviceAgent, total_bytes: int, reserve_bytes: int) -> None:
        self.trainer_memory = TrainerMemory()
        self._agent = agent
        self._usable_bytes = total_bytes - headroom_bytes(Memory.GPU, total_bytes) - reserve_bytes
        self._ancestors: dict[int, set[int]] = {}
        self._first_bubble = self._first_iteration = 0

    @property
    def room_bytes(self) -> int:
        return self._usable_bytes - self.trainer_memory.peak_bytes

    def forget_the_trainer(self) -> None:
        fields = self._agent.page.fields
        self.trainer_memory = TrainerMemory()
        self._first_bubble, self._first_iteration = fields.bubble_count, fields.iteration_count

    def read(self, processes: list[TaskProcess]) -> Reading | None:
        """On any thread: NVML can take long while a context is being made."""
        counted = {process: process.counted_gpu_bytes() for process in processes}
        if (memory := devices.gpu_memory(self._agent.id)) is None:
            return None
        bytes_by_pid = devices.gpu_process_bytes(self._agent.id) if processes else {}
        self._ancestors = {pid: self._ancestors.get(pid) or _ancestors(pid) for pid in bytes_by_pid}
        return Reading(memory.total_bytes - memory.free_bytes, bytes_by_pid, counted)

    def learn(self, reading: Reading) -> None:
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
