"""A stand-in for NVML, which sees the GPU of the stand-in driver. The file STAND_IN_MEMORY/../nvml names its faults."""

import fcntl
import os
import time
from pathlib import Path
from types import SimpleNamespace

UUID = "GPU-abababab-abab-abab-abab-abababababab"
TOTAL_BYTES = 80 << 30
nvmlMemory_v2 = 2
FOLDER = Path(os.environ["STAND_IN_MEMORY"])


class NVMLError(Exception):
    pass


def _has(fault):
    faults = FOLDER.parent / "nvml"
    return faults.exists() and fault in faults.read_text().split()


def _bytes_by_pid():
    found = {}
    for path in FOLDER.iterdir():
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found[int(path.name)] = int.from_bytes(file.read(8), "little")
    return found


def nvmlInit():
    pass


def nvmlSystemGetDriverVersion():
    return "470.0" if _has("old") else "580.0"


def nvmlSystemGetCudaDriverVersion():
    return 11040 if _has("old") else 13000


def nvmlDeviceGetCount():
    return 1 + _has("first-is-lost")


def nvmlDeviceGetHandleByIndex(index):
    if index < _has("first-is-lost"):
        raise NVMLError("GPU is lost")


def nvmlDeviceGetHandleByUUID(uuid):
    pass


def nvmlDeviceGetUUID(handle):
    return UUID


def nvmlDeviceGetMemoryInfo(handle, version=None):
    if _has("no-memory"):
        raise NVMLError("Not Supported")
    return SimpleNamespace(total=TOTAL_BYTES, reserved=0, free=TOTAL_BYTES - sum(_bytes_by_pid().values()))


def nvmlDeviceGetComputeRunningProcesses(handle):
    while _has("stalls"):
        (FOLDER.parent / "stalled").touch()
        time.sleep(0.01)
    return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in _bytes_by_pid().items()]


def nvmlDeviceGetComputeMode(handle):
    return 3 * _has("exclusive")


def nvmlDeviceGetMigMode(handle):
    return [int(_has("mig"))] * 2


def __getattr__(name):
    def unsupported(*arguments):
        raise NVMLError("Not Supported")

    if not name.startswith("nvml"):
        raise AttributeError(name)
    return unsupported
