"""What a task's folder gives to a run of it, under an agent or alone, and takes from it."""

import contextlib
import os
import secrets
import signal
import time

from freeride.errors import FreeRideError
from freeride.store import held_paths, logs
from freeride.store.queue import CHECKPOINT_FOLDER, Claim
from freeride.store.records import State
from freeride.system import task_environment as variables

MAX_REASON_LENGTH = 300


def begin(claim: Claim, device: str | None, *, gated: bool) -> None:
    record = claim.record
    place = {"node": os.uname().nodename, "device": device, "gated": gated, "run": secrets.token_hex(16)}
    progress = {"attempts": record.attempts + 1, "exit_code": None, "started_ns": time.time_ns()}
    claim.save(record.moved_to(State.STARTING, **place, **progress))


def prepare(claim: Claim) -> dict[str, str]:
    """Returns the run's environment."""
    record, directory = claim.record, claim.directory
    if not os.path.isdir(record.request.cwd):
        raise FreeRideError(f"its directory, {record.request.cwd}, is gone")
    (directory / "files").mkdir(mode=0o700, exist_ok=True)
    (directory / "error").unlink(missing_ok=True)
    if record.request.watched:
        held_paths.hold(claim, record.request.watched)
    ours = {
        variables.TASK_DIR: str(directory / "files"),
        variables.CHECKPOINT_DIR: str(directory / CHECKPOINT_FOLDER),
        variables.ERROR_FILE: str(directory / "error"),
        variables.ATTEMPT: str(record.attempts),
        variables.OVERRUNS: str(record.overruns),
        variables.RUN: str(record.run),
        variables.SHARD: str(record.request.shard or "0/1"),
    }
    if record.request.shard:
        ours[variables.SHARDS_DIR] = str(directory.with_name(record.request.shard.whole_id))
    return {"PYTHONUNBUFFERED": "1"} | claim.environment() | ours


def failure(claim: Claim, exit_code: int | None) -> str | None:
    """What went wrong in a run that has just ended, if anything did."""
    if exit_code == 0:
        watched = claim.record.request.watched
        return held_paths.finish(claim, watched) if watched else None
    if exit_code is None:
        return "its supervisor died"
    if exit_code < 0:
        return f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    with contextlib.suppress(OSError), (claim.directory / "error").open(errors="replace") as error:
        if summary := " ".join(error.read(MAX_REASON_LENGTH).split()):
            return summary
    last_line = logs.last_line(claim.directory)[:MAX_REASON_LENGTH]
    return f"exited with status {exit_code}" + (f": {last_line}" if last_line else "")
