"""The demo's model under torch pipelining and under Megatron-Core, with the same clipping and loss broadcast."""

import abc
import functools
from typing import Any

import torch
import torch.distributed

from freeride.demo import gpt
from freeride.demo.engine import Trainer, Wrapper, learning_rate
from freeride.demo.plan import Plan
from freeride.hooks.patches import Patches


class _PlainTrainer(Trainer):
    def __init__(self, plan: Plan, stage: int) -> None:
        self._plan, self._stage, self._last = plan, stage, len(plan.devices) - 1
        self._device = torch.device("cuda", 0) if plan.gpu_of(stage) else torch.device("cpu")
        self.module = gpt.Stage(plan, stage).to(self._device)
        self.optimizer = torch.optim.Adam(self.module.parameters(), learning_rate(plan))

    @abc.abstractmethod
    def _run(self, micro_batches: list[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.Tensor]:
        """Returns the losses, on the last stage. Only the first and last stages are given data."""

    def step(self, batches: gpt.Batches) -> float:
        self.optimizer.zero_grad()
        count = self._plan.micro_batches if self._stage in (0, self._last) else 0
        losses = self._run([tuple(part.to(self._device) for part in next(batches)) for _ in range(count)])
        parameters = list(self.module.parameters())
        squares = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters]) ** 2
        torch.distributed.all_reduce(squares)
        torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, squares.sqrt())
        self.optimizer.step()
        loss = torch.stack(losses).mean().detach() if losses else torch.zeros((), device=self._device)
        torch.distributed.broadcast(loss, self._last)
        return loss.item()


class TorchTrainer(_PlainTrainer):
    def __init__(self, plan: Plan, stage: int) -> None:
        from torch.distributed import pipelining

        super().__init__(plan, stage)
        self._pipeline_stage = pipelining.PipelineStage(self.module, stage, len(plan.devices), self._device)
        self.engine = pipelining.Schedule1F1B(self._pipeline_stage, plan.micro_batches, loss_fn=gpt.loss)

    def _run(self, micro_batches: list[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.Tensor]:
        losses: list[torch.Tensor] = []
        if self._stage == 0:
            self.engine.step(torch.cat([inputs for inputs, _ in micro_batches]))
        elif self._stage == self._last:
            self.engine.step(target=torch.cat([targets for _, targets in micro_batches]), losses=losses)
        else:
            self.engine.step()
        return losses

    def wrap_compute(self, patches: Patches, wrap: Wrapper) -> None:
        super().wrap_compute(patches, wrap)
        for label in ("forward", "backward"):
            name = f"{label}_one_chunk"
            run = vars(self._pipeline_stage).get(name, functools.partial(self._call_the_class, name))
            patches.set(self._pipeline_stage, name, wrap(label, run))

    def _call_the_class(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Looked up at each call, since the hooks wrap the class later."""
        return getattr(type(self._pipeline_stage), name)(self._pipeline_stage, *args, **kwargs)

    def wrap_waits(self, patches: Patches, wrap: Wrapper) -> None:
        from torch.distributed.pipelining import schedules

        super().wrap_waits(patches, wrap)
        patches.set(schedules, "_wait_batch_p2p", wrap("wait", schedules._wait_batch_p2p))


class MegatronTrainer(_PlainTrainer):
    engine = None

    def __init__(self, plan: Plan, stage: int) -> None:
        from megatron.core import parallel_state
        from megatron.core.enums import ModelType
        from megatron.core.pipeline_parallel import schedules
        from megatron.core.transformer import TransformerConfig

        super().__init__(plan, stage)
        stages, self._schedules = len(plan.devices), schedules
        parallel_state.initialize_model_parallel(pipeline_model_parallel_size=stages, create_gloo_process_groups=False)
        self.module.config = TransformerConfig(
            num_layers=stages,
            hidden_size=plan.link_width,
            num_attention_heads=1,
            pipeline_model_parallel_size=stages,
            pipeline_dtype=torch.float32,
        )
        self.module.model_type = ModelType.encoder_or_decoder
        self.module.set_input_tensor = self._keep_received

    def _keep_received(self, tensors: list[torch.Tensor]) -> None:
        self._received = tensors

    def _run(self, micro_batches: list[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.Tensor]:
        def forward(data: Any, module: torch.nn.Module) -> tuple[torch.Tensor, Any]:
            inputs, targets = next(data, (None, None))
            output = module(inputs if self._stage == 0 else self._received[0])

            def loss_and_report(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
                loss = gpt.loss(logits, targets)
                return loss, loss.detach().clone()

            return output, loss_and_report

        return self._schedules.get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(micro_batches),
            model=self.module,
            num_microbatches=self._plan.micro_batches,
            seq_length=self._plan.rows,  # this model keeps the batch first
            micro_batch_size=self._plan.sequence,
        )

    def wrap_compute(self, patches: Patches, wrap: Wrapper) -> None:
        super().wrap_compute(patches, wrap)
        for label in ("forward", "backward"):
            patches.set(self._schedules, f"{label}_step", wrap(label, getattr(self._schedules, f"{label}_step")))

    def wrap_waits(self, patches: Patches, wrap: Wrapper) -> None:
        super().wrap_waits(patches, wrap)
        communicator = self._schedules.P2PCommunicator
        patches.set(communicator, "_communicate", wrap("wait", communicator._communicate))
