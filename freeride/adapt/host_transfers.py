"""Delegated transfers: tensors pass through host memory and the transport, so that a slow link holds up no kernel."""

import queue
import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import zmq

from freeride.adapt import op_clock
from freeride.adapt.executor import DaemonExecutor
from freeride.adapt.transport import Transport
from freeride.errors import FreeRideError
from freeride.hooks.watcher import watcher

CHECK_PEER_S = 1.0


class HostTransfers:
    """Tensors from one peer are received in the order in which it sent them."""

    def __init__(self, transport: Transport, device: torch.device, timeout_s: float) -> None:
        self._transport, self._device = transport, device
        self.timeout_s = timeout_s  # the job's own
        self._arrived: dict[int, queue.SimpleQueue[tuple[torch.Tensor, float]]] = defaultdict(queue.SimpleQueue)
        # One stream a direction, or a send that waits for its op would hold up the receive for the next.
        self._streams = [torch.cuda.Stream(device) for _ in range(2)] if device.type == "cuda" else []
        self._sender = DaemonExecutor("freeride-send", lambda _: transport.close())  # the peers must not wait for ever
        transport.on("tensor", self._keep)

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        """`tensor` is contiguous, and nobody writes to it again."""
        data = tensor.view(-1).view(torch.uint8)
        if not self._streams:
            self._transport.post(peer, "tensor", payload=data.numpy())
            return
        stream, on_host = self._streams[0], torch.empty_like(data, device="cpu", pin_memory=True)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            on_host.copy_(data, non_blocking=True)
        data.record_stream(stream)
        copied = stream.record_event(torch.cuda.Event(blocking=True))
        self._sender.submit(self._post_when_copied, copied, on_host, peer)

    def receive(self, tensor: torch.Tensor, peer: int, wait_name: str) -> float:
        """Fills the tensor, and returns when its data had reached this host."""
        with watcher.host_wait(wait_name):
            data, arrival_ms = self._next_from(peer)
        if self._streams:
            stream, computing = self._streams[1], torch.cuda.current_stream(self._device)
            with torch.cuda.stream(stream):
                data = data.to(self._device, non_blocking=True)
            computing.wait_stream(stream)
            data.record_stream(computing)
        tensor.data.copy_(data.view(tensor.dtype).view(tensor.shape))
        return arrival_ms

    def close(self) -> None:
        """Closes the transport, after the last send."""
        self._sender.submit(self._transport.close, self.timeout_s)
        self._sender.shutdown()

    def _post_when_copied(self, copied: Any, on_host: torch.Tensor, peer: int) -> None:
        with torch.cuda.device(self._device):
            copied.synchronize()
        self._transport.post(peer, "tensor", payload=on_host.numpy())

    def _keep(self, peer: int, _body: None, payload: zmq.Frame | None) -> None:
        assert payload is not None
        if self._streams:
            torch.cuda.set_device(self._device)  # or this thread would make a context on GPU 0
        data = torch.empty(len(payload), dtype=torch.uint8, device="cpu", pin_memory=bool(self._streams))
        data.numpy()[:] = np.frombuffer(payload.buffer, np.uint8)
        self._arrived[peer].put((data, op_clock.now_ms()))

    def _next_from(self, peer: int) -> tuple[torch.Tensor, float]:
        deadline_s = time.monotonic() + self.timeout_s
        while time.monotonic() < deadline_s:
            has_ended = self._transport.has_ended(peer)  # first, since its last tensor comes before its end
            try:
                return self._arrived[peer].get(timeout=CHECK_PEER_S)
            except queue.Empty:
                if has_ended:
                    raise FreeRideError(f"rank {peer} left in the middle of an iteration") from None
        raise FreeRideError(f"rank {peer} sent nothing within the job's time-out of {self.timeout_s:g} s")
