"""Four ranks on one device, of which one is real while the others replay their recorded calls."""

import contextlib
import dataclasses
import subprocess
from pathlib import Path

from harness import common

from freeride.demo.pipeline import Pipeline
from freeride.demo.plan import Plan
from freeride.system import devices
from freeride.system.mps import PIPE_VARIABLE, Daemon
from pipeline_cases.cases import SCALES

RANK = str(Path(__file__).resolve().with_name("rank.py"))
STAGE = 1  # the real one
START_TIMEOUT_S = 120
ORDER_TIMEOUT_S = 45
END_PATIENCE_S = 10


class SharedGpuPlan(Plan):
    """The stand-ins use the real stage's GPU, so that all ranks can talk through NCCL."""

    def gpu_of(self, stage: int) -> str | None:
        return self.gpus[0] if self.gpus else None


class ReplayingPipeline(Pipeline):
    order_timeout_s = START_TIMEOUT_S

    def __init__(self, framework: str, device: str, mps_variables: dict[str, str]) -> None:
        if devices.core_of(device) is None:
            plan = dataclasses.replace(SharedGpuPlan.one_gpu_rig(device, STAGE), depth=1)
        else:
            plan = dataclasses.replace(SharedGpuPlan.on_cores([None, device, None, None]), depth=1, rows=1)
        self.name = f"{framework} under MPS" if mps_variables else framework
        environment = {"MASTER_PORT": self.name, "NCCL_MAX_NCHANNELS": "1"}  # the port only names the job
        if framework == "megatron":
            environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # as its own scripts set it
        super().__init__(plan, environment | mps_variables, (RANK, framework))
        if mps_variables:
            self.callback(self._end_as_mps_clients, Daemon(mps_variables[PIPE_VARIABLE]))
        self.send("train", iterations=2, hooked=[])

    def _variables_of(self, stage: int) -> dict[str, str]:
        variables = super()._variables_of(stage)
        if self.plan.uses_nccl:  # it accepts ranks on one GPU if they seem to be on different hosts
            variables |= {"NCCL_HOSTID": f"stage{stage}", "NCCL_IB_DISABLE": "1"}
        return variables

    def wait_until_started(self) -> None:
        self.replies()
        self.order_timeout_s = ORDER_TIMEOUT_S

    def record(self) -> None:
        """Each rank records its calls, and the real stage learns how long its model takes with no padding."""
        self.order("freeze_heap")
        self.order("learn_the_scripts", described=self.order("record"))
        self.order("save")
        # With no other rank on the GPU, and with the host as far ahead of it as it is in the measured blocks.
        forward_s = SCALES["small"].forward_s
        asked = {"forward": forward_s, "backward": 2 * forward_s, "update": 0.0}
        self.order("prepare", iterations=2, seconds=asked, seed=None, spins=bool(self.plan.gpus), forecasts=None)
        padded_seconds = self.order("replay", iterations=2, notifies=False)[STAGE]["parts_s"]
        own_seconds = {label: max(0.0, padded_seconds[label] - asked[label]) for label in asked}
        self.order("set_own_seconds", seconds=own_seconds)
        common.say(f"recorded {self.name}: {own_seconds}")

    def losses_with_every_rank_real(self, *, hooked: bool) -> list[float]:
        """All four ranks run their framework, with no padding."""
        self.order("restore")
        hooked_stages = list(range(len(self.ranks))) if hooked else []
        return self.order("train", iterations=2, hooked=hooked_stages)[STAGE]["losses"]

    def _end_as_mps_clients(self, daemon: Daemon) -> None:
        """Killing a client whose kernels still spin could hang the server."""
        for rank in self.ranks:
            with contextlib.suppress(BrokenPipeError):
                rank.process.stdin.close()
        for rank in self.ranks:
            try:
                rank.process.wait(END_PATIENCE_S)
            except subprocess.TimeoutExpired:
                if not daemon.end_client(rank.process.pid):
                    rank.process.wait()
