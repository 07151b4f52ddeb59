"""The process of an iterative task, as the agent or `run --resume` starts it: TARGET [ARGUMENT...]."""

import contextlib
import gc
import os
import signal
import sys
import traceback
from pathlib import Path

from freeride.bus.page import Page
from freeride.errors import FreeRideError
from freeride.system import task_environment as variables
from freeride.units import parse_duration_s
from freeride.worker.checkpoints import CannotResume
from freeride.worker.joining import Shard
from freeride.worker.pacing import GatedPacer, Pacer, StepPrinter, WholeStepPacer
from freeride.worker.runner import run_task


def _pacer() -> Pacer:
    if variables.PAGE not in os.environ:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # `run --resume` turns Ctrl-C into SIGTERM
        return Pacer(StepPrinter())
    page = Page(Path(os.environ[variables.PAGE]))
    owner = int(os.environ[variables.OWNER])
    step_limit_ns = int(parse_duration_s(os.environ.get(variables.STEP_LIMIT, "0")) * 1e9)
    kind = GatedPacer if os.environ[variables.GATED] == "1" else WholeStepPacer
    return kind(page, owner, step_limit_ns, int(os.environ[variables.OVERRUNS]))


def _shard() -> Shard | None:
    if variables.SHARDS_DIR not in os.environ:
        return None
    index, count = map(int, os.environ[variables.SHARD].split("/"))
    return Shard(index, count, Path(os.environ[variables.SHARDS_DIR]))


def main() -> None:
    gc.freeze()  # so that no collection spends a bubble on FreeRide's imports
    try:
        checkpoint_dir = Path(os.environ[variables.CHECKPOINT_DIR])
        run_task(sys.argv[1], sys.argv[2:], os.environ[variables.BACKEND], _pacer(), checkpoint_dir, _shard())
    except Exception as error:
        if isinstance(error, FreeRideError):
            summary = str(error)
            print(summary, file=sys.stderr)
        else:
            traceback.print_exc()
            summary = f"{type(error).__name__}: {error}".removesuffix(": ")
        with contextlib.suppress(OSError):
            Path(os.environ[variables.ERROR_FILE]).write_text(summary, "utf-8", "backslashreplace")
        sys.exit(os.EX_TEMPFAIL if isinstance(error, CannotResume) else 1)  # EX_TEMPFAIL asks for another start


if __name__ == "__main__":
    main()
