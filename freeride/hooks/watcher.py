"""What every framework's adapter shares: which calls are waits, their place in the batch, and who waits for whom."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from threading import get_ident
from time import monotonic_ns
from typing import Any, NamedTuple

from freeride.errors import FreeRideError
from freeride.hooks import bubble_profile, signals, status
from freeride.hooks.lender import Lender, Result, Ticket, shielded
from freeride.hooks.peers.notifications import Address, Peers
from freeride.hooks.waits import MOST_PLACES, Arrival, Transfer, TransferTime

# Notifications are asked for only while some wait of the last batches could use them.
LISTEN_FOR_BATCHES = 32
# Calls that a trainer never waits for must not make each later wait slower.
MOST_PENDING_CALLS = 16


class Part(NamedTuple):
    """A send, a receive or a collective. Ranks are global."""

    tells: tuple[Address, ...] = ()
    awaits: tuple[Address, ...] | None = None  # None if they send no notifications
    size_bytes: int = 0
    is_send: bool = False


class Call(NamedTuple):
    """What one kernel of NCCL's does: one part, or several that are fused."""

    name: str
    parts: tuple[Part, ...] = ()
    gpu: int | None = None  # set if it returns at once, and only that GPU's stream waits, as under NCCL
    is_point_to_point: bool = False


@dataclass(eq=False)
class Posted:
    call: Call
    transfers: list[Transfer] = field(default_factory=list)
    event: int = 0  # its number among the posts, waits and computations of this process


@dataclass
class _Batch:
    number: int = 0
    kind: str = ""
    position: int = 0
    thread: int = 0  # whose calls are waits; 0 if nobody wants to know of them
    stream: object = None
    peers: Peers | None = None
    is_linked: bool = False
    listens: bool = False
    is_heard: bool = False
    profile: bubble_profile.BubbleProfile | None = None


