"""One adapted iteration's transfers: over a slow link they are delegated, and over the others the framework makes them.

schedule/transfer_order.py says why the framework's transfers are posted in this order.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from freeride.adapt.host_transfers import HostTransfers
from freeride.adapt.policy import Plan
from freeride.schedule.model import Op, receiver_of, sender_of

# A send keeps its tensor until it is waited for. By the time that this many have followed it, that costs nothing.
MOST_OPEN_SENDS = 3


class OwnTransport(NamedTuple):
    """A framework's way to move a message between stages. `send` and `receive` return what is to be waited for."""

    buffers_for: Callable[[Op], list[torch.Tensor]]  # where an op's input is to go; no two ops share them
    send: Callable[[list[torch.Tensor], int], Sequence[Any]]  # to a global rank
    receive: Callable[[list[torch.Tensor], int], Sequence[Any]]


class PlannedTransfers:
    """Call before() and after() around each of the stage's ops, in the plan's order."""

    def __init__(
        self, plan: Plan, pipeline: Sequence[int], stage: int, own: OwnTransport, delegated: HostTransfers
    ) -> None:
        self._plan, self._pipeline, self._stage = plan, pipeline, stage
        self._own, self._delegated = own, delegated
        self._position = 0
        self._receives: dict[Op, tuple[list[torch.Tensor], Sequence[Any]]] = {}
        self._sends: deque[tuple[list[torch.Tensor], Sequence[Any]]] = deque()
        self.arrivals_ms: dict[str, list[float]] = defaultdict(list)
        self.message_bytes: dict[str, int] = {}

    @property
    def _op(self) -> Op:
        return self._plan.schedule[self._stage][self._position]

    def before(self) -> list[torch.Tensor]:
        """The op's input from another stage, if it has one."""
        for coming in self._plan.receives[self._stage][self._position]:
            self._post_receive(coming)
        op = self._op
        sender = sender_of(self._stage, op.kind, len(self._pipeline))
        if sender is None:
            return []
        if self._is_delegated(sender):
            return self._receive_delegated(op, self._pipeline[sender])
        buffers, works = self._receives.pop(op)
        _wait(works)
        return buffers

    def after(self, results: Sequence[torch.Tensor] = ()) -> None:
        """Sends the op's results, if it has a receiver. The framework may reuse them as soon as this returns."""
        receiver = receiver_of(self._stage, self._op.kind, len(self._pipeline))
        if receiver is not None:
            self._send([each.detach().clone(memory_format=torch.contiguous_format) for each in results], receiver)
        self._position += 1
        is_over = self._position == len(self._plan.schedule[self._stage])
        while len(self._sends) > (0 if is_over else MOST_OPEN_SENDS):
            _wait(self._sends.popleft()[1])

    def _is_delegated(self, neighbour: int) -> bool:
        return self._pipeline[min(neighbour, self._stage)] in self._plan.delegated

    def _post_receive(self, op: Op) -> None:
        sender = sender_of(self._stage, op.kind, len(self._pipeline))
        if sender is not None and not self._is_delegated(sender):
            buffers = self._own.buffers_for(op)
            self._receives[op] = buffers, self._own.receive(buffers, self._pipeline[sender])

    def _receive_delegated(self, op: Op, peer: int) -> list[torch.Tensor]:
        buffers = self._own.buffers_for(op)
        arrivals_ms = [self._delegated.receive(buffer, peer, f"plan {self._plan.number}") for buffer in buffers]
        if buffers:
            self.arrivals_ms[op.kind].append(arrivals_ms[-1])
            self.message_bytes[op.kind] = sum(buffer.nbytes for buffer in buffers)
        return buffers

    def _send(self, tensors: list[torch.Tensor], receiver: int) -> None:
        if self._is_delegated(receiver):
            for tensor in tensors:
                self._delegated.send(tensor, self._pipeline[receiver])
        else:
            self._sends.append((tensors, self._own.send(tensors, self._pipeline[receiver])))


def _wait(works: Sequence[Any]) -> None:
    for work in works:
        work.wait()
