"""What an exit that nobody asked for means for its task: it is done, starts again, is retried, or has failed.

A watch's task can also be skipped, if its path was gone when it started.
"""

import dataclasses
import os

from freeride.store.records import SKIPPED, Record, State

CRASH_RETRIES = 3
COULD_NOT_START = "could not start: "


def after_exit(record: Record, exit_code: int | None, failure: str | None, *, may_retry: bool = True) -> Record:
    """`exit_code` is negative for a signal, and None if the run was lost. `failure` says what went wrong.

    The result has one more in `failures` if, and only if, the run failed.
    """
    record = dataclasses.replace(record, exit_code=exit_code, run=None)
    if exit_code == 0 and failure is None:
        return record.moved_to(State.DONE, reason=None)
    if record.request.watched and failure and failure.startswith(COULD_NOT_START + SKIPPED):
        return record.moved_to(State.CANCELLED, reason=failure.removeprefix(COULD_NOT_START), exit_code=None)
    if record.request.iterative and asks_for_another_start(exit_code, failure):
        return record.moved_to(State.QUEUED, reason=failure)
    is_retried = may_retry and record.failures < _allowed_retries(record, exit_code)
    return record.moved_to(State.QUEUED if is_retried else State.FAILED, reason=failure, failures=record.failures + 1)


def _allowed_retries(record: Record, exit_code: int | None) -> int:
    if record.request.retries is not None:
        return record.request.retries
    has_crashed = exit_code is None or exit_code < 0
    return CRASH_RETRIES if has_crashed else 0


def asks_for_another_start(exit_code: int | None, failure: str | None) -> bool:
    """A function's process ends so when it has dropped a checkpoint that it could not resume from."""
    return exit_code == os.EX_TEMPFAIL and (failure or "").startswith("cannot resume")
