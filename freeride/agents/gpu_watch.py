"""Watches one GPU's memory from outside, through NVML."""

import contextlib
from dataclasses import dataclass
from time import monotonic_ns

import psutil

from freeride.agents import other_users
from freeride.agents.device import DeviceAgent
from freeride.agents.memory_loans import MemoryLoans, Unused
from freeride.agents.options import Options
from freeride.agents.policy.memory import GpuSample, TrainerMemory, headroom_bytes
from freeride.agents.policy.model import Swap, Trainer
from freeride.agents.policy.unused import GpuUse, GpuUsers, Others
from freeride.agents.process import TaskProcess
from freeride.agents.sharing import Sharing
from freeride.store.records import Memory
from freeride.system import devices
from freeride.system.paths import Paths

# With no figure for this long, nothing says that the trainer still has room.
BLIND_AFTER_NS = 2_000_000_000


@dataclass(frozen=True)
class Reading:
    total_bytes: int
    used_bytes: int
    bytes_by_pid: dict[int, int]
    counted_before: dict[TaskProcess, dict[int, int]]
    unknown_pids: set[int]
    others_if_used: Others
    swaps_before: dict[TaskProcess, int]
    began_ns: int


class GpuWatch:
    def __init__(self, agent: DeviceAgent, options: Options, sharing: Sharing, paths: Paths) -> None:
        self.trainer_memory = TrainerMemory()
        self.others = Others.HARMLESS  # until it is known
        self.loans = MemoryLoans(agent.page) if options.lend_memory else None
        self.unused: Unused | None = None
        self._agent = agent
        self._paths = paths
        self._use = GpuUse()
        self._driver_bytes = devices.gpu_driver_bytes(agent.id) if options.lend_unused_ns is not None else 0
        self._task_pids: set[int] = set()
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
        self.loans = self.loans and MemoryLoans(self._agent.page)
        self._first_bubble, self._first_iteration = fields.bubble_count, fields.iteration_count

    def note_the_guards_requests(self) -> None:
        """Before any task is placed: the trainer has just taken memory that NVML has yet to show."""
        earlier, self._memory_requests = self._memory_requests, self._agent.page.fields.memory_requests
        if self._memory_requests != earlier and self.total_bytes:
            self.trainer_memory.note_ran_out(monotonic_ns(), self.total_bytes)

    def read(self, processes: list[TaskProcess]) -> Reading | None:
        """On any thread: NVML can take long while a context is being made."""
        began_ns, swaps = monotonic_ns(), {process: process.slot.swap for process in processes}
        counted = {process: process.counted_gpu_bytes() for process in processes}
        if not processes:
            self._mode_obstacle = self._find_mode_obstacle()
        if (memory := devices.gpu_memory(self._agent.id)) is None:
            return None
        looks_for_others = self._options.lend_unused_ns is not None and self._agent.trainer is Trainer.ABSENT
        bytes_by_pid = devices.gpu_process_bytes(self._agent.id) if processes or looks_for_others else {}
        self._ancestors = {pid: self._ancestors.get(pid) or _ancestors(pid) for pid in bytes_by_pid}
        supervisors = {process.supervisor_pid for process in processes}
        self._task_pids = {pid for pid in bytes_by_pid if pid in self._task_pids or supervisors & self._ancestors[pid]}
        unknown_pids = bytes_by_pid.keys() - self._task_pids
        others = other_users.on_a_gpu(unknown_pids, self._paths) if looks_for_others else Others.HARMLESS
        used_bytes = memory.total_bytes - memory.free_bytes
        return Reading(memory.total_bytes, used_bytes, bytes_by_pid, counted, unknown_pids, others, swaps, began_ns)

    def learn(self, reading: Reading | None) -> None:
        if reading is None:
            self.others = Others.HARMLESS
            if self._blind_since_ns is None:
                self._blind_since_ns = monotonic_ns()
            return
        self.total_bytes, self._blind_since_ns = reading.total_bytes, None
        side_bytes, is_steady = 0, True
        for process, counted in reading.counted_before.items():
            own = {
                pid: size_bytes
                for pid, size_bytes in reading.bytes_by_pid.items()
                if process.supervisor_pid in self._ancestors[pid]
            }
            swap = Swap(process.slot.swap)
            is_in_one_place = swap == reading.swaps_before[process] and swap in (Swap.NONE, Swap.OUT)
            is_unchanged = is_in_one_place and counted == process.counted_gpu_bytes()
            is_steady &= is_unchanged
            if is_in_one_place:
                process.nvml_bytes = sum(own.values()) if own else None  # missing is not zero
                process.nvml_swap = swap
            if own and own.keys() == counted.keys() and is_unchanged:
                process.slot.gpu_unseen_bytes = max(0, sum(own.values()) - sum(counted.values())) // len(own)
            side_bytes += process.usage().used_bytes[Memory.GPU]
        self._learn_of_others(reading, side_bytes)
        page = self._agent.page
        fields = page.fields
        # A trainer that has released its cache takes it again unreported, which would look like growth beyond its peak.
        has_figures = self._agent.trainer is not Trainer.ABSENT and not fields.cache_wanted_epoch
        self.trainer_memory.observe(
            GpuSample(
                monotonic_ns(),
                reading.used_bytes,
                side_bytes,
                fields.reserved_bytes * has_figures,
                fields.peak_reserved_bytes * has_figures,
                has_lent=self._agent.trainer is Trainer.LENDING
                and (fields.bubble_count > self._first_bubble or page.open_bubble() is not None),
                iterations=fields.iteration_count - self._first_iteration if fields.marks_iterations else None,
            )
        )
        if is_steady:
            self.unused = Unused(self.trainer_memory.peak_bytes - (reading.used_bytes - side_bytes), reading.began_ns)

    def _learn_of_others(self, reading: Reading, side_bytes: int) -> None:
        # Counted now too: a task's process may have made its context since the reading began.
        task_pids = {
            pid for process, before in reading.counted_before.items() for pid in before | process.counted_gpu_bytes()
        }
        look = GpuUsers(
            monotonic_ns(),
            unknown_pids=len(reading.unknown_pids),
            unlisted_pids=len(task_pids - reading.bytes_by_pid.keys()),
            used_bytes=reading.used_bytes - self._driver_bytes,
            side_bytes=side_bytes,
        )
        self.others = reading.others_if_used if self._use.has_others(look) else Others.NOBODY


def _ancestors(pid: int) -> set[int]:
    with contextlib.suppress(psutil.Error):
        return {pid, *(parent.pid for parent in psutil.Process(pid).parents())}
    return {pid}
