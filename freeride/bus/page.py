"""One device's shared page, and the file locks on it that say who is alive.

The agent makes a new page each time it starts. The kernel drops a lock when its holder dies, so
nobody needs a heartbeat.
"""

import ctypes
import enum
import fcntl
import functools
import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple

from freeride.bus import native
from freeride.errors import ProtocolError
from freeride.system import durable

_RECENT_BUBBLES = 16
_FLOCK = struct.Struct("hhqqi")


class Role(enum.IntEnum):
    """Each is one byte of the file's lock range."""

    AGENT = 0
    TRAINER = 1
    RIVAL = 2  # further trainers on the same device
    FORMER = 3  # a process that has detached, and may still hold the device's memory


class Bubble(NamedTuple):
    epoch: int
    open_ns: int
    forecast_ns: int
    close_ns: int
    is_silence: bool = False


class Preemption(NamedTuple):
    epoch: int
    lease_end_ns: int
    closed_ns: int
    idle_ns: int


class Iteration(NamedTuple):
    number: int
    length_ns: int
    lent: bool


def _is_claimed(descriptor: int, role: Role) -> bool:
    found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, role, 1, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def has_agent(path: Path) -> bool:
    """Far cheaper than mapping the page, which a killed agent leaves behind."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return _is_claimed(descriptor, Role.AGENT)
    finally:
        os.close(descriptor)


class Page:
    def __init__(self, path: Path) -> None:
        self.path = path
        core = native.library()
        # A lock lives as long as any mapping made from its descriptor, so it gets its own.
        self._locks = path.open("r+b", buffering=0)
        with open(f"/proc/self/fd/{self._locks.fileno()}", "r+b", buffering=0) as file:
            is_whole = os.fstat(file.fileno()).st_size >= native.PAGE_BYTES
            if is_whole:
                self.fields = native.PageFields.from_buffer(mmap.mmap(file.fileno(), native.PAGE_BYTES))
        if not is_whole or self.fields.version != native.PAGE_VERSION:
            self._locks.close()
            raise ProtocolError("the agent runs another version of FreeRide: restart it from this installation")
        pointer = ctypes.c_void_p(ctypes.addressof(self.fields))
        # The C functions of the same names, bound to this page. They are on the trainer's path.
        self.open = functools.partial(core.fr_open, pointer)
        self._open_free_device = functools.partial(core.fr_open_free_device, pointer)
        self.open_silence = functools.partial(core.fr_open_silence, pointer)
        self.end_silence = functools.partial(core.fr_end_silence, pointer)
        self.announce = functools.partial(core.fr_announce, pointer)
        self.revise = functools.partial(core.fr_revise, pointer)
        self.close = functools.partial(core.fr_close, pointer)
        self.begin_control = functools.partial(core.fr_begin_control, pointer)
        self.choose_owner = functools.partial(core.fr_choose_owner, pointer)
        self.grant = functools.partial(core.fr_grant, pointer)
        self.revoke = functools.partial(core.fr_revoke, pointer)
        self.await_lease = functools.partial(native.library(blocking=True).fr_await_lease, pointer)

    @classmethod
    def create(cls, path: Path) -> "Page":
        draft = path.with_name(path.name + ".new")
        draft.unlink(missing_ok=True)
        with durable.open_private(draft) as file:
            # Reserved now, a full mount fails here and not as a SIGBUS in the trainer.
            os.posix_fallocate(file.fileno(), 0, native.PAGE_BYTES)
            file.write(native.PageFields(version=native.PAGE_VERSION))
        page = cls(draft)
        page.claim(Role.AGENT)
        durable.publish(draft, path, sync_folder=False)
        page.path = path
        return page

    def claim(self, role: Role | int) -> bool:
        kind = fcntl.F_RDLCK if role in (Role.RIVAL, Role.FORMER) else fcntl.F_WRLCK
        try:
            fcntl.fcntl(self._locks, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, role, 1, 0))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def give_up(self, role: Role | int) -> None:
        fcntl.fcntl(self._locks, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, role, 1, 0))

    def is_claimed_by_another(self, role: Role) -> bool:
        return _is_claimed(self._locks.fileno(), role)

    def program_pids(self) -> list[int]:
        """For the agent: the launched processes whose guards watch for silence. The entries of the dead are freed."""
        pids = []
        for lock, program in enumerate(self.fields.programs, native.FIRST_PROGRAM_LOCK):
            if program.pid and self.claim(lock):
                program.pid = program.idle_since_ns = 0
                self.give_up(lock)
            elif program.pid:
                pids.append(program.pid)
        return pids

    def resign(self) -> None:
        """Gives up every role. The mapping stays until this object goes."""
        self._locks.close()

    @property
    def epoch(self) -> int:
        return int(self.fields.word >> 32)

    @property
    def owner(self) -> int:
        return int(self.fields.word & 0xFFFFFFFF)

    def slot(self, owner: int) -> native.SlotFields:
        slot: native.SlotFields = self.fields.slots[owner - 1]
        return slot

    def ring(self, owner: int) -> None:
        native.library().fr_doorbell_ring(ctypes.addressof(self.slot(owner)))

    def swap(self, owner: int, earlier: int, later: int) -> bool:
        """Begins a move of the task's memory, unless someone else has changed its state first."""
        return bool(native.library().fr_swap(ctypes.addressof(self.slot(owner)), earlier, later))

    def freeze(self, owner: int, frozen: bool = True) -> None:
        if self.slot(owner).frozen != frozen:
            self.slot(owner).frozen = frozen
            if frozen and (word := self.fields.word) & 0xFFFFFFFF == owner:
                self.revoke(word)
            self.ring(owner)

    def lend(self, epoch: int, until_ns: int) -> None:
        """To the first task in the run queue that can use it, until `until_ns`, or the forecast end if that is 0."""
        self.grant(epoch, native.NOBODY, until_ns)
        owner, word = self.choose_owner(epoch), self.fields.word
        if owner != native.NOBODY and word >> 32 == epoch and word & 0xFFFFFFFF != owner:
            self.revoke(word)
            self.grant(epoch, owner, 0)

    def start_afresh(self) -> None:
        """For whoever takes or leaves the trainer's role. The one before may have died at any point."""
        self.close()
        self.fields.control_at_bubble_ns = 0
        self.begin_control(0)

    def open_if_free(self) -> int | None:
        """For the agent: offers a device that has no trainer, and returns the epoch. A trainer that comes closes it."""
        if not self.claim(Role.TRAINER):
            return None
        self.start_afresh()
        self._open_free_device()
        epoch = self.epoch
        self.give_up(Role.TRAINER)
        return epoch

    def close_if_free(self) -> None:
        if self.claim(Role.TRAINER):
            self.close()
            self.give_up(Role.TRAINER)

    def clear_slot(self, owner: int) -> None:
        ctypes.memset(ctypes.addressof(self.slot(owner)), 0, ctypes.sizeof(native.SlotFields))

    def open_bubble(self) -> Bubble | None:
        bubble = self._bubble(self.fields.bubble_count)
        return bubble if bubble.epoch % 2 and bubble.epoch == self.epoch else None

    def bubble_of(self, epoch: int) -> Bubble | None:
        """If it is the open one, or one of the last few."""
        count = self.fields.bubble_count
        recent = map(self._bubble, range(count, max(-1, count - _RECENT_BUBBLES), -1))
        return next((bubble for bubble in recent if epoch % 2 and bubble.epoch == epoch), None)

    def bubbles_since(self, count: int) -> list[Bubble]:
        """Finished bubbles from number `count` on, as far as the ring still holds them."""
        end = self.fields.bubble_count
        return [self._bubble(index) for index in range(max(count, end - native.BUBBLE_RING + 1), end)]

    def add_iteration(self, iteration: Iteration) -> None:
        self.fields.iterations[self.fields.iteration_count % native.ITERATION_RING] = tuple(iteration)
        self.fields.iteration_count += 1

    def iterations_between(self, count: int, end: int) -> list[Iteration]:
        indices = range(max(count, end - native.ITERATION_RING // 2), end)
        entries = (self.fields.iterations[index % native.ITERATION_RING] for index in indices)
        return [Iteration(entry.number, entry.length_ns, bool(entry.lent)) for entry in entries]

    def last_preemptions(self, owner: int, most: int = native.PREEMPTION_RING - 1) -> list[Preemption]:
        slot = self.slot(owner)
        end = slot.preemption_count
        entries = (slot.preemptions[index % native.PREEMPTION_RING] for index in range(max(0, end - most), end))
        return [Preemption(entry.epoch, entry.lease_end_ns, entry.closed_ns, entry.idle_ns) for entry in entries]

    def _bubble(self, index: int) -> Bubble:
        entry = self.fields.bubbles[index % native.BUBBLE_RING]
        return Bubble(entry.epoch, entry.open_ns, entry.forecast_ns, entry.close_ns, bool(entry.is_silence))
