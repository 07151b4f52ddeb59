"""Finds out who else uses a device, for `--lend-unused`. These read NVML and /proc, so they may block."""

import contextlib
import os
from pathlib import Path

import psutil

from freeride.agents.launches import Launches
from freeride.agents.policy.unused import Others
from freeride.system import task_environment
from freeride.system.paths import Paths

CPU_TIMES = Path("/proc/stat")
KINDS_OF_TIME = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
CORE_WINDOW_S = 1.0
# Below this, it is the agent itself, a shell, or a `freeride status`.
LEAST_SHARE_OF_A_CORE = 0.5


def on_a_gpu(pids: set[int], paths: Paths) -> Others:
    """Who it is, should the GPU be in use. NVML lists `pids`, which are no task's, and it may hide others."""
    if any(_is_a_stranger(pid, paths) for pid in pids):
        return Others.STRANGER
    with contextlib.closing(Launches(paths)) as launches:
        return Others.HARMLESS if launches.any_is_left() else Others.STRANGER


def _is_a_stranger(pid: int, paths: Paths) -> bool:
    try:
        return psutil.Process(pid).environ().get(task_environment.GUARD) != str(paths.live)
    except psutil.AccessDenied:
        return True
    except psutil.NoSuchProcess:
        return False


class CoreWatch:
    def __init__(self, core: int) -> None:
        self.others = Others.NOBODY
        self._core = core
        self._earlier = self._read()
        self._had_tasks = False  # since then

    def _read(self) -> dict[str, float]:
        """psutil lists only the cores that are online, without their numbers."""
        for name, *ticks in map(str.split, CPU_TIMES.read_text().splitlines()):
            if name == f"cpu{self._core}":
                ticks_per_s = os.sysconf("SC_CLK_TCK")
                return {kind: int(count) / ticks_per_s for kind, count in zip(KINDS_OF_TIME, ticks, strict=False)}
        return {}

    def look(self, has_tasks: bool) -> None:
        self._had_tasks |= has_tasks
        times_s = self._read()
        spent_s = {kind: time_s - self._earlier.get(kind, 0) for kind, time_s in times_s.items()}
        if (whole_s := sum(spent_s.values())) < CORE_WINDOW_S:
            return
        self._earlier = times_s
        # Tasks run niced, and their time in the kernel cannot be told from that of others.
        others_s = spent_s["user"] if self._had_tasks else spent_s["user"] + spent_s["nice"] + spent_s["system"]
        self.others = Others.HARMLESS if others_s > LEAST_SHARE_OF_A_CORE * whole_s else Others.NOBODY
        self._had_tasks = has_tasks
