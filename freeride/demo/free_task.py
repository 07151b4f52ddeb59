"""Runs a task with no agent and no gate, counting its steps in a file: COUNTER_FILE BACKEND TASK [ARGUMENT...]."""

import contextlib
import ctypes
import mmap
import sys

from freeride.worker import cuda
from freeride.worker.pacing import Pacer
from freeride.worker.runner import run_task


def main() -> None:
    counter_file, backend, target, *arguments = sys.argv[1:]
    with open(counter_file, "r+b") as file:
        counter = ctypes.c_uint64.from_buffer(mmap.mmap(file.fileno(), 8))

    def note_steps(steps: int, _total: int | None) -> None:
        counter.value = steps

    with contextlib.suppress(KeyboardInterrupt):
        run_task(target, arguments, backend, Pacer(note_steps))
    if backend == "cuda":
        cuda.synchronize()  # an MPS client must not end with work in flight


if __name__ == "__main__":
    main()
