"""What every framework's adapter shares: which calls are waits, their place in the batch, and who waits for whom."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from threading import get_ident
from typing import Any, NamedTuple

from freeride.hooks import census, notes
from freeride.hooks.forecast import TransferTime
from freeride.hooks.lender import Lender
from freeride.hooks.neighbours import Neighbours
from freeride.hooks.stream_waits import Exchange

POINT_TO_POINT = ""
# Notices are asked for only while some wait of the last batches could use them.
LISTEN_FOR_BATCHES = 32


class Call(NamedTuple):
    """A transfer or a collective. Ranks are global."""

    name: str
    tells: tuple[int, ...] = ()  # the ranks that wait for it
    awaits: tuple[int, ...] = ()
    channel: str = POINT_TO_POINT
    size_bytes: int = 0
    gpu: int | None = None  # set if it returns at once, and only that GPU's stream waits, as under NCCL
    may_post_late: bool = False


class Posted(NamedTuple):
    call: Call
    due_ns: Callable[[], int | None] | None = None


class Watcher:
    def __init__(self) -> None:
        self.lender: Lender | None = None  # while a pipeline is attached
        self.home_thread = 0
        # Whose calls are waits, unless it is computing: the model's own collectives are no bubbles.
        self._thread = 0
        self._is_computing = False
        self._batch = self._position = self._listen_until_batch = 0
        self._batch_kind = ""
        self._stream: object = None
        self._neighbours: dict[Lender, Neighbours] = {}
        self._is_heard = self._is_linked = self._listens = False
        self._transfers: dict[Hashable, TransferTime] = {}
        self._under_way: tuple[Lender, Hashable, Call, bool] | None = None
        self._census: census.Census | None = None
        self._has_told_its_stage: Lender | None = None

    def begin_batch(self, lender: Lender, kind: str, find_stage: Callable[[], int] | None = None) -> None:
        """Every rank of the job must count the same batches, or their notices pass each other by."""
        self.end()
        self.lender, self.home_thread, self._thread, self._is_computing = lender, get_ident(), 0, False
        self._batch, self._batch_kind, self._position, self._stream = self._batch + 1, kind, 0, None
        if lender.failure is not None:
            return
        try:
            link = lender.link()
            self._is_linked = link is not None
            self._listens = self._is_linked and self._batch <= self._listen_until_batch
            self._is_heard = self._neighbours_of(lender).mail.refresh(listen=self._listens)
            if link or self._is_heard:
                self._thread = self.home_thread
            if link and find_stage and self._has_told_its_stage is not lender:
                self._has_told_its_stage = lender
                with contextlib.suppress(Exception):  # it is only a label
                    notes.publish(lender.device, stage=int(find_stage()))
            self._census = census.of(lender) if link else None
            if self._census:
                self._census.begin_batch(trains="eval" not in kind)
        except Exception as error:
            lender.fail(error)

    def stand_down(self) -> None:
        self.end()
        self.lender, self._thread, self._census = None, 0, None

    def _neighbours_of(self, lender: Lender) -> Neighbours:
        if lender not in self._neighbours:
            rank = sys.modules["torch.distributed"].get_rank()
            self._neighbours[lender] = Neighbours(lender.paths, rank, lender.hear)
        return self._neighbours[lender]

    def is_watching(self) -> bool:
        return bool(self._thread) and not self._is_computing and not _is_compiling() and self._thread == get_ident()

    def computing(self, run: Callable[..., Any]) -> Callable[..., Any]:
        is_backward = "backward" in getattr(run, "__name__", "")

        @functools.wraps(run)
        def compute(*args: Any, **kwargs: Any) -> Any:
            self.end()
            if self._census:
                self._census.compute(is_backward=is_backward)
            was_computing, self._is_computing = self._is_computing, True
            try:
                return run(*args, **kwargs)
            finally:
                self._is_computing = was_computing

        return compute

    def post(self, describe: Callable[..., Call | None], *arguments: Any) -> Posted | None:
        """Just before a call is made, whether or not it is waited for at once. None if it is not to be watched."""
        lender = self.lender
        if lender is None or not self.is_watching() or lender.failure is not None:
            return None
        self.end()
        try:
            if (call := describe(*arguments)) is None or not self._is_on_the_main_stream(lender, call):
                return None
            neighbours = self._neighbours[lender]
            if self._is_heard and (ranks := tuple(filter(neighbours.mail.reaches, call.tells))):
                tell = functools.partial(neighbours.tell, self._batch, call.channel, ranks)
                tell() if call.gpu is None else lender.when_reached(tell)
            expects = call.awaits and self._listens
            return Posted(call, neighbours.expect(self._batch, call.channel, call.awaits) if expects else None)
        except Exception as error:
            lender.fail(error)
            return None

    def _is_on_the_main_stream(self, lender: Lender, call: Call) -> bool:
        """While a side stream waits, the GPU may well be busy. The main one is that of the batch's first call."""
        if call.gpu is None:
            return True
        queue = lender.follow(call.gpu)
        if queue.is_capturing():
            return False
        stream = queue.current_stream()
        if self._stream is None:
            self._stream = stream
        return stream is self._stream

    def begin(self, posted: Posted | None) -> None:
        """A wait for the call begins. If the call may be posted late, it has not been made yet."""
        lender = self.lender
        if posted is None or lender is None or not self.is_watching():
            return
        self.end()
        call, self._position = posted.call, self._position + 1
        key = self._batch_kind, self._position, call.name
        if self._census:
            self._census.before_wait()
        if not self._is_linked:
            is_lending = False
        elif call.gpu is None:
            is_lending = lender.begin(key)
        else:
            exchange = Exchange(self._transfer_time(call), posted.due_ns, call.may_post_late)
            is_lending = lender.begin_on_stream(key, exchange)
            if call.awaits and lender.wants_notices():
                self._listen_until_batch = self._batch + LISTEN_FOR_BATCHES
        self._under_way = lender, key, call, is_lending

    def _transfer_time(self, call: Call) -> TransferTime:
        bits = call.size_bytes.bit_length()
        kind = call.channel and call.name, call.channel, frozenset(call.tells + call.awaits), bits
        return self._transfers.get(kind) or self._transfers.setdefault(kind, TransferTime(2**bits))

    def end(self) -> None:
        if self._under_way is None or self.home_thread != get_ident():
            return
        (lender, key, call, is_lending), self._under_way = self._under_way, None
        if is_lending:
            lender.end()
            if self._census:
                self._census.after_wait()
        if self._is_heard and call.awaits and lender.failure is None:
            try:
                promise = functools.partial(self._neighbours[lender].promise, self._batch, key)
                promise() if call.gpu is None else (lender.then if is_lending else lender.when_reached)(promise)
            except Exception as error:
                lender.fail(error)

    def wait(self, posted: Posted | None, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if posted is None or not self.is_watching():
            return run(*args, **kwargs)
        if self._under_way is None or self._under_way[2] is not posted.call:
            self.begin(posted)
        self._is_computing = True  # the calls that it is made of are no waits of their own
        try:
            return run(*args, **kwargs)
        finally:
            self._is_computing = False
            self.end()


def _is_compiling() -> bool:
    return bool(sys.modules["torch"].compiler.is_compiling())


watcher = Watcher()
os.register_at_fork(after_in_child=watcher.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def host_wait(name: str) -> Iterator[None]:
    """For a wait that blocks the host, in no call that an adapter knows."""
    watcher.begin(Posted(Call(name)))
    try:
        yield
    finally:
        if watcher.is_watching():
            watcher.end()
