"""Policy for the node's tasks: the life cycle and placement. Events in, commands out, no I/O."""

import enum
from dataclasses import dataclass, field

from freeride.bus.devices import core_of
from freeride.bus.messages import Submit
from freeride.errors import FreeRideError
from freeride.units import format_size

MAX_UNFINISHED_TASKS = 10_000


class State(enum.StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


NEXT_STATES = {
    State.QUEUED: {State.STARTING, State.CANCELLED},
    State.STARTING: {State.RUNNING, State.DONE, State.FAILED, State.CANCELLED},
    State.RUNNING: {State.DONE, State.FAILED, State.CANCELLED},
    State.DONE: set(),
    State.FAILED: set(),
    State.CANCELLED: set(),
}


class Trainer(enum.Enum):
    ABSENT = enum.auto()
    LENDING = enum.auto()
    SEVERAL = enum.auto()


@dataclass
class Task:
    id: str
    request: Submit
    state: State = State.QUEUED
    device: str | None = None
    gated: bool = False
    attempts: int = 0
    pid: int | None = None
    steps: int = 0
    total: int | None = None
    cancelling: bool = False
    exit_code: int | None = None
    failure: str | None = None

    @property
    def has_ended(self) -> bool:
        return not NEXT_STATES[self.state]

    def move_to(self, state: State) -> None:
        if state not in NEXT_STATES[self.state]:
            raise AssertionError(f"task {self.id} cannot go from {self.state} to {state}")
        self.state = state


@dataclass
class Device:
    id: str
    total_bytes: int | None = None  # None on a core, which has no memory of its own
    free_bytes: int | None = None
    trainer: Trainer = Trainer.ABSENT
    task: Task | None = None


@dataclass(frozen=True)
class Submitted:
    task_id: str
    request: Submit


@dataclass(frozen=True)
class CancelRequested:
    task_id: str


@dataclass(frozen=True)
class TrainerSeen:
    device: str
    trainer: Trainer


@dataclass(frozen=True)
class MemorySeen:
    host_free_bytes: int
    gpu_free_bytes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ProgressSeen:
    task_id: str
    pid: int | None
    uses_device: bool
    steps: int
    total: int | None


@dataclass(frozen=True)
class Exited:
    task_id: str
    exit_code: int | None  # None: it never ran
    failure: str | None


@dataclass(frozen=True)
class Start:
    task: Task


@dataclass(frozen=True)
class Terminate:
    """SIGTERM, a grace period in which bubbles are still granted, then SIGKILL."""

    task: Task


@dataclass(frozen=True)
class AnnounceEnd:
    task: Task


Event = Submitted | CancelRequested | TrainerSeen | MemorySeen | ProgressSeen | Exited
Command = Start | Terminate | AnnounceEnd


class Scheduler:
    """A device runs one task at a time: the highest priority that fits, and then the oldest."""

    def __init__(self, devices: list[Device], host_total_bytes: int) -> None:
        self.devices = {device.id: device for device in devices}
        self.tasks: dict[str, Task] = {}
        self.queue: dict[str, Task] = {}
        self._host_total_bytes = self._host_free_bytes = host_total_bytes

    def task(self, task_id: str) -> Task:
        if task_id not in self.tasks:
            raise FreeRideError(f"no task has the id {task_id[:80]!r}: `freeride status` lists them")
        return self.tasks[task_id]

    def handle(self, event: Event) -> list[Command]:
        """Raises FreeRideError, and changes nothing, for a request that must be refused."""
        match event:
            case Submitted(task_id, request):
                self._check(request)
                self.tasks[task_id] = self.queue[task_id] = Task(task_id, request)
            case CancelRequested(task_id):
                return self._cancel(self.task(task_id))
            case TrainerSeen(device, trainer):
                self.devices[device].trainer = trainer
                return []  # placement waits for a look at the memory that this trainer leaves
            case MemorySeen(host_free_bytes, gpu_free_bytes):
                self._host_free_bytes = host_free_bytes
                for device, free_bytes in gpu_free_bytes.items():
                    self.devices[device].free_bytes = free_bytes
                return self._place()
            case ProgressSeen():
                task = self.tasks[event.task_id]
                task.pid, task.steps, task.total = event.pid, event.steps, event.total
                if event.uses_device and task.state is State.STARTING:
                    task.move_to(State.RUNNING)
            case Exited():
                return self._exit(self.tasks[event.task_id], event)
        return []

    def reason(self, task: Task) -> str | None:
        """Why the task failed, or is not advancing."""
        if task.has_ended:
            return task.failure
        if task.cancelling:
            return "being cancelled"
        if task.device is not None:
            return _trainer_obstacle(self.devices[task.device])
        candidates = self._candidates(task.request)
        with_trainer = [device for device in candidates if device.trainer is not Trainer.ABSENT]
        if not with_trainer and len(candidates) > 1:
            return "waiting for a trainer: no device has one"
        return self._obstacle(task.request, (with_trainer or candidates)[0])

    def _check(self, request: Submit) -> None:
        if not request.argv:
            raise FreeRideError("the command is empty")
        if len(self.queue) >= MAX_UNFINISHED_TASKS:
            raise FreeRideError(f"the queue is full at {MAX_UNFINISHED_TASKS:,} tasks: wait for some, or cancel them")
        if request.device is not None and request.device not in self.devices:
            raise FreeRideError(f"the agent does not serve {request.device}: use one of {', '.join(self.devices)}")
        if (request.host_memory_bytes or 0) > self._host_total_bytes:
            raise FreeRideError(
                f"the task can never fit: this node has {format_size(self._host_total_bytes)} of memory"
            )
        if not self._candidates(request):
            largest = format_size(max(device.total_bytes or 0 for device in self.devices.values()))
            raise FreeRideError(f"the task can never fit: the largest GPU has {largest}; ask for less GPU memory")

    def _candidates(self, request: Submit) -> list[Device]:
        return [
            device
            for device in self.devices.values()
            if request.device in (None, device.id)
            and (device.total_bytes is None or (request.gpu_memory_bytes or 0) <= device.total_bytes)
        ]

    def _obstacle(self, request: Submit, device: Device) -> str | None:
        if obstacle := _trainer_obstacle(device):
            return obstacle
        if device.task is not None:
            return f"waiting for its turn: {device.id} runs task {device.task.id}"
        if (request.host_memory_bytes or 0) > self._host_free_bytes:
            return f"waiting for host memory: {format_size(self._host_free_bytes)} is free"
        if device.free_bytes is not None and (request.gpu_memory_bytes or 0) > device.free_bytes:
            return f"waiting for GPU memory: {format_size(device.free_bytes)} is free on {device.id}"
        return None

    def _place(self) -> list[Command]:
        commands: list[Command] = []
        for device in self.devices.values():
            if device.task is not None or device.trainer is not Trainer.LENDING:
                continue
            fitting = (
                task
                for task in self.queue.values()
                if task.request.device in (None, device.id) and self._obstacle(task.request, device) is None
            )
            if task := max(fitting, key=lambda task: task.request.priority, default=None):
                del self.queue[task.id]
                task.move_to(State.STARTING)
                task.device, device.task = device.id, task
                task.gated = task.request.gate and core_of(device.id) is None
                task.attempts += 1
                self._host_free_bytes -= task.request.host_memory_bytes or 0
                commands.append(Start(task))
        return commands

    def _cancel(self, task: Task) -> list[Command]:
        if task.state is State.QUEUED:
            del self.queue[task.id]
            return self._end(task, State.CANCELLED)
        if task.has_ended or task.cancelling:
            return []
        task.cancelling = True
        return [Terminate(task)]

    def _exit(self, task: Task, event: Exited) -> list[Command]:
        assert task.device is not None
        self.devices[task.device].task = None
        task.pid, task.exit_code = None, event.exit_code
        if task.cancelling:
            return self._end(task, State.CANCELLED)
        task.failure = event.failure
        return self._end(task, State.DONE if event.exit_code == 0 else State.FAILED)

    def _end(self, task: Task, state: State) -> list[Command]:
        task.move_to(state)
        task.request = task.request._replace(environment={})  # it may hold secrets
        return [AnnounceEnd(task)]


def _trainer_obstacle(device: Device) -> str | None:
    if device.trainer is Trainer.ABSENT:
        return f"waiting for a trainer: {device.id} has no trainer"
    if device.trainer is Trainer.SEVERAL:
        return f"waiting: several trainers share {device.id}, so a wait of one is not idle time"
    return None
