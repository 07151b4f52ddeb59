"""For `--lend-memory`: in a long bubble, says what torch has cached, and releases that if the agent asks."""

import atexit
import os
import threading
from time import monotonic_ns

from freeride.bus.page import Bubble, Page
from freeride.hooks import gpu

REPORT_AFTER_NS = 250_000_000

_in_torch = threading.Lock()


class Cache:
    def __init__(self, page: Page, device: str) -> None:
        self._page = page
        self._device = device
        self._released_epoch = 0

    def look(self, *, may_have_receives_posted: bool) -> None:
        """On a thread of ours. Releasing waits for all of the GPU's work, which a receive could keep up for ever."""
        fields = self._page.fields
        bubble = self._page.open_bubble() if fields.watches_cache else None
        if (
            bubble is None
            or bubble.epoch == self._released_epoch
            or (may_have_receives_posted and not bubble.is_silence)
        ):
            return
        is_wanted = fields.cache_wanted_epoch == bubble.epoch
        is_due = fields.cached_epoch != bubble.epoch and monotonic_ns() >= bubble.open_ns + REPORT_AFTER_NS
        if (is_wanted or is_due) and _in_torch.acquire(blocking=False):
            try:
                self._ask_torch(bubble, is_wanted=is_wanted)
            finally:
                _in_torch.release()

    def _ask_torch(self, bubble: Bubble, *, is_wanted: bool) -> None:
        fields = self._page.fields
        if (index := gpu.torch_index_of(self._device)) is None:
            return
        if is_wanted:
            fields.cached_bytes = 0  # first, or the agent would count it both as cached and as free
            self._released_epoch = bubble.epoch
            gpu.release_cache(index)
        else:
            fields.cached_bytes = gpu.cached_bytes(index)
        fields.cached_epoch = bubble.epoch


def _stop() -> None:
    # A thread that comes back from torch while the interpreter shuts down aborts the process.
    _in_torch.acquire(timeout=gpu.PATIENCE_S)


def _disown() -> None:
    global _in_torch
    _in_torch = threading.Lock()


atexit.register(_stop)
os.register_at_fork(after_in_child=_disown)
