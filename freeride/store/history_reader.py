"""Reads the history: one file for each run of an agent, as history_writer.py writes it."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from freeride.errors import FreeRideError
from freeride.store.history_writer import FORMAT_VERSION
from freeride.system import durable
from freeride.system.paths import require_private

RUNS_WITH_TIMELINES = 16
_DAMAGE = (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


class Bubble(NamedTuple):
    open_us: int  # by the wall clock
    length_us: int
    busy_before_us: int
    used_us: list[tuple[int, int]]  # by a task's number

    def leases(self) -> Iterator[tuple[int, int, int]]:
        """A task's number, start and length. Only lengths are counted, so they are laid out from the bubble's start."""
        start_us = self.open_us
        for number, length_us in self.used_us:
            yield number, start_us, length_us
            start_us += length_us


class Slice(NamedTuple):
    trained_ns: int
    bubble_ns: int
    used_ns: int


@dataclass(frozen=True)
class Work:
    """What one task did on one device."""

    id: str
    number: int
    name: str
    totals: Counter[str]


@dataclass(frozen=True)
class Device:
    id: str
    name: str | None
    stage: int | None
    unhooked: str | None
    room_bytes: int | None
    long_wait_room_bytes: int | None  # with --lend-memory
    host_room_bytes: int | None
    trainer_peak_bytes: int | None
    totals: Counter[str]
    warm_up: Counter[str]
    sorted_ns: int  # the bubble time that the trainer's bubble profile covers
    kinds: dict[str, Counter[str]]
    silences: Counter[str]  # their median and longest length
    tasks: list[Work]
    bubbles: list[Bubble]
    slices: list[Slice]

    @property
    def label(self) -> str:
        return ("" if self.stage is None else f"stage {self.stage}, ") + self.id[:12]

    def task_name(self, number: int) -> str:
        return next((task.name for task in self.tasks if task.number == number), "an earlier task")


@dataclass(frozen=True)
class Run:
    id: str
    node: str
    started_ns: int
    updated_ns: int
    devices: list[Device]


def _counts(fields: dict[str, Any]) -> Counter[str]:
    return Counter({name: int(float(value)) if value >= 2**63 else int(value) for name, value in fields.items()})


def _totals(fields: dict[str, Any]) -> Counter[str]:
    totals = _counts(fields)
    if "lent_ns" in totals:
        totals.setdefault("used_ns", totals["lent_ns"])  # format 1 did not tell the two apart
    return totals


def _bubble(offset_us: int, open_us: int, length_us: int, busy_us: int, *used: int) -> Bubble:
    pairs = [(int(number), int(used_us)) for number, used_us in zip(used[::2], used[1::2], strict=True)]
    return Bubble(int(open_us) + offset_us, int(length_us), int(busy_us), pairs)


def _device(fields: dict[str, Any], timeline: dict[str, Any], offset_us: int) -> Device:
    def optional(name: str, kind: Any) -> Any:
        return None if fields.get(name) is None else kind(fields[name])

    profile = fields.get("bubble_profile", fields.get("census", {}))  # the second is its key in format 1
    return Device(
        id=str(fields["id"]),
        **{name: optional(name, str) for name in ("name", "unhooked")},
        **{name: optional(name, int) for name in ("stage", "host_room_bytes", "trainer_peak_bytes")},
        **{name: optional(name, int) for name in ("room_bytes", "long_wait_room_bytes")},
        totals=_totals(fields["totals"]),
        warm_up=_counts(fields["warm_up"]),
        sorted_ns=int(profile.get("bubble_ns", 0)),
        kinds={kind: _counts(counts) for kind, counts in profile.get("kinds", {}).items()},
        silences=_counts(fields.get("silences", {})),
        tasks=[Work(str(t["id"]), int(t["number"]), str(t["name"]), _totals(t["totals"])) for t in fields["tasks"]],
        bubbles=[_bubble(offset_us, *each) for each in timeline.get("bubbles_us", [])],
        slices=[Slice(*map(int, each)) for each in timeline.get("slices_ns", [])],
    )


def read(path: Path, *, with_timelines: bool = True) -> Run:
    try:
        fields = durable.read_checked(path, dict.fromkeys((1, FORMAT_VERSION), dict[str, Any]))
        timelines = fields.get("timelines", {}) if with_timelines else {}
        offset_us = int(fields["clock_offset_ns"]) // 1000
        devices = [_device(each, timelines.get(each["id"], {}), offset_us) for each in fields["devices"]]
        devices.sort(key=lambda device: (device.stage is None, device.stage or 0))
        return Run(
            str(fields["id"]), str(fields["node"]), int(fields["started_ns"]), int(fields["updated_ns"]), devices
        )
    except _DAMAGE as error:
        raise FreeRideError(f"{path} is damaged: remove it") from error


def load(directory: Path, live: Run | None = None, since_ns: int = 0) -> tuple[list[Run], list[str]]:
    """The runs, newest first, and a line for each file that was passed over. `live` is newer than its stored copy."""
    runs: list[Run] = []
    problems, files = [], []
    with contextlib.suppress(FileNotFoundError):
        require_private(directory)
        for entry in os.scandir(directory):
            with contextlib.suppress(FileNotFoundError):
                if entry.name.endswith(".json"):
                    files.append((entry.stat().st_mtime_ns, entry.path))
    for _, path in sorted(files, reverse=True):
        try:
            with contextlib.suppress(FileNotFoundError):  # an agent has just pruned it
                runs.append(read(Path(path), with_timelines=len(runs) < RUNS_WITH_TIMELINES))
        except (FreeRideError, OSError) as error:
            problems.append(str(error))
    if live:
        stored = {device.id: device for run in runs if run.id == live.id for device in run.devices}
        devices = [
            dataclasses.replace(device, bubbles=kept.bubbles, slices=kept.slices)
            for device in live.devices
            if (kept := stored.get(device.id, device)).totals or device.totals
        ]
        runs = [dataclasses.replace(live, devices=devices), *(run for run in runs if run.id != live.id)]
    runs = [run for run in runs if run.updated_ns >= since_ns and run.devices]
    return sorted(runs, key=lambda run: -run.updated_ns), problems
