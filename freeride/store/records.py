"""What is stored about a task, and its life cycle."""

import dataclasses
import enum
import hashlib
import json
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

RECORD_VERSION = 2
ENDED_TASKS_KEPT = 1000  # in `status`, and in an agent's memory
# -P: files in the submitter's directory must not shadow our own imports.
WORKER_ARGUMENTS = ("-P", "-m", "freeride.worker")
ID_DIGITS = "[0-9a-f]{14}"
MAX_NAME_LENGTH = 200
# A watch's task that never read its path is cancelled, with a reason that starts so.
SKIPPED = "skipped: "

# A record is checked against these when it is read. A number outside them could not be sent to a client.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Signed = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31)]
TaskId = Annotated[str, msgspec.Meta(pattern=rf"^t{ID_DIGITS}\Z")]
WholeId = Annotated[str, msgspec.Meta(pattern=rf"^s{ID_DIGITS}\Z")]
WatchId = Annotated[str, msgspec.Meta(pattern=rf"^w{ID_DIGITS}\Z")]
# These fields of a request are stored only when they are set.
_OPTIONAL_FIELDS = ("shard", "watched")
# `status` lists up to 21,000 tasks in one answer, so it cuts a longer command short.
MAX_SHOWN_COMMAND_LENGTH = 300


