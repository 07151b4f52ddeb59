"""Runs plans under DeepSpeed's PipelineEngine: its own instructions, after a deeper warm-up."""

import functools
from collections.abc import Iterator
from typing import Any

import deepspeed
from deepspeed.runtime.pipe import p2p
from deepspeed.runtime.pipe import schedule as instructions

from freeride.adapt.adaptation import Adaptation, Place
from freeride.adapt.policy import Plan
from freeride.errors import FreeRideError
from freeride.hooks.patches import Patches
from freeride.schedule.model import peak_in_flight

VERSION = "0.20."


def place_of(engine: Any) -> Place:
    if not deepspeed.__version__.startswith(VERSION):
        raise FreeRideError(f"adapting needs DeepSpeed {VERSION}x, not {deepspeed.__version__}")
    if type(engine._train_schedule()) is not instructions.TrainSchedule:
        raise FreeRideError("only DeepSpeed's stock TrainSchedule can be adapted")
    if engine.dynamic_shape:
        raise FreeRideError("with dynamic_shape, a micro-batch's memory is not known in advance")
    pipeline = [engine.grid.stage_to_global(stage) for stage in range(engine.num_stages)]
    return Place(pipeline, engine.device, "DeepSpeed", "never")


class _PlannedSchedule:
    def __init__(self, engine: Any, plan: Plan) -> None:
        self._ops = plan.schedule[engine.stage_id]
        self._buffers: int = peak_in_flight(plan.schedule)[engine.stage_id]
        self._is_first, self._is_last = engine.is_first_stage(), engine.is_last_stage()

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
            yield [instruction(index % self._buffers) for instruction, applies in steps[kind] if applies]
        yield [instructions.ReduceTiedGrads(), instructions.ReduceGrads(), instructions.OptimizerStep()]


def install(engine: Any, adaptation: Adaptation) -> None:
    execute, reset_shape = engine._exec_schedule, engine.reset_activation_shape
    patches, pipeline, transfers = adaptation.patches, adaptation.place.pipeline, adaptation.transfers
    reshaped = False

    @functools.wraps(reset_shape)
    def reset_activation_shape() -> None:
        nonlocal reshaped
        reshaped = True
        reset_shape()

    def execute_plan(plan: Plan) -> None:
        delegation = Patches()
        delegation.set(p2p, "send", lambda tensor, stage: transfers.send(tensor, pipeline[stage]))
        delegation.set(
            p2p, "recv", lambda tensor, stage: transfers.receive(tensor, pipeline[stage], f"plan {plan.number}")
        )
        try:
            execute(_PlannedSchedule(engine, plan))
        finally:
            delegation.undo()

    @functools.wraps(execute)
    def exec_schedule(pipe_schedule: Any) -> None:
        nonlocal reshaped
        if type(pipe_schedule) is not instructions.TrainSchedule:
            execute(pipe_schedule)
            return
        was_reshaped, reshaped = reshaped, False
        with adaptation.iteration(pipe_schedule.micro_batches, reshaped=was_reshaped) as plan:
            execute(pipe_schedule) if plan is None else execute_plan(plan)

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
