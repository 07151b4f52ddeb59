"""Runs plans under torch.distributed.pipelining, inside the user's own schedule object."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_map_only

from freeride.adapt.adaptation import Adaptation, Place
from freeride.adapt.policy import Plan
from freeride.adapt.split_backward import SplitBackward
from freeride.adapt.transfers import OwnTransport
from freeride.errors import FreeRideError
from freeride.hooks.patches import Patches
from freeride.schedule.model import Op

VERSIONS = ("2.11", "2.12", "2.13")
DATA_PARALLEL_WRAPPERS = {"DistributedDataParallel", "DDP", "FSDPModule", "FullyShardedDataParallel"}
SCHEDULES = (
    pipelining.Schedule1F1B,
    pipelining.ScheduleGPipe,
    pipelining.ScheduleInterleaved1F1B,
    pipelining.ScheduleInterleavedZeroBubble,
)


def _stage_of(schedule: Any) -> Any:
    return schedule._stages[0] if hasattr(schedule, "_stages") else schedule._stage


def place_of(schedule: Any) -> Place:
    name = type(schedule).__name__
    if ".".join(torch.__version__.split(".")[:2]) not in VERSIONS:
        raise FreeRideError(f"adapting needs torch {VERSIONS[0]} to {VERSIONS[-1]}, not {torch.__version__}")
    if type(schedule) not in SCHEDULES or getattr(schedule, "_comp_type_to_function_map", None):
        raise FreeRideError(f"this {name} is not one of the stock schedules that can be adapted")
    stage = _stage_of(schedule)
    if stage.num_stages != stage.group_size or stage.stage_index != stage.group_rank:
        raise FreeRideError("adapting needs one stage a rank, in the order of the ranks")
    if not isinstance(stage, pipelining.PipelineStage):
        raise FreeRideError("a traced stage may send past its neighbours; build a PipelineStage")
    if isinstance(stage.submod, FSDPModule) and hasattr(schedule, "_stages"):
        raise FreeRideError(f"with FSDP, Schedule1F1B can be adapted, but not {name}")
    group: Any = stage.group or torch.distributed.group.WORLD
    pipeline = [torch.distributed.get_global_rank(group, index) for index in range(stage.num_stages)]
    device = torch.empty(0, device=stage.device).device
    if type(schedule) is pipelining.ScheduleInterleavedZeroBubble:
        return Place(pipeline, group, device, name, "always")
    # Data-parallel wrappers act on the end of a whole backward, and nobody waits for the first stage's B.
    kinds = {kind.__name__ for module in stage.submod.modules() for kind in type(module).__mro__}
    stays_whole = kinds & DATA_PARALLEL_WRAPPERS or stage.dw_builder or stage.is_first
    return Place(pipeline, group, device, name, "never" if stays_whole else "optional")


def _method(stage: Any, name: str) -> Any:
    """Looked up at each call, since the hooks wrap it on the class."""
    return vars(stage).get(name) or (lambda *args, **kwargs: getattr(type(stage), name)(stage, *args, **kwargs))


def install(schedule: Any, adaptation: Adaptation) -> None:
    stage, patches, timed = _stage_of(schedule), adaptation.patches, adaptation.timed
    run_stock = schedule._step_microbatches
    signature = inspect.signature(run_stock)

    @functools.wraps(run_stock)
    def step_microbatches(*args: Any, **kwargs: Any) -> None:
        if not schedule._has_backward:
            run_stock(*args, **kwargs)
            return
        with adaptation.iteration(schedule._n_microbatches) as plan:
            if plan is None:
                run_stock(*args, **kwargs)
            else:
                _run(schedule, adaptation, plan, **signature.bind(*args, **kwargs).arguments)

    patches.set(schedule, "_step_microbatches", step_microbatches)
    patches.set(stage, "forward_one_chunk", timed("F", _method(stage, "forward_one_chunk"), ends=not stage.is_last))
    patches.set(schedule, "_compute_loss", timed("F", schedule._compute_loss, begins=False))
    patches.set(stage, "backward_one_chunk", timed("B", _method(stage, "backward_one_chunk")))
    patches.set(stage, "backward_weight_one_chunk", timed("W", _method(stage, "backward_weight_one_chunk")))


def _tensors(operations: list[Any]) -> list[torch.Tensor]:
    return [operation.tensor for operation in operations]


def _own_transport(stage: Any) -> OwnTransport:
    def buffers_for(op: Op) -> list[torch.Tensor]:
        get_operations = stage.get_fwd_recv_ops if op.kind == "F" else stage.get_bwd_recv_ops
        return _tensors(get_operations(op.micro_batch))

    def post(call: Any, tensors: list[torch.Tensor], peer: int) -> list[Any]:
        operations = [torch.distributed.P2POp(call, tensor, peer, stage.group) for tensor in tensors]
        return pipelining.schedules._batch_p2p(operations)

    send, receive = torch.distributed.isend, torch.distributed.irecv
    return OwnTransport(buffers_for, functools.partial(post, send), functools.partial(post, receive))


def _run(
    schedule: Any,
    adaptation: Adaptation,
    plan: Plan,
    arg_mbs: Any = None,
    kwarg_mbs: Any = None,
    target_mbs: Any = None,
    losses: Any = None,
    return_outputs: bool = True,
    **loss_options: Any,
) -> None:
    stage, count = _stage_of(schedule), schedule._n_microbatches
    arg_mbs, kwarg_mbs = schedule._check_inputs(arg_mbs, kwarg_mbs, target_mbs, losses)
    # After an eval pass the stage sets itself up again.
    initialize = getattr(schedule, "_initialize_stage", None) or schedule._initialize_stages
    offered = {"target": target_mbs and target_mbs[0], **loss_options}
    accepted = inspect.signature(initialize).parameters
    initialize(arg_mbs[0], kwarg_mbs[0], **{name: value for name, value in offered.items() if name in accepted})

    transfers = adaptation.transfers(plan, _own_transport(stage))
    splits = plan.splits[stage.stage_index]
    uses_our_split = splits and adaptation.place.splitting == "optional"
    with _exact_split(stage) if uses_our_split else contextlib.nullcontext():
        for kind, index in plan.schedule[stage.stage_index]:
            is_last = index == count - 1
            transfers.before()
            if kind == "F":
                output = stage.forward_one_chunk(index, arg_mbs[index], kwarg_mbs[index], return_outputs)
                transfers.after(_tensors(stage.get_fwd_send_ops(index)))
                schedule._maybe_compute_loss(stage, output, target_mbs, index, **loss_options)
                del output
            elif kind == "B":
                stage.backward_one_chunk(
                    index,
                    loss=schedule._maybe_get_loss(stage, index),
                    full_backward=not splits,
                    last_backward=is_last and not splits,
                )
                transfers.after(_tensors(stage.get_bwd_send_ops(index)))
                if uses_our_split and stage.is_last:  # what the user gets back must not keep the retained graph alive
                    for kept in filter(None, (schedule._internal_losses, stage.output_chunks)):
                        kept[index] = tree_map_only(torch.Tensor, torch.Tensor.detach, kept[index])
            else:
                if splits:
                    stage.backward_weight_one_chunk(index, last_backward=is_last)
                transfers.after()
    schedule._update_losses(stage, losses)
    stage.perform_reduce_grad(count if schedule.scale_grads else 1)


@contextlib.contextmanager
def _exact_split(stage: Any) -> Iterator[None]:
    split, patches = SplitBackward(), Patches()

    def backward(part: str, given: dict[str, Any], last_backward: bool = False) -> tuple[Any, None]:
        if part == "input":
            return split.for_inputs(given["stage_output"], given["output_grads"], given["input_values"]), None
        split.for_weights()
        return (), None

    patches.set(stage, "backward_maybe_with_nosync", backward)
    try:
        yield
    finally:
        patches.undo()