class State(enum.StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


FINAL_STATES = (State.DONE, State.FAILED, State.CANCELLED)
NEXT_STATES = {
    State.QUEUED: {State.STARTING, State.FAILED, State.CANCELLED},
    State.STARTING: {State.RUNNING, State.QUEUED, *FINAL_STATES},
    State.RUNNING: {State.QUEUED, *FINAL_STATES},
    State.DONE: set(),
    State.FAILED: {State.QUEUED},
    State.CANCELLED: {State.QUEUED},
}


class Memory(enum.StrEnum):
    GPU = "GPU"
    HOST = "host"


Sizes = dict[Memory, Count]


@dataclass(frozen=True)
class Shard:
    whole_id: WholeId
    index: Count
    count: Count

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


@dataclass(frozen=True)
class WatchedPath:
    """The path for which a watch (`submit --each`) made a task."""

    watch_id: WatchId
    path: str  # as the pattern matched it
    root: str  # a folder above it
    within: str  # the way from `root` to it
    folder: str  # takes the place of `root` for the command, and keeps the files if the trainer deletes them
    refusal: str | None = None  # why the command must not be run with this path

    @property
    def source(self) -> Path:
        return Path(self.root, self.within)

    @property
    def held(self) -> Path:
        """What `{}` stands for."""
        return Path(self.folder, self.within)

    def as_matched(self, within: str) -> str:
        """How the pattern would spell another path under `root`."""
        return os.path.normpath(Path(self.path, os.path.relpath(within, self.within)))


@dataclass(frozen=True)
class Request:
    name: str
    argv: Annotated[list[str], msgspec.Meta(min_length=1)]
    cwd: str
    iterative: bool
    gate: bool = True
    priority: Signed = 0
    device: str | None = None
    memory_bytes: Sizes = field(default_factory=dict)
    after: list[TaskId] = field(default_factory=list)
    retries: Count | None = None  # None: a few, and only after a crash
    time_limit_ns: int | None = None
    shard: Shard | None = None
    umask: Annotated[int, msgspec.Meta(ge=0, le=0o777)] | None = None  # None: that of whoever runs it
    watched: WatchedPath | None = None

    @property
    def words(self) -> list[str]:
        """As they were submitted: a function's come after the interpreter and its options."""
        return self.argv[1 + len(WORKER_ARGUMENTS) :] if self.iterative else self.argv

    @property
    def command(self) -> str:
        """The words, quoted as for a shell."""
        return shlex.join(self.words)

    @property
    def whole_id(self) -> str | None:
        """The id that serves it together with others: that of its sharded task, or of its watch."""
        if self.watched:
            return self.watched.watch_id
        return self.shard.whole_id if self.shard else None

    @property
    def signature(self) -> str:
        """The same command in the same place is taken to need the same, and so are the tasks of one watch."""
        if self.watched:
            return self.watched.watch_id
        return hashlib.sha256(json.dumps([self.argv, self.cwd]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Needs:
    """As measured in an earlier run."""

    memory_bytes: Sizes = field(default_factory=dict)
    step_ns: Count = 0


@dataclass(frozen=True, slots=True)
class Record:
    id: str
    request: Request
    submitted_ns: Count  # by the wall clock
    state: State = State.QUEUED
    reason: str | None = None  # why it failed, or why its last run was cut short
    node: str | None = None
    device: str | None = None
    gated: bool = False
    run: str | None = None  # marks the processes of the present run
    attempts: Count = 0
    failures: Count = 0
    overruns: Count = 0
    steps: Count = 0
    total: Count | None = None
    granted_ns: Count = 0  # the time that was lent to it, over all its runs
    used_ns: Count = 0  # the part of that in which it had work, and ran
    started_ns: Count | None = None  # when its last run began, by the wall clock
    exit_code: Signed | None = None
    least_bytes: Sizes = field(default_factory=dict)  # what it has shown that it cannot do without
    measured: Needs = field(default_factory=Needs)

    @property
    def has_ended(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def is_skipped(self) -> bool:
        return is_skipped(self.state, self.reason)

    @property
    def prerequisites(self) -> list[str]:
        """The tasks that must be done before it starts. They all were, if it has ever started."""
        return [] if self.attempts else self.request.after

    def moved_to(self, state: State, **changes: Any) -> "Record":
        if state not in NEXT_STATES[self.state]:
            raise AssertionError(f"task {self.id} cannot go from {self.state} to {state}")
        if state is State.QUEUED:
            changes |= {"node": None, "device": None}
        return dataclasses.replace(self, state=state, **changes)

    def describe(self) -> dict[str, Any]:
        """A task's entry in `status`."""
        return {
            "id": self.id,
            "name": self.request.name,
            "command": _shortened(self.request.command),
            "submitted_at": self.submitted_ns / 1e9,
            "shard": str(self.request.shard) if self.request.shard else None,
            "shard_of": self.request.whole_id,
            "state": self.state.value,
            "node": self.node,
            "device": self.device,
            "pid": None,
            "steps": self.steps,
            "total": self.total,
            "attempts": self.attempts,
            "gated": self.gated,
            "exit_code": self.exit_code,
            "reason": self.reason,
            "granted_s": self.granted_ns / 1e9,
            "used_s": self.used_ns / 1e9,
            "remaining_s": None,  # known only to the agent that runs it
            "step_s": self.measured.step_ns / 1e9 or None,
            "gpu_memory_bytes": self.measured.memory_bytes.get(Memory.GPU),
            "host_memory_bytes": self.measured.memory_bytes.get(Memory.HOST),
            "swapped_bytes": 0,
        }

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        for name in _OPTIONAL_FIELDS:
            if fields["request"][name] is None:
                del fields["request"][name]
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Record":
        record = msgspec.convert(fields, cls)
        if record.to_json() != fields:  # a default in place of a lost `after` or `state` would run the task
            raise msgspec.ValidationError("a field is missing or unknown")
        return record


def is_skipped(state: str, reason: str | None) -> bool:
    return state == State.CANCELLED and (reason or "").startswith(SKIPPED)


def from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a record of format 1, as format 2 has them."""
    request = msgspec.convert(fields.get("request"), dict[str, Any])
    added = {"used_ns": fields.get("granted_ns"), "started_ns": None}
    if request.keys() & {"umask", "watched"} or added.keys() & fields.keys():
        raise msgspec.ValidationError("it has a field that format 1 lacks")
    return fields | added | {"request": request | {"umask": None}}


def _shortened(command: str) -> str:
    if len(command) <= MAX_SHOWN_COMMAND_LENGTH:
        return command
    return command[: MAX_SHOWN_COMMAND_LENGTH - 1] + "…"


def why_it_cannot_start(earlier_id: str, problem: str | None) -> str:
    """For a task that was to run after one that is lost. `problem` is None if that one's record is gone."""
    fate = "was removed" if problem is None else f"cannot be read: {problem}"
    return f"task {earlier_id}, which it was to run after, {fate}"


def describe_unreadable(problems: dict[str, str]) -> list[dict[str, str]]:
    """The entries in `status` for records that cannot be read."""
    return [{"id": task_id, "reason": problem} for task_id, problem in sorted(problems.items())]
