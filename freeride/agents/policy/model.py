"""The node as the scheduler sees it."""

import enum
from dataclasses import dataclass, field

from freeride.bus import native
from freeride.store.records import Memory, Needs, Record, Sizes
from freeride.system.devices import core_of

# Tasks of one priority that do not fit together take turns of this much granted time. A swap takes about 1% of it.
TURN_NS = 120_000_000_000


class Trainer(enum.Enum):
    ABSENT = enum.auto()
    DETACHED = enum.auto()  # it lends nothing, but its process lives
    LENDING = enum.auto()
    SEVERAL = enum.auto()


class Unused(enum.Enum):
    """Whether `--lend-unused` lends a device."""

    OFF = enum.auto()
    NOT_YET = enum.auto()
    YES = enum.auto()
    TAKEN = enum.auto()  # someone else's process is on the GPU


class Swap(enum.IntEnum):
    """Where a task's GPU memory is."""

    NONE = native.SWAP_NONE
    LEAVING = native.SWAP_LEAVING
    OUT = native.SWAP_OUT
    RETURNING = native.SWAP_RETURNING


class Cause(enum.Enum):
    CANCEL = enum.auto()
    EVICTION = enum.auto()
    OVERRUN = enum.auto()
    TIME_LIMIT = enum.auto()
    MEMORY = enum.auto()


class Haste(enum.IntEnum):
    GRACE = 0  # SIGTERM, and a few seconds in which bubbles are still granted
    STOP = 1  # no more bubbles, and a moment for its GPU work to end
    NOW = 2


@dataclass(frozen=True)
class Leaving:
    cause: Cause
    reason: str | None = None
    haste: Haste = Haste.GRACE
    short_of: Memory | None = None


@dataclass(frozen=True)
class Usage:
    """One look at a run. Times count from its start."""

    pid: int | None = None
    uses_device: bool = False
    steps: int = 0
    total: int | None = None
    granted_ns: int = 0
    used_ns: int = 0
    gpu_overrun_ns: int = 0
    step_is_overdue: bool = False
    used_bytes: Sizes = field(default_factory=dict)
    refused_bytes: Sizes = field(default_factory=dict)
    memory_was_wanted: bool = False  # by the trainer's guard, so its supervisor kills it
    was_terminated: bool = False  # its supervisor got SIGTERM
    swap: Swap = Swap.NONE
    swappable_bytes: int = 0  # a part of what it uses on the GPU
    swapped_bytes: int = 0  # on the host, and no part of what it uses on either
    pinned_bytes: int = 0  # on the host for swaps, and no part of what it uses either
    swap_failure: str | None = None  # for which its supervisor kills it

    @property
    def host_copy_bytes(self) -> int:
        """All that it holds on the host for swaps. A swap fills what is pinned first."""
        return max(self.pinned_bytes, self.swapped_bytes)


@dataclass(frozen=True)
class DeviceView:
    trainer: Trainer = Trainer.ABSENT
    room_bytes: int | None = None  # for all side tasks together. None on a core
    knows_trainer: bool = True  # its memory has been learned
    bubble_share: float = 0.0
    longest_bubble_ns: int = 0
    obstacle: str | None = None  # why no task may run on it at all
    unused: Unused = Unused.OFF
    is_guarded: bool = False
    lendable_bytes: int = 0  # what a long wait adds to the room, for tasks that can be swapped
    lent_bytes: int = 0  # what the present one does

    @property
    def is_lent(self) -> bool:
        return self.trainer is Trainer.LENDING or self.unused is Unused.YES


@dataclass(eq=False)
class Device:
    id: str
    total_bytes: int | None = None
    swaps: bool = False
    view: DeviceView = field(default_factory=DeviceView)
    tasks: list["Task"] = field(default_factory=list)
    start_debt_until_ns: int = 0

    @property
    def is_gpu(self) -> bool:
        return core_of(self.id) is None


@dataclass(eq=False)
class Run:
    device: Device
    owner: int
    usage: Usage = field(default_factory=Usage)
    leaving: Leaving | None = None
    limit_bytes: Sizes = field(default_factory=dict)
    peak_bytes: Sizes = field(default_factory=dict)
    best_room_bytes: Sizes = field(default_factory=dict)  # the most that it could have had, alone
    over_limit_looks: int = 0
    grew_at_ns: int = 0
    is_measured: bool = False
    first_step: tuple[int, int] | None = None  # steps and granted time, once it was warm
    is_mostly_idle: bool = False  # lately it has had little work for its device
    idle_judged_at: Usage = field(default_factory=Usage)
    swaps: bool = False  # it was started so that it can be swapped
    swap_room_bytes: int = 0  # on the host; 0 if a swap would not fit
    swap_reason: str | None = None
    swap_changed_at_ns: int = 0  # in granted time
    out_since_ns: int = 0
    stays_out_until_ns: int = 0
    waits_for_a_trainer_until_ns: int = 0


@dataclass(eq=False, slots=True)
class Task:
    record: Record
    remembered: Needs
    run: Run | None = None
    not_before_ns: int = 0
    waits_for: set[str] | None = None
    has_failed_to_swap: bool = False

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def priority(self) -> int:
        return self.record.request.priority

    @property
    def placed(self) -> Run:
        assert self.run is not None
        return self.run

    @property
    def is_swappable(self) -> bool:
        """A function saves a checkpoint instead."""
        return self.record.request.gate and not self.record.request.iterative and not self.has_failed_to_swap

    @property
    def is_swapped(self) -> bool:
        return self.placed.usage.swap in (Swap.LEAVING, Swap.OUT)

    @property
    def can_swap_now(self) -> bool:
        return self.placed.swap_room_bytes > 0 and not self.is_swapped and not self.placed.leaving

    def may_get_more_room(self, device: Device, kind: Memory) -> bool:
        """With `--lend-memory`, the room is known only once the trainer has had long waits."""
        lends_memory = kind is Memory.GPU and device.swaps and device.view.is_guarded
        return lends_memory and self.is_swappable and not device.view.lendable_bytes

    def gives_way_to(self, other: "Task") -> bool:
        usage = self.placed.usage
        has_had_its_turn = usage.granted_ns - self.placed.swap_changed_at_ns >= TURN_NS
        return self.priority < other.priority or (self.priority == other.priority and has_had_its_turn)

    def used_bytes(self, kind: Memory) -> int:
        return self.placed.usage.used_bytes.get(kind, 0)

    def declared_bytes(self, kind: Memory) -> int:
        return self.record.request.memory_bytes.get(kind, 0)
