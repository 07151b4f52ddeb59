"""`--sharing mps`: tasks run beside the trainer's kernels, as clients of the same MPS daemon."""

import contextlib
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from freeride.agents import mps_probe
from freeride.agents.device import DeviceAgent
from freeride.agents.policy.model import Task
from freeride.agents.sharing import Sharing
from freeride.errors import FreeRideError
from freeride.store.records import Memory
from freeride.system import mps, task_environment
from freeride.system.paths import Paths, make_private

PROBE_TIMEOUT_S = 60
# With an equal share, a normal client would get half.
LEAST_SHARE_WITH_PRIORITY = 0.6

log = logging.getLogger("freeride")


def _task_variables(daemon: mps.Daemon, limit_bytes: int) -> dict[str, str]:
    return {
        mps.PIPE_VARIABLE: daemon.directory,
        "CUDA_MPS_CLIENT_PRIORITY": "1",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={limit_bytes >> 20}M",  # a UUID here is silently ignored
    }


class MpsSharing(Sharing):
    """Beside a trainer that is no client of the daemon, tasks are isolated as usual."""

    def __init__(self, paths: Paths, daemon: mps.Daemon, note: str) -> None:
        super().__init__(paths)
        self._daemon = daemon
        self._note = note
        self._outside: set[str] = set()  # devices whose trainer is no client

    def describe(self, device: DeviceAgent) -> str:
        if device.id in self._outside:
            return f"isolated: start the trainer with {mps.PIPE_VARIABLE}={self._daemon.directory} to use MPS"
        return f"mps ({self._note})"

    def obstacle(self, gpu: str) -> str | None:
        return None  # the daemon is the GPU's one process

    def variables(self, device: DeviceAgent, task: Task, search_path: str) -> dict[str, str]:
        fields = device.page.fields
        fields.shares_mps = fields.trainer_pid in (self._daemon.clients() or ())
        if not fields.shares_mps:
            self._outside.add(device.id)
            return super().variables(device, task, search_path)
        self._outside.discard(device.id)
        limit_bytes = task.declared_bytes(Memory.GPU) or task.placed.best_room_bytes[Memory.GPU]
        return _task_variables(self._daemon, limit_bytes) | {
            task_environment.SHARING: "mps",
            "CUDA_VISIBLE_DEVICES": device.id,  # a number would count among the daemon's GPUs
            "PATH": f"{search_path}:{Path(str(shutil.which(mps.CONTROL))).parent}",  # for the supervisor
        }


@contextlib.contextmanager
def through_mps(paths: Paths, gpus: list[str]) -> Iterator[MpsSharing]:
    """Joins the daemon that trainers here would join, or else starts one."""
    if not gpus:
        raise FreeRideError("--sharing mps is for GPUs, and this agent serves none")
    if shutil.which(mps.CONTROL) is None:
        raise FreeRideError(f"--sharing mps needs {mps.CONTROL}, which comes with the driver, on the PATH")
    named = os.environ.get(mps.PIPE_VARIABLE)
    candidates = [mps.Daemon(named)] if named else [mps.Daemon(str(paths.mps)), mps.Daemon(mps.DEFAULT_DIRECTORY)]
    if not named:
        make_private(paths.mps)
    running = next((daemon for daemon in candidates if daemon.clients() is not None), None)
    daemon = running or candidates[0]
    if running is None:
        os.makedirs(daemon.directory, 0o700, exist_ok=True)
        daemon.start(gpus)
    try:
        note = _verify(daemon, gpus[0])
        log.info("sharing through MPS (%s): start trainers with %s=%s", note, mps.PIPE_VARIABLE, daemon.directory)
        yield MpsSharing(paths, daemon, note)
    finally:
        is_ours = running is None or daemon.directory == str(paths.mps)
        if is_ours and not daemon.clients():  # it would take a trainer down with it
            daemon.quit()
            shutil.rmtree(paths.mps, ignore_errors=True)


def _verify(daemon: mps.Daemon, gpu: str) -> str:
    """The driver cannot be asked for either setting, so a probe tries them."""
    is_idle = not daemon.clients()
    roles = [_task_variables(daemon, mps_probe.LIMIT_BYTES)]
    if is_idle:
        roles.append({mps.PIPE_VARIABLE: daemon.directory})  # a normal client, to race against
    probes = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", mps_probe.__name__],
            env=os.environ | role | {"CUDA_VISIBLE_DEVICES": gpu},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        for role in roles
    ]
    try:
        findings = [probe.stdout.readline().split() for probe in probes if probe.stdout]
        if findings[0] != ["client", "limited"]:
            found = " and ".join(findings[0]) or "unable to start CUDA (does the daemon serve another user?)"
            raise FreeRideError(f"MPS does not work in {daemon.directory}: a probe was {found}")
        if not is_idle:
            return "memory limit verified; priority not tried, since that would disturb its clients"
        for probe in probes:
            print("race", file=probe.stdin, flush=True)
        low, normal = (float(probe.stdout.readline() or 0) for probe in probes if probe.stdout)
    finally:
        for probe in probes:
            probe.communicate(timeout=PROBE_TIMEOUT_S)
    share = normal / ((normal + low) or 1)
    verdict = "priority verified" if share >= LEAST_SHARE_WITH_PRIORITY else "priority has no effect"
    return f"memory limit verified; {verdict}: a normal client got {share:.0%} beside a task"
