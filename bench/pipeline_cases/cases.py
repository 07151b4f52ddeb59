"""What pipelines.py can measure. An arm is one program under one control; a block is a few iterations of an arm."""

from dataclasses import dataclass
from typing import NamedTuple

FRAMEWORKS = ("deepspeed", "torch", "megatron")


class Scale(NamedTuple):
    forward_s: float  # a backward pass takes twice as long
    iterations: int  # in a block
    learning_iterations: int
    rounds: int

    @property
    def iteration_s(self) -> float:
        """Under 1F1B, four micro-batches pass through four stages in the time of seven forwards and backwards."""
        return 7 * 3 * self.forward_s


SCALES = {"small": Scale(0.011, 3, 8, 6), "paper": Scale(0.2, 1, 1, 3)}


@dataclass(frozen=True)
class Case:
    framework: str
    scale: str
    spins: bool = False  # the spinning transport, in place of NCCL
    is_random: bool = False
    controls: tuple[str, ...] = ("freeride", "default slices")
    has_every_program: bool = False
    ranks_use_mps: bool = False  # they then share one context
    task_uses_mps: bool = False  # it shares the ranks' context, under --sharing mps


CASES = {
    **{f"{each}-{scale}": Case(each, scale) for each in FRAMEWORKS for scale in SCALES},
    **{f"{each}-small-one-context": Case(each, "small", ranks_use_mps=True) for each in FRAMEWORKS},
    **{f"spinning-{scale}": Case("torch", scale, spins=True) for scale in SCALES},
    **{
        f"random-{scale}": Case("torch", scale, spins=True, is_random=True, controls=("freeride", "no notifications"))
        for scale in SCALES
    },
    "programs": Case("torch", "paper", controls=("freeride",), has_every_program=True),
    "programs-small": Case("torch", "small", spins=True, controls=("freeride",), has_every_program=True),
    "paused": Case("torch", "small", spins=True, controls=("paused",), has_every_program=True),
    "mps": Case("torch", "small", controls=("freeride",), ranks_use_mps=True, task_uses_mps=True),
}


class Arm(NamedTuple):
    program: str
    control: str
