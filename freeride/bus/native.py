"""The C core, and a mirror of the layout in native/page/page.h, which documents each field."""

import ctypes
import functools
from ctypes import c_bool, c_int64, c_uint32, c_uint64, c_void_p

from freeride.errors import FreeRideError
from freeride.system import binaries

PAGE_VERSION = 6
PAGE_BYTES = 131072
SLOTS = 8
BUBBLE_RING = 256
PREEMPTION_RING = 128
ITERATION_RING = 512
GPU_USERS = 32
LANES = 256
PROGRAMS = 32
FIRST_PROGRAM_LOCK = 16
OWNER_BITS = 4
MARK_KIND_BITS = 3
NOBODY = 0
FOREVER = NEED_LONGEST = 2**64 - 1
ANY_LENGTH_US = 10**9
HOST_FREE, HOST_HELD, HOST_PARKED = range(3)
MEMORY_NOT_WANTED, MEMORY_WANTED, MEMORY_GIVEN, MEMORY_SWAP_WANTED = range(4)
SWAP_NONE, SWAP_LEAVING, SWAP_OUT, SWAP_RETURNING = range(4)
SWAP_NO_FAILURE, SWAP_FAILED, SWAP_SHARES_MEMORY = range(3)
SLICES_UNTESTED, SLICES_WORK, SLICES_REFUSED, SLICES_IGNORED = range(4)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class BubbleFields(ctypes.Structure):
    _fields_ = _fields(c_uint64, "epoch open_ns forecast_ns close_ns is_silence")


class PreemptionFields(ctypes.Structure):
    _fields_ = _fields(c_uint64, "epoch lease_end_ns closed_ns idle_ns")


class IterationFields(ctypes.Structure):
    _fields_ = _fields(c_uint64, "number length_ns lent")


class GpuUserFields(ctypes.Structure):
    _fields_ = _fields(c_uint64, "pid bytes swappable_bytes swapped_bytes pinned_bytes")


class ProgramFields(ctypes.Structure):
    _fields_ = _fields(c_uint64, "pid idle_since_ns")


class LaneFields(ctypes.Structure):
    _fields_ = _fields(c_uint32, "reached marked_us queued_us pid")


class SlotFields(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint32, "doorbell host released frozen leases saving swap swap_doorbell"),
        *_fields(c_uint64, "margin_ns need_ns stopped_ns granted_ns leased_ns used_ns is_idle"),
        *_fields(c_uint64, "overrun_ns steps total step_due_ns preemption_count"),
        *_fields(c_uint64, "host_limit_bytes host_bytes host_refused_bytes"),
        *_fields(c_uint64, "gpu_limit_bytes gpu_unseen_bytes gpu_refused_bytes swap_room_bytes swap_failure"),
        *_fields(c_uint32, "lease_left has_long_launches stream_changes lane_count slice_us"),
        *_fields(c_uint32, "supervisor_pid memory_request is_terminated"),
        ("priority", c_int64),
        ("lanes", LaneFields * LANES),
        ("gpu_users", GpuUserFields * GPU_USERS),
        ("preemptions", PreemptionFields * PREEMPTION_RING),
    )


class PageFields(ctypes.Structure):
    _fields_ = (
        ("word", c_uint64),
        *_fields(c_uint32, "version run_queue paused lent_ppm"),
        *_fields(c_uint64, "longest_ns usual_ns shares_mps extended_epoch extended_end_ns forecast_end_ns"),
        *_fields(c_uint64, "erratic_after_ns transfer_ns takes_turns slice_us is_notified time_slices"),
        *_fields(c_uint64, "next_control control_at_bubble_ns is_guarded memory_wanted_until_ns memory_requests"),
        *_fields(c_uint64, "silent_after_ns silent_epoch silent_total_ns bubble_count bubble_total_ns"),
        *_fields(c_uint64, "control_until_ns iteration_count marks_iterations trainer_pid"),
        *_fields(c_uint64, "reserved_bytes peak_reserved_bytes"),
        *_fields(c_uint64, "watches_cache cached_bytes cached_epoch cache_wanted_epoch"),
        ("bubbles", BubbleFields * BUBBLE_RING),
        ("iterations", IterationFields * ITERATION_RING),
        ("programs", ProgramFields * PROGRAMS),
        ("slots", SlotFields * SLOTS),
    )


_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "fr_page_struct_bytes": (c_uint64, []),
    "fr_doorbell_wait": (c_bool, [c_void_p, c_uint32, c_uint64]),
    "fr_doorbell_ring": (None, [c_void_p]),
    "fr_swap": (c_bool, [c_void_p, c_uint32, c_uint32]),
    "fr_open": (c_uint64, [c_void_p, c_uint32, c_uint64]),
    "fr_open_free_device": (None, [c_void_p]),
    "fr_open_silence": (c_uint64, [c_void_p]),
    "fr_end_silence": (None, [c_void_p]),
    "fr_announce": (None, [c_void_p]),
    "fr_revise": (None, [c_void_p, c_uint64]),
    "fr_close": (c_uint64, [c_void_p]),
    "fr_begin_control": (None, [c_void_p, c_uint64]),
    "fr_choose_owner": (c_uint32, [c_void_p, c_uint32]),
    "fr_grant": (c_bool, [c_void_p, c_uint32, c_uint32, c_uint64]),
    "fr_revoke": (c_bool, [c_void_p, c_uint64]),
    "fr_await_lease": (c_bool, [c_void_p, c_uint32, c_uint64, c_bool, c_uint64]),
}


@functools.cache
def library(*, blocking: bool = False) -> ctypes.CDLL:
    """Only the blocking handle releases the GIL, so calls through the other never overlap in one process."""
    try:
        core = (ctypes.CDLL if blocking else ctypes.PyDLL)(str(binaries.CORE_LIBRARY))
    except OSError as error:
        raise FreeRideError(f"FreeRide's C core is not built ({error}): install the package with pip") from error
    is_whole = all(hasattr(core, name) for name in _SIGNATURES)
    for name, (result, arguments) in _SIGNATURES.items() if is_whole else ():
        function = getattr(core, name)
        function.restype, function.argtypes = result, arguments
    if not is_whole or core.fr_page_struct_bytes() != ctypes.sizeof(PageFields):
        raise FreeRideError("FreeRide's C core is out of date: install the package again")
    return core
