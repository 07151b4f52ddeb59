"""Runs plans under Megatron-Core's 1F1B: its own schedule function, with a deeper warm-up.

That function warms up with one forward for each later stage, and makes all transfers through a communicator. So it is
given a communicator that makes the plan's transfers, and whose group counts as many later stages as the plan needs.
"""

import functools
from collections.abc import Callable
from typing import Any

import megatron.core
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import schedules
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.utils import get_model_config

from freeride.adapt import megatron_calls
from freeride.adapt.adaptation import Adaptation, Place
from freeride.adapt.megatron_calls import Pipeline
from freeride.adapt.policy import Plan
from freeride.adapt.transfers import OwnTransport, PlannedTransfers
from freeride.errors import FreeRideError
from freeride.hooks.patches import Patches
from freeride.schedule.model import Op, peak_in_flight

VERSIONS = ("0.16.", "0.21.")
SHAPE_ARGUMENTS = ("seq_length", "micro_batch_size", "decoder_seq_length")
# The options of a config that rule adapting out.
OBSTACLES = {
    "variable_seq_lengths": "a micro-batch's size is not known in advance",
    "mtp_standalone": "a micro-batch's size is not known in advance",
    "use_ring_exchange_p2p": "a send cannot be posted by itself",
    "fp8": "scaling factors may depend on the order of forwards and backwards",
    "fp4": "scaling factors may depend on the order of forwards and backwards",
    "cpu_offloading": "buffers are sized for the stock order",
    "moe_paged_stash": "buffers are sized for the stock order",
    "fine_grained_activation_offloading": "buffers are sized for the stock order",
}


def _config_of(arguments: dict[str, Any]) -> Any:
    return get_model_config(megatron_calls.model_of(arguments))


def _require_adaptable(pipeline: Pipeline) -> None:
    arguments = pipeline.arguments
    if not megatron.core.__version__.startswith(VERSIONS):
        known = " or ".join(f"{version}x" for version in VERSIONS)
        raise FreeRideError(f"adapting needs Megatron-Core {known}, not {megatron.core.__version__}")
    if pipeline.schedule_name != megatron_calls.ONE_F_ONE_B:
        raise FreeRideError(f"only Megatron-Core's 1F1B can be adapted, not {pipeline.schedule_name}")
    communicator = arguments.get("p2p_communicator")
    if arguments.get("adjust_tensor_shapes_fn") or (communicator and type(communicator) is not P2PCommunicator):
        raise FreeRideError("adapting needs Megatron-Core's own P2PCommunicator and tensor shapes")
    config = _config_of(arguments)
    for option, reason in OBSTACLES.items():
        if getattr(config, option, None):
            raise FreeRideError(f"with {option}, {reason}")
    if config.num_microbatches_with_partial_activation_checkpoints is not None:
        raise FreeRideError("with partial activation checkpoints, the warm-up decides what is recomputed")
    if getattr(config, "cuda_graph_impl", "none") != "none":
        raise FreeRideError("CUDA graphs are captured for the stock order")


def place_of(pipeline: Pipeline) -> Place:
    _require_adaptable(pipeline)
    communicator = pipeline.arguments.get("p2p_communicator")
    group = communicator.pp_group if communicator else parallel_state.get_pipeline_model_parallel_group()
    device = torch.empty(0, device=torch.cuda.current_device()).device  # where Megatron receives
    return Place(torch.distributed.get_process_group_ranks(group), group, device, "Megatron-Core", "never")


def _own_transport(arguments: dict[str, Any], place: Place) -> OwnTransport:
    config, groups = _config_of(arguments), arguments.get("pg_collection")
    (shape,) = schedules.get_tensor_shapes(
        **{name: arguments.get(name) for name in SHAPE_ARGUMENTS},
        config=config,
        tp_group=groups.tp if groups else parallel_state.get_tensor_model_parallel_group(),
        cp_group=groups.cp if groups else parallel_state.get_context_parallel_group(),
    )

    def buffers_for(_op: Op) -> list[torch.Tensor]:
        return [torch.empty(shape, dtype=config.pipeline_dtype, device=place.device, requires_grad=True)]

    def post(call: Any, tensors: list[torch.Tensor], peer: int) -> list[Any]:
        """Batched and lone calls use different communicators under NCCL, so this follows the config."""
        if not config.batch_p2p_comm:
            return [call(tensor, peer, place.group) for tensor in tensors]
        return torch.distributed.batch_isend_irecv(
            [torch.distributed.P2POp(call, tensor, peer, place.group) for tensor in tensors]
        )

    send, receive = torch.distributed.isend, torch.distributed.irecv
    return OwnTransport(buffers_for, functools.partial(post, send), functools.partial(post, receive))


class _DeeperGroup:
    """The pipeline's group, as the schedule is to see it. The last stage's warm-up is 1, so it stays the last."""

    def __init__(self, group: Any, warm_up: int) -> None:
        self._rank: int = group.rank()
        self._size: int = max(group.size(), self._rank + warm_up)

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size


class _PlannedCommunicator(P2PCommunicator):  # type: ignore[misc]
    """Replaces the transfers that 1F1B uses. That calls one receive and one send for each op, on every stage."""

    def __init__(self, pp_group: _DeeperGroup, config: Any, transfers: PlannedTransfers) -> None:
        self.pp_group, self.config, self._transfers = pp_group, config, transfers

    def recv_forward(self, _shapes: object, _is_end: bool) -> list[Any]:
        return self._transfers.before() or [None]

    def send_forward(self, tensors: list[torch.Tensor], _is_end: bool) -> None:
        self._transfers.after(tensors)

    def send_forward_recv_backward(self, tensors: list[torch.Tensor], shapes: object, is_end: bool) -> list[Any]:
        self.send_forward(tensors, is_end)
        return self.recv_forward(shapes, is_end)

    # The plan knows which op comes next.
    recv_backward, send_backward, send_backward_recv_forward = recv_forward, send_forward, send_forward_recv_backward


def install(pipeline: Pipeline, adaptation: Adaptation) -> None:
    train_unadapted, place = pipeline.train, adaptation.place
    last_shape = None

    def follow(plan: Plan, patches: Patches) -> None:
        arguments = pipeline.arguments
        warm_up = peak_in_flight(plan.schedule)[place.group.rank()]
        transfers = adaptation.transfers(plan, _own_transport(arguments, place))
        communicator = _PlannedCommunicator(_DeeperGroup(place.group, warm_up), _config_of(arguments), transfers)
        if arguments.get("p2p_communicator"):
            arguments["p2p_communicator"] = communicator
        else:
            patches.set(schedules, "P2PCommunicator", lambda **_: communicator)

    def train(stock: Callable[..., Any]) -> Any:
        nonlocal last_shape
        shape = [pipeline.arguments.get(name) for name in SHAPE_ARGUMENTS]
        is_reshaped, last_shape = shape != last_shape, shape
        with adaptation.iteration(pipeline.arguments["num_microbatches"], reshaped=is_reshaped) as plan:
            patches = Patches()
            try:
                patches.set(schedules, "forward_step", adaptation.timed("F", schedules.forward_step))
                patches.set(schedules, "backward_step", adaptation.timed("B", schedules.backward_step))
                if plan is not None:
                    follow(plan, patches)
                return train_unadapted(stock)
            finally:
                patches.undo()

    adaptation.patches.share(megatron_calls.intercept)  # it may outlast detach() by two iterations
    adaptation.patches.set(pipeline, "train", train)
