"""The node as the scheduler sees it."""

import enum
from dataclasses import dataclass, field

from freeride.store.records import Memory, Needs, Record, Sizes
from freeride.system.devices import core_of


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


@dataclass(frozen=True)
class DeviceView:
    trainer: Trainer = Trainer.ABSENT
    room_bytes: int | None = None  # for all side tasks together. None on a core
    knows_trainer: bool = True  # its memory has been learned
    bubble_share: float = 0.0
    longest_bubble_ns: int = 0
    obstacle: str | None = None  # why no task may run on it at all
    unused: Unused = Unused.OFF

    @property
    def is_lent(self) -> bool:
        return self.trainer is Trainer.LENDING or self.unused is Unused.YES


@dataclass(eq=False)
class Device:
    id: str
    total_bytes: int | None = None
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


@dataclass(eq=False, slots=True)
class Task:
    record: Record
    remembered: Needs
    run: Run | None = None
    not_before_ns: int = 0
    waits_for: set[str] | None = None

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

    def used_bytes(self, kind: Memory) -> int:
        return self.placed.usage.used_bytes.get(kind, 0)

    def declared_bytes(self, kind: Memory) -> int:
        return self.record.request.memory_bytes.get(kind, 0)
