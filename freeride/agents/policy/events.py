"""What the node's shell tells the scheduler, and the commands that it gets back."""

from dataclasses import dataclass, field

from freeride.agents.policy.model import DeviceView, Haste, Task, Usage
from freeride.bus.switch import Switch
from freeride.store.records import Needs, Record


@dataclass(frozen=True)
class Loaded:
    """From the store. What a task waits for is among them, or came earlier."""

    tasks: list[tuple[Record, Needs]]
    # The records that could not be read, and what is wrong with each. None for one that is gone.
    lost: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Observed:
    now_ns: int
    host_room_bytes: int  # without what the tasks hold for swaps
    views: dict[str, DeviceView]
    usages: dict[str, Usage] = field(default_factory=dict)
    switch: Switch = Switch.ON


@dataclass(frozen=True)
class CancelRequested:
    task_id: str


@dataclass(frozen=True)
class Begun:
    """The shell holds the task's claim, and has stored this record."""

    record: Record


@dataclass(frozen=True)
class Exited:
    """The run's last process is gone. `exit_code` is negative for a signal, and None if the run was lost."""

    task_id: str
    usage: Usage
    exit_code: int | None
    failure: str | None


@dataclass(frozen=True)
class Vacated:
    """The shell has tried to store how the run ended, or could not begin it."""

    record: Record


@dataclass(frozen=True)
class Awarded:
    """The cluster's word on which tasks to start here. Once it runs out, the node takes whatever fits."""

    task_ids: frozenset[str]
    until_ns: int


@dataclass(frozen=True)
class Stopping:
    pass


@dataclass(frozen=True)
class Start:
    task: Task


@dataclass(frozen=True)
class End:
    task: Task
    haste: Haste


@dataclass(frozen=True)
class Abandon:
    """Fails a queued task."""

    task: Task
    reason: str


@dataclass(frozen=True)
class Finish:
    """Stores how a run ended, and gives up the task's claim."""

    task: Task
    record: Record


@dataclass(frozen=True)
class SwapOut:
    task: Task


@dataclass(frozen=True)
class SwapIn:
    task: Task


Event = Loaded | Observed | CancelRequested | Begun | Exited | Vacated | Awarded | Stopping
Command = Start | End | Finish | Abandon | SwapOut | SwapIn
