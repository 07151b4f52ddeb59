"""Sets up stock DeepSpeed for one rank of the demo."""

from typing import Any

import torch
import torch.distributed

from freeride.demo import gpt
from freeride.demo.plan import Plan

PINNED_BUFFERS = 16


def build(plan: Plan, stage: int, rendezvous_file: str) -> Any:
    import deepspeed
    from deepspeed.pipe import LayerSpec, PipelineModule

    torch.set_num_threads(1)
    on_gpu = plan.devices[stage] in plan.gpus
    if on_gpu:
        torch.cuda.set_device(list(dict.fromkeys(plan.gpus)).index(str(plan.devices[stage])))
    backend = "nccl" if plan.uses_nccl else "gloo"
    stages = len(plan.devices)
    torch.distributed.init_process_group(backend, f"file://{rendezvous_file}", rank=stage, world_size=stages)
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # or it compiles for most of a minute
    deepspeed.init_distributed(backend)
    if on_gpu and backend == "gloo":
        _send_through_host(deepspeed.runtime.pipe.p2p, (plan.rows, plan.sequence, plan.link_width))

    layers = [LayerSpec(gpt.Stage, plan, index) for index in range(stages)]
    model = PipelineModule(layers, num_stages=stages, loss_fn=gpt.loss, partition_method="uniform")
    config = {
        "train_micro_batch_size_per_gpu": plan.rows,
        "gradient_accumulation_steps": plan.micro_batches,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-4 if plan.gpus else 2e-3, "torch_adam": True}},
        "gradient_clipping": 1.0,
    }
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    engine.pipeline_enable_backward_allreduce = False  # there is one replica, and over gloo this copies every gradient
    return engine


def _send_through_host(p2p: Any, activation_shape: tuple[int, ...]) -> None:
    """gloo takes only host tensors. DeepSpeed's own staging copies back into the live activation."""
    send, receive = p2p.send, p2p.recv
    # Pinning memory is slow, so torch's cache of it is filled now and not in some timed iteration.
    [torch.empty(activation_shape, pin_memory=True) for _ in range(PINNED_BUFFERS)].clear()

    def staged_send(tensor: torch.Tensor, stage: int) -> None:
        send(torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor.detach()), stage)

    def staged_receive(tensor: torch.Tensor, stage: int) -> None:
        receive(on_host := torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True), stage)
        tensor.data.copy_(on_host, non_blocking=True)

    p2p.send, p2p.recv = staged_send, staged_receive
