"""Sets up stock DeepSpeed for one rank of the demo."""

import abc
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed

from freeride.demo import gpt
from freeride.demo.plan import Plan
from freeride.hooks.patches import Patches

PINNED_BUFFERS = 16
BLOCKING_CALLS = ("recv", "send", "all_reduce", "broadcast", "barrier", "all_gather", "all_gather_into_tensor")

Wrapper = Callable[[str, Callable[..., Any]], Callable[..., Any]]


def join(plan: Plan, stage: int, rendezvous_file: str) -> None:
    torch.set_num_threads(1)
    if gpu := plan.gpu_of(stage):
        torch.cuda.set_device(plan.gpus.index(gpu))
    backend = "nccl" if plan.uses_nccl else "gloo"
    torch.distributed.init_process_group(backend, f"file://{rendezvous_file}", rank=stage, world_size=len(plan.devices))


def learning_rate(plan: Plan) -> float:
    return 1e-4 if plan.gpus else 2e-3


class Trainer(abc.ABC):
    """What a rank needs of a framework: a training step, and a way to time its parts."""

    engine: Any  # for attach()
    module: torch.nn.Module
    optimizer: torch.optim.Optimizer

    @abc.abstractmethod
    def step(self, batches: gpt.Batches) -> float: ...

    def wrap_compute(self, patches: Patches, wrap: Wrapper) -> None:
        """With the labels forward, backward and update."""
        patches.set(self.optimizer, "step", wrap("update", self.optimizer.step))

    def wrap_waits(self, patches: Patches, wrap: Wrapper) -> None:
        for name in BLOCKING_CALLS:
            patches.set(torch.distributed, name, wrap("wait", getattr(torch.distributed, name)))


class DeepSpeedTrainer(Trainer):
    def __init__(self, plan: Plan, stage: int) -> None:
        self.engine = _build(plan, stage)
        self.module, self.optimizer = self.engine.module, self.engine.optimizer

    def step(self, batches: gpt.Batches) -> float:
        return float(self.engine.train_batch(batches).item())

    def wrap_compute(self, patches: Patches, wrap: Wrapper) -> None:
        labels = {"ForwardPass": "forward", "BackwardPass": "backward"}
        instructions = {
            kind: wrap(labels[kind.__name__], run) if kind.__name__ in labels else run
            for kind, run in self.engine._INSTRUCTION_MAP.items()
        }
        patches.set(self.engine, "_INSTRUCTION_MAP", instructions)
        super().wrap_compute(patches, wrap)


def _build(plan: Plan, stage: int) -> Any:
    import deepspeed
    from deepspeed.pipe import LayerSpec, PipelineModule

    stages, backend = len(plan.devices), torch.distributed.get_backend()
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # or it compiles for most of a minute
    deepspeed.init_distributed(backend)
    if plan.gpu_of(stage) and backend == "gloo":
        _send_through_host(deepspeed.runtime.pipe.p2p, (plan.rows, plan.sequence, plan.link_width))

    layers = [LayerSpec(gpt.Stage, plan, index) for index in range(stages)]
    model = PipelineModule(layers, num_stages=stages, loss_fn=gpt.loss, partition_method="uniform")
    config = {
        "train_micro_batch_size_per_gpu": plan.rows,
        "gradient_accumulation_steps": plan.micro_batches,
        "optimizer": {"type": "Adam", "params": {"lr": learning_rate(plan), "torch_adam": True}},
        "gradient_clipping": 1.0,
        "steps_per_print": 10**9,  # DeepSpeed 0.15.4 fails without one
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    engine.pipeline_enable_backward_allreduce = False  # there is one replica, and over gloo this copies every gradient
    return engine


def _send_through_host(p2p: Any, activation_shape: tuple[int, ...]) -> None:
    """gloo takes only host tensors. DeepSpeed's own staging copies back into the live activation."""
    send, receive = p2p.send, p2p.recv
    # Pinning memory is slow, so torch's cache of it is filled now and not in some timed iteration.
    buffers = [torch.empty(activation_shape, pin_memory=True) for _ in range(PINNED_BUFFERS)]
    del buffers

    def staged_send(tensor: torch.Tensor, stage: int) -> None:
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        on_host.copy_(tensor.detach())
        send(on_host, stage)

    def staged_receive(tensor: torch.Tensor, stage: int) -> None:
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        receive(on_host, stage)
        tensor.data.copy_(on_host, non_blocking=True)

    p2p.send, p2p.recv = staged_send, staged_receive
