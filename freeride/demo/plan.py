"""Which stage of the demo's pipeline runs where, and on how large a model."""

from dataclasses import dataclass
from typing import Self

from freeride.system.devices import core_of


@dataclass(frozen=True)
class Plan:
    # One entry a stage. None is a stand-in: a real rank that sleeps for as long as the real stage computes.
    devices: list[str | None]
    width: int
    link_width: int  # of the activations between stages
    sequence: int
    rows: int  # in a micro-batch
    depth: int  # blocks a stage
    micro_batches: int = 4

    @classmethod
    def on_cores(cls, devices: list[str]) -> Self:
        return cls(list(devices), width=128, link_width=128, sequence=64, rows=8, depth=4)

    @classmethod
    def one_gpu_rig(cls, gpu: str, real_stage: int, stages: int = 4) -> Self:
        """The rig's transfers go through the host, so its links are narrow: they take as long as fast ones would."""
        devices = [gpu if stage == real_stage else None for stage in range(stages)]
        return cls(devices, width=2048, link_width=64, sequence=512, rows=2, depth=4)

    @classmethod
    def on_gpus(cls, gpus: list[str]) -> Self:
        return cls(list(gpus), width=2048, link_width=2048, sequence=512, rows=2, depth=4)

    @property
    def real_stages(self) -> dict[int, str]:
        return {stage: device for stage, device in enumerate(self.devices) if device}

    @property
    def gpus(self) -> list[str]:
        return [device for device in self.real_stages.values() if core_of(device) is None]

    def gpu_of(self, stage: int) -> str | None:
        device = self.devices[stage]
        return device if device in self.gpus else None

    @property
    def uses_nccl(self) -> bool:
        return all(self.gpu_of(stage) for stage in range(len(self.devices)))
