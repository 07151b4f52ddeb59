"""A small pipeline under Megatron-Core's stock 1F1B."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch import nn

from freeride.hooks.patches import Patches
from link_cases.ranks import WIDTH
from link_cases.trainers import Batch, update


def _do_without_cuda(patches: Patches) -> None:
    """Megatron names CUDA in a few places."""
    zeros = torch.zeros
    patches.set(torch.cuda, "current_device", lambda: "cpu")
    patches.set(torch.cuda, "synchronize", lambda: None)
    patches.set(torch.cuda, "is_current_stream_capturing", lambda: False)
    patches.set(torch, "zeros", lambda *args, device=None, **kwargs: zeros(*args, **kwargs))


class _Stage(nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, inner: nn.Module, config: TransformerConfig, chunk: int | None) -> None:
        super().__init__()
        self.inner, self.config, self.vp_stage = inner, config, chunk

    def set_input_tensor(self, tensors: list[Any]) -> None:
        (self._received,) = tensors

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        state = inputs if self._received is None else self._received
        if self.config.tensor_model_parallel_size == 1:
            return self.inner(state)
        state = self.inner(tensor_parallel.copy_to_tensor_model_parallel_region(state))
        return tensor_parallel.reduce_from_tensor_model_parallel_region(state.clone()) / 2


class MegatronTrainer:
    """Ranks that the stages and `tensor_ranks` leave over are data-parallel replicas. Undo `set_up` afterwards."""

    engine = None  # attach() takes nothing

    def __init__(
        self,
        modules: list[nn.Module],
        device: torch.device,
        set_up: Patches,
        tensor_ranks: int = 1,
        chunks: int = 1,
        **options: Any,
    ) -> None:
        stages = len(modules) // chunks
        sizes = {
            "tensor_model_parallel_size": tensor_ranks,
            "pipeline_model_parallel_size": stages,
            "virtual_pipeline_model_parallel_size": chunks if chunks > 1 else None,
        }
        if device.type == "cpu":
            _do_without_cuda(set_up)
        parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
        set_up.on_undo(parallel_state.destroy_model_parallel)
        shape = {"num_layers": len(modules), "hidden_size": WIDTH, "num_attention_heads": 2}
        config = TransformerConfig(**shape, **sizes, pipeline_dtype=torch.float32, **options)
        group = parallel_state.get_pipeline_model_parallel_group()
        self.pipeline, self._device = torch.distributed.get_process_group_ranks(group), device
        own = enumerate(modules[group.rank() :: stages])
        self.chunks = [_Stage(module, config, chunk if chunks > 1 else None) for chunk, module in own]
        self.module = nn.ModuleList(self.chunks).to(device)
        if parallel_state.get_data_parallel_world_size() > 1:
            config.finalize_model_grads_func = _sum_gradients_of_replicas
        self.optimizer = torch.optim.Adam(self.module.parameters(), lr=1e-4)
        self._forward_backward = get_forward_backward_func()  # before attach(), as scripts may

    def train(self, batches: Sequence[Batch]) -> list[float]:
        losses = self._run(batches, forward_only=False)
        update(self.optimizer)
        return losses

    def evaluate(self, batches: Sequence[Batch]) -> list[float]:
        with torch.no_grad():
            return self._run(batches, forward_only=True)

    def _run(self, batches: Sequence[Batch], *, forward_only: bool) -> list[float]:
        sequence, rows, _ = batches[0][0].shape
        losses = self._forward_backward(
            forward_step_func=self._forward,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=sequence,
            micro_batch_size=rows,
            forward_only=forward_only,
        )
        return [loss.item() for loss in losses]

    def _forward(self, batches: Any, stage: _Stage) -> tuple[torch.Tensor, Callable[..., Any]]:
        inputs, targets = (part.to(self._device) for part in next(batches))

        def loss_of(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            loss = nn.functional.mse_loss(output, targets)
            return loss, loss.detach().clone()

        return stage(inputs), loss_of


def _sum_gradients_of_replicas(chunks: list[nn.Module], *_: Any, **__: Any) -> None:
    for parameter in chunks[0].parameters():
        torch.distributed.all_reduce(parameter.grad, group=parallel_state.get_data_parallel_group())
