"""Runs plans under DeepSpeed's PipelineEngine: its own instructions, after a deeper warm-up."""

import functools
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.pipe import p2p
from deepspeed.runtime.pipe import schedule as instructions

from freeride.adapt.adaptation import Adaptation, Place
from freeride.adapt.policy import Plan
from freeride.adapt.transfers import OwnTransport, PlannedTransfers
from freeride.errors import FreeRideError
from freeride.hooks.patches import Patches
from freeride.schedule.model import Op, peak_in_flight

VERSION = "0.20."


def place_of(engine: Any) -> Place:
    if not deepspeed.__version__.startswith(VERSION):
        raise FreeRideError(f"adapting needs DeepSpeed {VERSION}x, not {deepspeed.__version__}")
    if type(engine._train_schedule()) is not instructions.TrainSchedule:
        raise FreeRideError("only DeepSpeed's stock TrainSchedule can be adapted")
    if engine.dynamic_shape:
        raise FreeRideError("with dynamic_shape, a micro-batch's memory is not known in advance")
    pipeline = [engine.grid.stage_to_global(stage) for stage in range(engine.num_stages)]
    return Place(pipeline, torch.distributed.group.WORLD, engine.device, "DeepSpeed", "never")


def _own_transport(engine: Any) -> OwnTransport:
    def buffers_for(op: Op) -> list[torch.Tensor]:
        """Like the engine's own, which an earlier iteration has sized, and which all micro-batches share."""
        shared = engine.pipe_recv_buf if op.kind == "F" else engine.grad_layer
        if isinstance(shared, torch.Tensor):
            return [torch.empty_like(shared)]
        buffers = [torch.empty_like(tensor) for tensor in shared]
        if op.kind == "F" and engine.is_pipe_partitioned:  # the first then describes the partition
            buffers[0] = torch.empty_like(buffers[0], dtype=torch.long)
        return buffers

    def post(call: Any, tensors: list[torch.Tensor], peer: int) -> list[Any]:
        return [call(tensor, peer) for tensor in tensors]

    send, receive = deepspeed.comm.isend, deepspeed.comm.irecv
    return OwnTransport(buffers_for, functools.partial(post, send), functools.partial(post, receive))


class _PlannedSchedule:
    """The engine runs each op's instructions between two steps of this iterator, with send() and recv() as its own."""

    def __init__(self, engine: Any, plan: Plan, transfers: PlannedTransfers) -> None:
        self._ops, self._transfers = plan.schedule[engine.stage_id], transfers
        self._buffers: int = peak_in_flight(plan.schedule)[engine.stage_id]
        self._is_first, self._is_last = engine.is_first_stage(), engine.is_last_stage()
        self._inputs: list[torch.Tensor] = []
        self._results: list[torch.Tensor] = []

    def send(self, tensor: torch.Tensor, _stage: int) -> None:
        self._results.append(tensor)

    def recv(self, tensor: torch.Tensor, _stage: int) -> None:
        tensor.data.copy_(self._inputs.pop(0))

    def num_pipe_buffers(self) -> int:
        return self._buffers

    def __iter__(self) -> Iterator[list[Any]]:
        has_previous, has_next = not self._is_first, not self._is_last
        # Gradients and activations arrive in one buffer, so each receive comes right before its op.
        steps = {
            "F": [
                (instructions.RecvActivation, has_previous),
                (instructions.LoadMicroBatch, self._is_first or self._is_last),
                (instructions.ForwardPass, True),
                (instructions.SendActivation, has_next),
            ],
            "B": [
                (instructions.RecvGrad, has_next),
                (instructions.BackwardPass, True),
                (instructions.SendGrad, has_previous),
            ],
        }
        for kind, index in self._ops:
            self._inputs = self._transfers.before()
            yield [instruction(index % self._buffers) for instruction, applies in steps[kind] if applies]
            self._transfers.after(self._results)
            self._results.clear()
        yield [instructions.ReduceTiedGrads(), instructions.ReduceGrads(), instructions.OptimizerStep()]


def install(engine: Any, adaptation: Adaptation) -> None:
    execute, reset_shape = engine._exec_schedule, engine.reset_activation_shape
    patches = adaptation.patches
    reshaped = False

    @functools.wraps(reset_shape)
    def reset_activation_shape() -> None:
        nonlocal reshaped
        reshaped = True
        reset_shape()

    def execute_plan(plan: Plan) -> None:
        planned = _PlannedSchedule(engine, plan, adaptation.transfers(plan, _own_transport(engine)))
        rerouting = Patches()
        rerouting.set(p2p, "send", planned.send)
        rerouting.set(p2p, "recv", planned.recv)
        try:
            execute(planned)
        finally:
            rerouting.undo()

    @functools.wraps(execute)
    def exec_schedule(pipe_schedule: Any) -> None:
        nonlocal reshaped
        if type(pipe_schedule) is not instructions.TrainSchedule:
            execute(pipe_schedule)
            return
        was_reshaped, reshaped = reshaped, False
        with adaptation.iteration(pipe_schedule.micro_batches, reshaped=was_reshaped) as plan:
            if plan is None:
                execute(pipe_schedule)
            else:
                execute_plan(plan)

    known = engine._INSTRUCTION_MAP
    timed = {
        # A slow loader must not pass for a slow link.
        instructions.LoadMicroBatch: adaptation.timed("F", known[instructions.LoadMicroBatch], ends=False),
        instructions.ForwardPass: adaptation.timed("F", known[instructions.ForwardPass]),
        instructions.BackwardPass: adaptation.timed("B", known[instructions.BackwardPass]),
    }
    patches.set(engine, "_INSTRUCTION_MAP", known | timed)
    patches.set(engine, "_exec_schedule", exec_schedule)
    patches.set(engine, "reset_activation_shape", reset_activation_shape)
