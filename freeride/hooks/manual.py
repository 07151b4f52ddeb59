"""Waits that the trainer marks itself."""

import posix
import sys

from freeride.hooks import gpu, setting, signals
from freeride.hooks.lender import Lender, Ticket, lender_for, shielded, warn_once
from freeride.hooks.patches import Patches
from freeride.hooks.waits import MOST_PLACES

MAX_EXPECTED_S = 86400

_lenders: dict[object, Lender | None] = {}
# Counts the waits since step(). Until that is first called it stays 0, and a wait is known by its line alone.
_position = 0
_iteration = 0


def step() -> None:
    """Marks the start of an iteration. Call it equally often on every rank.

    The slowdown budget needs it, and waits made by one line of a loop then get a forecast each.
    """
    global _position, _iteration
    _position = 1
    _iteration += 1
    for lender in set(_lenders.values()):
        if lender is not None:
            shielded(lender.fail, lender.mark_iteration, _iteration)


def marks_iterations() -> bool:
    return _iteration > 0


def lender_of(device: object, user: Patches | None = None) -> Lender | None:
    """None if the hooks stay out. The lender is held until `user` is undone, or else for good."""
    # A trainer may mark a wait before it first touches CUDA.
    name = ("default", gpu.current_gpu_index()) if device is None else device
    key = name, posix.environ.get(b"FREERIDE_DIR"), user  # os.environ keeps its values there, and is far slower
    if key not in _lenders:
        _lenders[key] = _acquire(device)
        if user and (lender := _lenders[key]):
            user.on_undo(lender.release)
            user.on_undo(lambda: _lenders.pop(key))
    return _lenders[key]


def _acquire(device: object) -> Lender | None:
    if setting.reason_to_stay_out() is not None:
        return None
    try:
        lender = lender_for(setting.default_device() if device is None else setting.named_device(device))
        lender.acquire()
    except Exception as error:
        signals.pass_on_if_the_trainers(error)
        warn_once(str(error))
        return None
    return lender


def _refuse(error: Exception) -> None:
    warn_once(f"bubble() takes a device name and a number of seconds ({error})")


class bubble:
    """Lends the device for the length of a `with` block in which the trainer only waits.

    `device` is `cpu:N`, or a GPU's number or UUID; by default the GPU that torch is using, else this
    rank's core. Without `expected_s` the length is learned.
    """

    __slots__ = ("_expected_ns", "_lender", "_ticket")

    def __init__(self, device: object = None, expected_s: float | None = None) -> None:
        self._ticket: Ticket | None = None
        self._lender = shielded(_refuse, self._find_lender, device, expected_s)

    def _find_lender(self, device: object, expected_s: float | None) -> Lender | None:
        self._expected_ns = 0 if expected_s is None else max(1, int(min(expected_s, MAX_EXPECTED_S) * 1e9))
        return lender_of(device)

    def __enter__(self) -> None:
        global _position
        caller = sys._getframe(1)
        key = id(caller.f_code), caller.f_lasti, _position
        if 0 < _position < MOST_PLACES:
            _position += 1
        if lender := self._lender:
            ticket = Ticket()
            shielded(lender.fail, lender.begin, ticket, key, self._expected_ns)
            self._ticket = ticket

    def __exit__(self, *exception: object) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket and (lender := self._lender):
            shielded(lender.fail, lender.end, ticket)
