"""Whether this process lends at all, and which device."""

import os
import sys
from typing import Any

from freeride.hooks import gpu
from freeride.system import devices, task_environment


def reason_to_stay_out() -> str | None:
    if os.environ.get("FREERIDE_DISABLE", "").lower() not in ("", "0", "false", "no"):
        return "FREERIDE_DISABLE is set"
    if task_environment.PAGE in os.environ:
        return "this process is itself a side task"
    loading = sys.modules.get("torch.utils.data")
    if getattr(loading, "get_worker_info", lambda: None)() is not None:
        return "this process is a data loader's worker"
    return None


def device_of(torch_device: Any) -> str:
    if torch_device.type != "cuda" or os.environ.get("FREERIDE_DEVICE"):
        return cpu_device()
    index = torch_device.index
    return gpu.gpu_uuid(sys.modules["torch"].cuda.current_device() if index is None else index)


def named_device(name: object) -> str:
    text = str(name)
    if text == "cpu":
        return cpu_device()
    number = text.removeprefix("cuda").removeprefix(":")
    current = gpu.current_gpu_index()
    if current is not None and (text == "cuda" or number.isdecimal()):
        return gpu.gpu_uuid(int(number or current))  # CUDA's own numbering, where we can ask it
    return devices.resolve("0" if text == "cuda" else text)


def default_device() -> str:
    index = gpu.current_gpu_index()
    return cpu_device() if index is None or os.environ.get("FREERIDE_DEVICE") else gpu.gpu_uuid(index)


def cpu_device() -> str:
    return devices.resolve(os.environ.get("FREERIDE_DEVICE") or f"cpu:{os.environ.get('LOCAL_RANK', 0)}")
