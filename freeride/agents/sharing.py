"""The default way to share a GPU: each task has a context of its own. mps_sharing.py has the other."""

from freeride.agents.device import DeviceAgent
from freeride.agents.policy.model import Task
from freeride.bus import native
from freeride.system import devices, gpu_numbers, mps
from freeride.system.paths import Paths

_IN_TURNS = "so tasks get half of each NCCL wait; --sharing mps is the alternative"
TIME_SLICES = {
    native.SLICES_UNTESTED: "isolated",
    native.SLICES_WORK: "isolated: time slices work",
    native.SLICES_REFUSED: f"isolated: the driver sets no time slices, {_IN_TURNS}",
    native.SLICES_IGNORED: f"isolated: time slices have no effect on this GPU, {_IN_TURNS}",
}


class Sharing:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths

    def describe(self, device: DeviceAgent) -> str:
        return TIME_SLICES[device.page.fields.time_slices]

    def obstacle(self, gpu: str) -> str | None:
        """Why this GPU cannot be shared in this way."""
        if devices.gpu_is_exclusive(gpu):
            return f"{gpu} is in exclusive-process mode, where a task would lock the trainer out; try --sharing mps"
        return None

    def variables(self, device: DeviceAgent, task: Task, search_path: str) -> dict[str, str]:
        """For a task on a GPU. It may block."""
        # Else a daemon that happens to run would take the task in, and its faults would reach the trainer.
        no_mps = {mps.PIPE_VARIABLE: str(self._paths.live / "no-mps")}
        return gpu_numbers.variables_that_select(device.id) | no_mps
