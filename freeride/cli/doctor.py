"""`freeride doctor`. It makes no CUDA context, so it is safe to run beside a training."""

import contextlib
import fcntl
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import typer

from freeride.bus import control, messages, native
from freeride.cli import output
from freeride.errors import FreeRideError
from freeride.store import mounts
from freeride.system import binaries, devices, mps, task_environment
from freeride.system.paths import SHARED_MEMORY, Paths, require_private
from freeride.units import format_size

OLDEST_CUDA = 12
LEAST_SHARED_MEMORY_BYTES = 16 * 2**20
# The oldest version of each that the hooks have run on.
FRAMEWORKS = {"torch": (2, 11), "deepspeed": (0, 12, 2), "megatron-core": (0, 16, 1)}
REINSTALL = "install FreeRide again, with a C compiler at hand"


class Finding(NamedTuple):
    ok: bool
    detail: str  # what was found, and what to do about it


def _driver() -> Finding:
    if (versions := devices.driver_versions()) is None:
        if os.path.exists("/dev/nvidiactl"):
            return Finding(False, "NVML does not start: make `nvidia-smi` work first")
        return Finding(True, "there is no NVIDIA driver, so cores are lent; in a container, pass the GPUs in")
    found = f"version {versions.driver}, for CUDA {versions.cuda_major}"
    if versions.cuda_major < OLDEST_CUDA:
        return Finding(False, f"{found}: upgrade it for CUDA {OLDEST_CUDA}, or submit tasks with --no-gate")
    if not (gpus := devices.visible_gpus()):
        return Finding(False, f"{found}, shows no GPU: check CUDA_VISIBLE_DEVICES and `nvidia-smi -L`")
    for gpu in gpus:
        if devices.gpu_memory(gpu) is None:
            return Finding(False, f"NVML gives no memory figure for {gpu}, so it is not lent: see `nvidia-smi`")
        if devices.gpu_is_exclusive(gpu):
            return Finding(False, f"{gpu} is in exclusive-process mode: start the agent with --sharing mps")
    return Finding(True, f"{found}, shows {len(gpus)} GPU(s); nothing to do")


def _why_it_does_not_preload(library: Path, symbol: str) -> str | None:
    program = f"import ctypes; ctypes.CDLL(None).{symbol}"
    # LD_PRELOAD cannot hold a path with a space.
    variables = task_environment.inheritable(os.environ) | {"LD_PRELOAD": f"./{library.name}"}
    result = subprocess.run(
        [sys.executable, "-I", "-S", "-c", program], env=variables, cwd=library.parent, capture_output=True, text=True
    )
    if result.returncode == 0:
        return None
    return result.stderr.partition("\n")[0] or "Python fails with it"  # the first line is the dynamic linker's


def _gate() -> Finding:
    native.library()
    if not os.access(binaries.SUPERVISOR, os.X_OK):
        return Finding(False, f"{binaries.SUPERVISOR} cannot be run: {REINSTALL}")
    if problem := _why_it_does_not_preload(binaries.GATE_LIBRARY, "fr_doorbell_ring"):
        return Finding(False, f"it does not load ({problem}): {REINSTALL}")
    return Finding(True, "it loads, and the agent puts it into each GPU task; nothing to do")


def _guard() -> Finding:
    if problem := _why_it_does_not_preload(binaries.GUARD_LIBRARY, "fr_guard_is_active"):
        return Finding(False, f"it does not load ({problem}): {REINSTALL}")
    if unguarded := [gpu["id"] for gpu in _served_gpus() if gpu["trainer"] and not gpu["guarded"]]:
        return Finding(False, f"the trainer on {unguarded[0]} has none: put `freeride launch --` before its command")
    return Finding(True, "it loads; start trainers with `freeride launch` to get it")


def _served_gpus() -> list[dict[str, Any]]:
    """As `status` has them."""
    paths = Paths.from_environment()
    served = control.ask(paths, messages.Status(None))["devices"] if control.agent_is_running(paths) else []
    return [device for device in served if devices.core_of(device["id"]) is None]


