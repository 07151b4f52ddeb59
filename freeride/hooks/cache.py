"""For `--lend-memory`: in a long bubble, says what torch has cached, and releases that if the agent asks."""

from time import monotonic_ns

from freeride.bus.page import Page
from freeride.hooks import gpu

REPORT_AFTER_NS = 250_000_000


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
        if not (is_wanted or is_due) or (index := gpu.torch_index_of(self._device)) is None:
            return
        if is_wanted:
            fields.cached_bytes = 0  # first, or the agent would count it both as cached and as free
            self._released_epoch = bubble.epoch
            gpu.release_cache(index)
        else:
            fields.cached_bytes = gpu.cached_bytes(index)
        fields.cached_epoch = bubble.epoch
