"""The process of an iterative task, as the agent starts it: TARGET [ARGUMENT...]."""

import contextlib
import os
import signal
import sys
import traceback
from pathlib import Path

from freeride.bus import task_environment as variables
from freeride.bus.page import OWNER_VARIABLE, PAGE_VARIABLE, Page
from freeride.errors import FreeRideError
from freeride.worker.pacing import GatedPacer, WholeStepPacer
from freeride.worker.runner import run_task


def main() -> None:
    page, owner = Page(Path(os.environ[PAGE_VARIABLE])), int(os.environ[OWNER_VARIABLE])
    pacer = (GatedPacer if os.environ[variables.GATED] == "1" else WholeStepPacer)(page, owner)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that a cancelled task cleans up
    try:
        run_task(sys.argv[1], sys.argv[2:], os.environ[variables.BACKEND], pacer)
    except Exception as error:
        if isinstance(error, FreeRideError):
            print(summary := str(error), file=sys.stderr)
        else:
            traceback.print_exc()
            summary = f"{type(error).__name__}: {error}".removesuffix(": ")
        with contextlib.suppress(OSError):
            Path(os.environ[variables.ERROR_FILE]).write_text(summary, "utf-8", "backslashreplace")
        sys.exit(1)


if __name__ == "__main__":
    main()
