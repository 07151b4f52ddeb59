"""What a trainer has to say in `status`. It is a JSON file, which counts while its writer holds a lock on it."""

import contextlib
import fcntl
import json
from pathlib import Path
from typing import Any, TextIO

from freeride.system import durable
from freeride.system.paths import Paths

MAX_STATUS_BYTES = 65536
# `freeride profile` sets this for the trainer, which then sorts its bubbles into kinds.
PROFILE_VARIABLE = "FREERIDE_BUBBLE_PROFILE"
FACTS = ("unhooked", "remark", "links", "schedule")
RECORDED = ("unhooked", "stage", "bubble_profile")  # for the history
_TEXTS = FACTS[:2]


def write(path: Path, facts: dict[str, Any]) -> TextIO:
    """The status stands until the file that is returned is closed."""
    draft = path.with_suffix(".draft")
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(draft.open("w"))
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps(facts, allow_nan=False), file=file, flush=True)
        durable.publish(draft, path, sync_folder=False)
        on_failure.pop_all()
    return file


def read(paths: Paths, device: str, names: tuple[str, ...] = FACTS) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(names)
    for path in paths.live.glob(paths.trainer_status(device, "*").name):
        with contextlib.suppress(OSError, ValueError, RecursionError, AttributeError), path.open("rb") as file:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                continue  # its writer has gone
            for name, value in json.loads(file.read(MAX_STATUS_BYTES), parse_int=_small_int).items():
                if name in names and value is not None:
                    found[name] = str(value) if name in _TEXTS else value
    return found


def _small_int(digits: str) -> int | float:
    return int(digits) if len(digits) < 19 else float(digits)  # msgpack takes 64 bits
