"""Small pipelines under the stock frameworks, whose ops sleep."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed
from torch import nn
from torch.distributed import pipelining

from link_cases.ranks import WIDTH

SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
}

Batch = tuple[torch.Tensor, torch.Tensor]


class SleepingStage(nn.Module):
    """It learns, and F, B and W each sleep for `op_ms`."""

    def __init__(self, op_ms: float) -> None:
        super().__init__()
        self.op_ms = op_ms
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        weight = self.weight.view_as(self.weight)
        state = torch.tanh(state @ weight)
        if state.requires_grad:
            state.register_hook(self._sleep)
            weight.register_hook(self._sleep)
        self._sleep()
        return state

    def _sleep(self, _gradient: torch.Tensor | None = None) -> None:
        if self.weight.is_cuda:  # or the host would sleep while the GPU still waits for the input
            torch.cuda.current_stream().synchronize()
        time.sleep(self.op_ms / 1000)


class Reshaping(nn.Module):
    """Gives a module the activations in rows of its own width."""

    def __init__(self, inner: nn.Module, width: int) -> None:
        super().__init__()
        self.inner, self._width = inner, width

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        return self.inner(state.view(len(state), -1, self._width)).view(state.shape)


def update(optimizer: torch.optim.Optimizer) -> None:
    torch.distributed.barrier()  # where a real job reduces its gradients' norm; it keeps iterations apart
    optimizer.step()
    optimizer.zero_grad()


class TorchTrainer:
    def __init__(
        self, kind: str, module: nn.Module, micro_batches: int, device: torch.device, group: Any = None
    ) -> None:
        self.module, self._device = module, device
        self.pipeline = torch.distributed.get_process_group_ranks(group or torch.distributed.group.WORLD)
        index = torch.distributed.get_rank(group)
        self._stage = pipelining.PipelineStage(module, index, len(self.pipeline), device, group=group)
        stages = self._stage if kind in ("gpipe", "1f1b") else [self._stage]
        self.engine = SCHEDULES[kind](stages, micro_batches, loss_fn=nn.functional.mse_loss)
        self.optimizer = torch.optim.Adam(module.parameters(), lr=1e-4)

    def train(self, batches: Sequence[Batch]) -> list[float]:
        losses = self._run(self.engine.step, batches)
        update(self.optimizer)
        return losses

    def evaluate(self, batches: Sequence[Batch]) -> list[float]:
        with torch.no_grad():
            return self._run(self.engine.eval, batches)

    def _run(self, run: Any, batches: Sequence[Batch]) -> list[float]:
        losses: list[torch.Tensor] = []
        if self._stage.is_first:
            run(torch.cat([inputs for inputs, _ in batches]).to(self._device))
        elif self._stage.is_last:
            run(target=torch.cat([targets for _, targets in batches]).to(self._device), losses=losses)
        else:
            run()
        return [loss.item() for loss in losses]


class DeepSpeedTrainer:
    def __init__(self, modules: list[nn.Module], micro_batches: int, rows: int, **options: Any) -> None:
        import deepspeed

        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # or it compiles for most of a minute
        deepspeed.init_distributed(torch.distributed.get_backend())
        self.module = deepspeed.PipelineModule(
            modules, num_stages=len(modules), loss_fn=nn.functional.mse_loss, partition_method="uniform", **options
        )
        config = {
            "train_micro_batch_size_per_gpu": rows,
            "gradient_accumulation_steps": micro_batches,
            "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "torch_adam": True}},
        }
        self.engine, *_ = deepspeed.initialize(
            model=self.module, model_parameters=self.module.parameters(), config=config
        )
        self.pipeline = [self.engine.grid.stage_to_global(stage) for stage in range(len(modules))]

    def train(self, batches: Sequence[Batch]) -> list[float]:
        return [self.engine.train_batch(iter(batches)).item()]

    def evaluate(self, batches: Sequence[Batch]) -> list[float]:
        return [self.engine.eval_batch(iter(batches)).item()]