def _time_slices() -> Finding:
    if not devices.visible_gpus():
        return Finding(True, "cores need none; nothing to do")
    verdicts = {gpu["id"]: gpu["sharing"] for gpu in _served_gpus() if "time slices" in gpu["sharing"]}
    for gpu, verdict in verdicts.items():
        if "time slices work" not in verdict:
            return Finding(False, f"on {gpu}, {verdict.removeprefix('isolated: ')}")
    if verdicts:
        return Finding(True, "they work; nothing to do")
    return Finding(True, "not tried yet: ask again while a task runs beside an NCCL job")


def _mps() -> Finding:
    if shutil.which(mps.CONTROL) is None:
        return Finding(True, f"{mps.CONTROL} is not on the PATH; add it only if you want --sharing mps")
    directory = os.environ.get(mps.PIPE_VARIABLE, mps.DEFAULT_DIRECTORY)
    if mps.Daemon(directory).clients() is None:
        return Finding(True, "no daemon runs; use --sharing mps only where time slices do not work")
    return Finding(True, f"a daemon runs in {directory}; tasks keep out of it unless the agent has --sharing mps")


def _mig() -> Finding:
    if split := list(filter(devices.gpu_has_mig, devices.all_gpus())):
        return Finding(False, f"{split[0]} is split, and only whole GPUs are lent: leave it out of --devices")
    return Finding(True, "no GPU is split; nothing to do")


def _shared_memory() -> Finding:
    try:
        with tempfile.TemporaryFile(dir=SHARED_MEMORY):
            free_bytes = shutil.disk_usage(SHARED_MEMORY).free
    except OSError as error:
        return Finding(False, f"it cannot be written ({error.strerror}): mount a tmpfs there")
    if free_bytes < LEAST_SHARED_MEMORY_BYTES:
        return Finding(False, f"only {format_size(free_bytes)} is free: clear it, or raise a container's --shm-size")
    with contextlib.suppress(FileNotFoundError):
        require_private(Paths.from_environment().live)
    return Finding(True, f"{format_size(free_bytes)} is free; trainer and agent must share it, also in containers")


def _locks() -> Finding:
    state = Paths.from_environment().state
    if option := mounts.option_that_keeps_locks_local(state):
        return Finding(False, f"{state} is mounted with {option}: give each node a FREERIDE_STATE_DIR of its own")
    folder = next(each for each in (state, *state.parents) if os.path.exists(each))
    try:
        with tempfile.NamedTemporaryFile(dir=folder) as first, open(first.name, "r+b") as second:
            fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return Finding(True, f"they hold in {state}; nothing to do")
    except OSError as error:
        return Finding(False, f"no file can be locked in {folder} ({error.strerror}): set FREERIDE_STATE_DIR")
    return Finding(False, f"a lock in {folder} keeps nobody out: set FREERIDE_STATE_DIR to another file system")


def _frameworks() -> Finding:
    found = []
    for name, oldest in FRAMEWORKS.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(name)
            if tuple(map(int, re.findall(r"\d+", version)[:3])) < oldest:
                advice = "see with `freeride profile` whether its bubbles are found, or upgrade it"
                return Finding(False, f"{name} {version} is older than any that has been tried: {advice}")
            found.append(f"{name} {version}")
    if not found:
        return Finding(True, f"{sys.executable} has none; install FreeRide in the trainer's environment")
    return Finding(True, f"{', '.join(found)}; nothing to do")


CHECKS: dict[str, Callable[[], Finding]] = {
    "driver": _driver,
    "gate": _gate,
    "guard": _guard,
    "time slices": _time_slices,
    "MPS": _mps,
    "MIG": _mig,
    "/dev/shm": _shared_memory,
    "locks": _locks,
    "frameworks": _frameworks,
}


def _run(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except (FreeRideError, OSError) as error:
        return Finding(False, str(error))


def doctor(as_json: output.JsonFlag = False) -> None:
    """Check that this machine can run FreeRide, and say what to do where it cannot. It exits with 1 on a problem.

    Example: freeride doctor
    """
    findings = {name: _run(check) for name, check in CHECKS.items()}
    if as_json:
        output.print_json({"checks": [{"name": name} | found._asdict() for name, found in findings.items()]})
    else:
        rows = ([name, "ok" if found.ok else "PROBLEM", found.detail] for name, found in findings.items())
        output.print_table(["CHECK", "RESULT", "WHAT TO DO"], rows)
    raise typer.Exit(0 if all(found.ok for found in findings.values()) else 1)
