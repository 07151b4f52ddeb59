"""The hooks need a few descriptors and threads. They never take the trainer's last, and libzmq aborts without them."""

import os
import threading

from freeride.errors import FreeRideError
from freeride.hooks import signals

# The hooks hold about a dozen for each device.
SPARE_DESCRIPTORS = 48
SPARE_THREADS = 4

_has_had_threads = False


def require_spare() -> None:
    global _has_had_threads
    if not _has_descriptors():
        raise FreeRideError("this process has too few file descriptors to spare; see ulimit -n")
    _has_had_threads = _has_had_threads or _has_threads()
    if not _has_had_threads:
        raise FreeRideError("this process has too few threads to spare; see ulimit -u")


def _has_descriptors() -> bool:
    """It counts them, since opening that many could make an open() fail in another thread."""
    with signals.ignoring(OSError):
        return os.sysconf("SC_OPEN_MAX") - len(os.listdir("/proc/self/fd")) >= SPARE_DESCRIPTORS
    return False


def _has_threads() -> bool:
    threads, finish = [], threading.Lock()

    def wait() -> None:
        with finish:
            pass

    with finish, signals.ignoring(RuntimeError):
        for _ in range(SPARE_THREADS):
            thread = threading.Thread(target=wait, daemon=True)
            thread.start()
            threads.append(thread)
    for thread in threads:
        thread.join()
    return len(threads) == SPARE_THREADS
