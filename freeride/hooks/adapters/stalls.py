"""Waits of any PyTorch job: for the data loader, and for a checkpoint to be written."""

import functools
import importlib
import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any

from freeride.hooks import bubble_profile, manual
from freeride.hooks.lender import Lender, Ticket, shielded, warn_once
from freeride.hooks.patches import Patches
from freeride.hooks.watcher import watcher
from freeride.system.devices import core_of

SAFETENSORS = "safetensors.torch"
# A batch that comes within this time was no stall.
READY_WITHIN_S = 0.001
LARGE_RECORD_BYTES = 4 * 2**20
# A forecast is cut to what writes really take, but never raised.
SLOWEST_DISK_NS_PER_BYTE = 20
MOST_OPTIMIZERS = 64

_optimizer_steps = itertools.count()


FindLender = Callable[[], Lender | None]


def install(patches: Patches) -> None:
    loading = importlib.import_module("torch.utils.data.dataloader")
    _wrap(patches, getattr(loading, "_MultiProcessingDataLoaderIter", None), "_try_get_data", _from_workers)
    _wrap(patches, getattr(loading, "_SingleProcessDataLoaderIter", None), "_next_data", _in_process)
    _wrap(patches, sys.modules["torch"].serialization, "_save", _torch_save)
    if hasattr(sys.modules.get(SAFETENSORS), "serialize_file"):  # it may be halfway through its import
        patches.share(install_for_safetensors)
    after_step = _marking(functools.partial(_find_lender, patches))
    patches.on_undo(
        importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook(after_step).remove
    )


def install_for_safetensors(patches: Patches) -> None:
    _wrap(patches, sys.modules[SAFETENSORS], "serialize_file", _whole_file)


def _wrap(patches: Patches, holder: object, name: str, wrapper: Callable[..., Any]) -> None:
    """What another version lacks is left out."""
    if run := getattr(holder, name, None):
        patches.set(holder, name, functools.wraps(run)(wrapper(run, functools.partial(_find_lender, patches))))


def _find_lender(patches: Patches) -> Lender | None:
    is_trainers_thread = threading.get_ident() == (watcher.home_thread or threading.main_thread().ident)
    if not patches.are_in_force or not is_trainers_thread:  # a thread that prefetches or saves stalls nobody
        return None
    return watcher.lender or shielded(lambda error: warn_once(str(error)), manual.lender_of, None, patches)


def _is_wanted(lender: Lender | None) -> bool:
    return lender is not None and shielded(lender.fail, lender.timeline) is not None


def _lending(
    lender: Lender | None, key: str, expected_ns: int, run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if lender is None:
        return run(*args, **kwargs)
    ticket = Ticket()
    try:
        shielded(lender.fail, _begin, lender, ticket, key, expected_ns)
        return run(*args, **kwargs)
    finally:
        shielded(lender.fail, _end, lender, ticket, key)


def _begin(lender: Lender, ticket: Ticket, key: str, expected_ns: int) -> None:
    if profile := bubble_profile.of(lender):
        profile.before_wait()
    lender.begin(ticket, key, expected_ns)


def _end(lender: Lender, ticket: Ticket, key: str) -> None:
    if lender.end(ticket) and (profile := bubble_profile.of(lender)):
        profile.after_wait("loader" if key in ("loader", "loading") else "checkpoint")


def _from_workers(run: Callable[..., Any], find_lender: FindLender) -> Callable[..., Any]:
    def fetch(self: Any, *args: Any, **kwargs: Any) -> None:
        # A signal handler may raise while the bubble closes. The loader would wait for ever for a batch lost there.
        self._freeride_fetched = run(self, *args, **kwargs)

    def try_get_data(self: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(self).get("_freeride_fetched") is None:
            lender = find_lender()
            if _is_wanted(lender) and (first_try := run(self, READY_WITHIN_S))[0]:
                return first_try
            _lending(lender, "loader", 0, fetch, self, *args, **kwargs)
        fetched, self._freeride_fetched = self._freeride_fetched, None
        return fetched

    return try_get_data


def _in_process(run: Callable[..., Any], find_lender: FindLender) -> Callable[..., Any]:
    """With no workers, the trainer loads by itself. That leaves a GPU idle, unless the batches come from it."""

    def next_data(self: Any) -> Any:
        lender = find_lender()
        if lender is None or core_of(lender.device) is not None or not _is_wanted(lender):
            return run(self)
        batch = _lending(lender if vars(self).get("_freeride_on_host") else None, "loading", 0, run, self)
        if "_freeride_on_host" not in vars(self):
            leaves = sys.modules["torch"].utils._pytree.tree_leaves(batch)
            self._freeride_on_host = not any(getattr(leaf, "is_cuda", False) for leaf in leaves)
        return batch

    return next_data


class _Archive:
    """Lends each write, and not the copies from the GPU between them."""

    def __init__(self, archive: Any, lender: Lender) -> None:
        self._archive = archive
        self._lender = lender

    def write_record(self, name: str, data: Any, size_bytes: int) -> Any:
        expected_ns = size_bytes * SLOWEST_DISK_NS_PER_BYTE if size_bytes >= LARGE_RECORD_BYTES else 0
        key = "large record" if expected_ns else "small record"
        return _lending(self._lender, key, expected_ns, self._archive.write_record, name, data, size_bytes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)


def _torch_save(run: Callable[..., Any], find_lender: FindLender) -> Callable[..., Any]:
    def save(value: object, archive: Any, *args: Any, **kwargs: Any) -> Any:
        lender = find_lender()
        return run(value, _Archive(archive, lender) if lender and _is_wanted(lender) else archive, *args, **kwargs)

    return save


def _whole_file(run: Callable[..., Any], find_lender: FindLender) -> Callable[..., Any]:
    return lambda *args, **kwargs: _lending(find_lender(), "safetensors", 0, run, *args, **kwargs)


def _marking(find_lender: FindLender) -> Callable[..., None]:
    """Outside a pipeline, the steps of the optimizer that is in use mark the iterations for the slowdown budget."""
    chosen_id = others_since = 0

    def after_step(optimizer: object, *_: object) -> None:
        nonlocal chosen_id, others_since
        if sys.modules["torch"].compiler.is_compiling() or watcher.lender is not None or manual.marks_iterations():
            return
        if chosen_id not in (0, id(optimizer)) and (others_since := others_since + 1) < MOST_OPTIMIZERS:
            return
        chosen_id, others_since = id(optimizer), 0
        if lender := find_lender():
            shielded(lender.fail, lender.mark_iteration, next(_optimizer_steps))

    return after_step