class Watcher:
    def __init__(self) -> None:
        self.lender: Lender | None = None  # while a pipeline is attached
        self.home_thread = 0
        self._batch = _Batch()
        self._is_computing = False  # the model's own collectives are no bubbles
        self._events = self._listen_until_batch = 0
        self._pending: list[weakref.ref[Posted]] = []  # posted, and not yet waited for
        self._peers: dict[Lender, Peers] = {}
        self._transfer_times: dict[Hashable, TransferTime] = {}
        self._has_told_its_stage: Lender | None = None
        # Streams then share one queue, and an event that is recorded after a call comes only once that has ended.
        self._has_one_connection = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"

    def shielded(self, action: Callable[..., Result], *arguments: Any) -> Result | None:
        lender = self.lender
        if lender is None or lender.failure is not None:
            return None
        return shielded(lender.fail, action, *arguments)

    def begin_batch(self, lender: Lender, kind: str, find_stage: Callable[[], int] | None = None) -> None:
        """Every rank of the job must count the same batches, or their notifications pass each other by."""
        self._batch = _Batch(self._batch.number + 1, kind)
        self.lender, self.home_thread, self._is_computing = lender, get_ident(), False
        self.shielded(self._prepare_batch, lender, find_stage)

    def _prepare_batch(self, lender: Lender, find_stage: Callable[[], int] | None) -> None:
        batch = self._batch
        batch.is_linked = lender.timeline() is not None
        with signals.ignoring(FreeRideError):  # descriptors are short
            batch.peers = self._peers_of(lender)
            batch.listens = batch.is_linked and (lender.takes_turns() or batch.number <= self._listen_until_batch)
            batch.is_heard = batch.peers.transport.refresh(listen=batch.listens)
        if batch.is_linked or batch.is_heard:
            batch.thread = self.home_thread
        if batch.is_linked and find_stage and self._has_told_its_stage is not lender:
            self._has_told_its_stage = lender
            with signals.ignoring(Exception):  # it is only a label
                status.publish(lender.device, stage=int(find_stage()))
        batch.profile = bubble_profile.of(lender) if batch.is_linked else None
        if batch.profile:
            batch.profile.begin_batch(trains="eval" not in batch.kind)

    def stand_down(self) -> None:
        self.lender, self._batch = None, _Batch(self._batch.number)

    def _peers_of(self, lender: Lender) -> Peers:
        if lender not in self._peers:
            self._peers[lender] = Peers(lender.paths, sys.modules["torch.distributed"].get_rank(), lender.hear)
        return self._peers[lender]

    def is_wanted(self) -> bool:
        """Whether anyone has a use for this process's calls, on any thread."""
        return bool(self._batch.thread)

    def is_watching(self) -> bool:
        return not self._is_computing and self._batch.thread == get_ident()

    def computing(self, run: Callable[..., Any]) -> Callable[..., Any]:
        is_backward = "backward" in getattr(run, "__name__", "")

        @functools.wraps(run)
        def compute(*args: Any, **kwargs: Any) -> Any:
            self._events += 1
            if profile := self._batch.profile:
                self.shielded(functools.partial(profile.compute, is_backward=is_backward))
            was_computing = self._is_computing
            try:
                self._is_computing = True
                return run(*args, **kwargs)
            finally:
                self._is_computing = was_computing

        return compute

    def post(self, describe: Callable[..., Call | None], *arguments: Any) -> Posted | None:
        """Just before a call is made, whether or not it is waited for at once. None if it is not to be watched."""
        return self.shielded(self._post, describe, arguments)

    def _post(self, describe: Callable[..., Call | None], arguments: tuple[Any, ...]) -> Posted | None:
        lender, batch = self.lender, self._batch
        if lender is None or (call := describe(*arguments)) is None:
            return None
        self._events += 1
        posted = Posted(call)
        if call.gpu is not None:
            posted.transfers = [Transfer(self._transfer_time(call, part), part.is_send) for part in call.parts]
            self._pending = [*self._pending[1 - MOST_PENDING_CALLS :], weakref.ref(posted)]
            _note_the_post(posted)  # the GPU comes to it no sooner
        # Its transfer may overlap a later wait, but the ranks would not count such calls alike.
        if not self.is_watching() or not self._is_on_the_main_stream(lender, call):
            return posted
        posted.event = self._events
        if batch.peers and batch.listens:
            self._expect(batch.peers, posted)
        addresses = [address for part in call.parts for address in part.tells]
        reachable = [each for each in addresses if batch.is_heard and batch.peers.transport.reaches(each.rank)]  # type: ignore[union-attr]
        reach = functools.partial(self._reach, posted, batch, reachable)
        if call.gpu is None:
            reach()
        elif reachable or batch.is_linked:
            lender.when_reached(reach, spin=lender.takes_turns())
        return posted

    def _expect(self, peers: Peers, posted: Posted) -> None:
        number = self._batch.number
        for part, transfer in zip(posted.call.parts, posted.transfers, strict=False):
            if part.awaits:
                transfer.arrival = peers.expect(number, part.awaits)
                transfer.is_notified = peers.are_heard(number, part.awaits)
            elif part.awaits is not None:  # it waits for nobody
                transfer.arrival = functools.partial(Arrival, monotonic_ns(), has_come=True)
                transfer.is_notified = True

    def _reach(self, posted: Posted, batch: _Batch, addresses: list[Address]) -> None:
        if batch.peers and addresses:
            batch.peers.tell(batch.number, addresses)
        _note_the_post(posted)

    def _is_on_the_main_stream(self, lender: Lender, call: Call) -> bool:
        """While a side stream waits, the GPU may well be busy. The main one is that of the batch's first call."""
        if call.gpu is None:
            return True
        queue = lender.follow(call.gpu)
        if queue.is_capturing():
            return False
        stream = queue.current_stream()
        if self._batch.stream is None:
            self._batch.stream = stream
        return stream is self._batch.stream

    def _transfer_time(self, call: Call, part: Part) -> TransferTime:
        bits = max(0, part.size_bytes - 1).bit_length()
        ranks = frozenset(address.rank for address in part.tells + (part.awaits or ()))
        kind = "" if call.is_point_to_point else call.name, ranks, bits
        if kind not in self._transfer_times:
            self._transfer_times[kind] = TransferTime(2**bits)
        return self._transfer_times[kind]

    def wait(self, posted: Posted | None, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`run` is the trainer's wait for the call, or the call itself."""
        if posted is None:
            return run(*args, **kwargs)
        self._pending = [each for each in self._pending if each() not in (None, posted)]
        if not self.is_watching():
            return run(*args, **kwargs)
        ticket, key = Ticket(), None
        try:
            key = self.shielded(self._begin, ticket, posted)
            self._is_computing = True  # the calls that it is made of are no waits of their own
            return run(*args, **kwargs)
        finally:
            self._is_computing = False
            self.shielded(self._end, ticket, posted, key)

    def _begin(self, ticket: Ticket, posted: Posted) -> Hashable:
        """Returns the wait's key, or None if it is not watched."""
        lender, batch, call = self.lender, self._batch, posted.call
        if lender is None or not self._is_on_the_main_stream(lender, call):
            return None
        batch.position = min(batch.position + 1, MOST_PLACES)
        key = batch.kind, batch.position, call.name
        follows_its_post = posted.event == self._events
        self._events += 1
        if not batch.is_linked:
            return key
        if batch.profile:
            batch.profile.before_wait()
        if call.gpu is None:
            lender.begin(ticket, key)
            return key
        others = [transfer for each in self._pending if (other := each()) for transfer in other.transfers]
        # Between a collective's post and its wait, the trainer may have queued work of its own that no adapter sees.
        since_post = follows_its_post and self._has_one_connection and call.is_point_to_point
        if lender.begin_on_stream(ticket, key, posted.transfers, others, since_post=since_post):
            self._listen_until_batch = batch.number + LISTEN_FOR_BATCHES
        return key

    def _end(self, ticket: Ticket, posted: Posted, key: Hashable) -> None:
        if (lender := self.lender) is None:
            return
        batch, was_lent = self._batch, lender.end(ticket)
        if was_lent and batch.profile:
            batch.profile.after_wait()
        if key is not None and batch.peers and batch.is_heard:
            promise = functools.partial(batch.peers.promise, batch.number, key)
            if posted.call.gpu is None:
                promise()
            elif was_lent:
                lender.then(promise)
            else:
                lender.when_reached(promise)

    @contextlib.contextmanager
    def host_wait(self, name: str) -> Iterator[None]:
        """For a wait that blocks the host, in no call that an adapter knows."""
        posted, ticket, key = Posted(Call(name)), Ticket(), None
        is_watched = self.is_watching()
        try:
            if is_watched:
                key = self.shielded(self._begin, ticket, posted)
            yield
        finally:
            if is_watched:
                self.shielded(self._end, ticket, posted, key)


def _note_the_post(posted: Posted) -> None:
    for transfer in posted.transfers:
        transfer.posted_ns = monotonic_ns()


watcher = Watcher()
os.register_at_fork(after_in_child=watcher.__init__)  # type: ignore[misc]
