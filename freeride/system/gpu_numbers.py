"""Names one GPU to a program by its number, since some parse CUDA_VISIBLE_DEVICES as numbers and fail on a UUID.

Run as a program, it prints the UUID of the first GPU that CUDA shows. That makes no context.
"""

import ctypes
import functools
import os
import subprocess
import sys
import uuid

from freeride.system import cuda, devices

PROBE_TIMEOUT_S = 60


@functools.cache
def variables_that_select(gpu: str) -> dict[str, str]:
    """It blocks the first time. Where CUDA numbers the GPUs otherwise than NVML does, only the UUID is safe."""
    by_number = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": str(devices.number_of(gpu))}
    no_mps = {"CUDA_MPS_PIPE_DIRECTORY": os.devnull}
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | by_number | no_mps,
            capture_output=True,
            text=True,
            timeout=PROBE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return {"CUDA_VISIBLE_DEVICES": gpu}
    return by_number if probe.stdout.strip() == gpu else {"CUDA_VISIBLE_DEVICES": gpu}


def _first_gpu() -> str:
    digits = ctypes.create_string_buffer(16)
    cuda.call("cuInit", 0)
    cuda.call("cuDeviceGetUuid_v2", digits, 0)
    return f"GPU-{uuid.UUID(bytes=digits.raw)}"


if __name__ == "__main__":
    print(_first_gpu())
