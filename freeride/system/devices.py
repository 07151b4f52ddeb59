"""Device names, and the only use of NVML. Inside FreeRide a device is `cpu:N` or a GPU's UUID."""

import contextlib
import functools
import os
import re
from typing import Any, NamedTuple

from freeride.errors import FreeRideError

_CORE = re.compile(r"cpu:(\d{1,4})", re.ASCII)
_GPU_NUMBER = re.compile(r"(?:cuda:)?(\d{1,4})", re.ASCII)
_UNREADABLE = ""  # in place of a UUID, so that the other GPUs keep their numbers
_GPU_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class UnreadableGpu(FreeRideError):
    pass


class GpuMemory(NamedTuple):
    total_bytes: int
    free_bytes: int


class DriverVersions(NamedTuple):
    driver: str
    cuda_major: int


def core_of(device: str) -> int | None:
    """None for a GPU."""
    return int(device[4:]) if device.startswith("cpu:") else None


def resolve(name: str | int) -> str:
    text = str(name).strip()
    if match := _CORE.fullmatch(text):
        return f"cpu:{int(match[1])}"
    if _GPU_UUID.fullmatch(text):
        return text
    if match := _GPU_NUMBER.fullmatch(text):
        found = _visible_by_number()[int(match[1]) :][:1]
    elif text.startswith("GPU-"):
        found = [uuid for uuid in all_gpus() if uuid.startswith(text)]
    else:
        raise FreeRideError(f"{text!r} is not a device: give a GPU's number or UUID, or cpu:N for core N")
    if len(found) != 1:
        raise FreeRideError(f"there is no GPU {text} ({len(visible_gpus())} visible): see nvidia-smi -L, or use cpu:N")
    if found[0] == _UNREADABLE:
        raise UnreadableGpu(f"NVML cannot read GPU {text}: see nvidia-smi")
    return found[0]


def default_devices() -> list[str]:
    """Every visible GPU, or on a machine that shows none, every core."""
    if gpus := visible_gpus():
        return gpus
    if "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        raise FreeRideError("CUDA_VISIBLE_DEVICES names a MIG instance, and FreeRide lends only whole GPUs")
    if _visible_by_number():
        raise UnreadableGpu("NVML cannot read any GPU here: see nvidia-smi")
    return [f"cpu:{core}" for core in sorted(os.sched_getaffinity(0))]


def require_present(device: str) -> None:
    core = core_of(device)
    if core is None and device not in all_gpus():
        raise FreeRideError(f"there is no GPU {device} here: see nvidia-smi -L")
    if core is not None and not os.path.isdir(f"/sys/devices/system/cpu/cpu{core}"):
        raise FreeRideError(f"there is no core {core}: this machine has cpu:0 to cpu:{(os.cpu_count() or 1) - 1}")


def visible_gpus() -> list[str]:
    return [uuid for uuid in _visible_by_number() if uuid != _UNREADABLE]


def _visible_by_number() -> list[str]:
    """In CUDA's order. As in CUDA, the list ends at the first entry that names no GPU."""
    gpus = _gpus_by_number()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return gpus
    visible: list[str] = []
    for entry in map(str.strip, listed.split(",")):
        found = gpus[int(entry) :][:1] if entry.isdecimal() else [uuid for uuid in gpus if uuid.startswith(entry)]
        if not entry or len(found) != 1:
            break
        visible += found
    return visible


@functools.cache
def _nvml() -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def driver_versions() -> DriverVersions | None:
    if (nvml := _nvml()) is None:
        return None
    with contextlib.suppress(nvml.NVMLError):
        return DriverVersions(nvml.nvmlSystemGetDriverVersion(), nvml.nvmlSystemGetCudaDriverVersion() // 1000)
    return None


def all_gpus() -> list[str]:
    return [uuid for uuid in _gpus_by_number() if uuid != _UNREADABLE]


def number_of(gpu: str) -> int | None:
    """As nvidia-smi has it, whatever CUDA_VISIBLE_DEVICES says."""
    gpus = _gpus_by_number()
    return gpus.index(gpu) if gpu in gpus else None


def _gpus_by_number() -> list[str]:
    if (nvml := _nvml()) is None:
        return []
    gpus = [_UNREADABLE]
    with contextlib.suppress(nvml.NVMLError):
        gpus *= nvml.nvmlDeviceGetCount()
    for index in range(len(gpus)):
        with contextlib.suppress(nvml.NVMLError):
            gpus[index] = nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index))
    return gpus


def _query(function: str, uuid: str, *arguments: object) -> Any:
    nvml = _nvml()
    try:
        return getattr(nvml, function)(nvml.nvmlDeviceGetHandleByUUID(uuid), *arguments)
    except nvml.NVMLError:
        return None


def gpu_has_mig(uuid: str) -> bool:
    modes = _query("nvmlDeviceGetMigMode", uuid)  # the present one, and the one after a reset
    return bool(modes and modes[0])


def gpu_is_exclusive(uuid: str) -> bool:
    """Its compute mode lets one process use it at most."""
    return bool(_query("nvmlDeviceGetComputeMode", uuid))


def gpu_memory(uuid: str) -> GpuMemory | None:
    memory = _query("nvmlDeviceGetMemoryInfo", uuid)
    return memory and GpuMemory(memory.total, memory.free)


def gpu_driver_bytes(uuid: str) -> int:
    """What the driver keeps for itself, which is never free."""
    memory = _query("nvmlDeviceGetMemoryInfo", uuid, _nvml().nvmlMemory_v2)
    return int(memory.reserved) if memory else 0


def gpu_process_bytes(uuid: str) -> dict[int, int]:
    """In a container the pids may be the host's, or missing. They are never to be signalled."""
    processes = _query("nvmlDeviceGetComputeRunningProcesses", uuid) or []
    return {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}


def gpu_name(uuid: str) -> str:
    return _query("nvmlDeviceGetName", uuid) or uuid


def gpu_energy_mj(uuid: str) -> int | None:
    """Since the driver was loaded. None before Volta."""
    energy_mj = _query("nvmlDeviceGetTotalEnergyConsumption", uuid)
    return None if energy_mj is None else int(energy_mj)


def gpu_busy_share(uuid: str) -> float | None:
    rates = _query("nvmlDeviceGetUtilizationRates", uuid)
    return None if rates is None else float(rates.gpu) / 100
