"""Starts adapting an engine or a schedule, or tells all ranks why not."""

import contextlib
import importlib
import sys
from typing import Any

import torch.distributed

from freeride.adapt.adaptation import Adaptation, reason_for, warn
from freeride.adapt.rendezvous import Rendezvous
from freeride.errors import FreeRideError

RUNNERS = (
    ("deepspeed.runtime.pipe.engine", "PipelineEngine", "deepspeed_runner"),
    ("torch.distributed.pipelining.schedules", "_PipelineSchedule", "torch_runner"),
)

_ATTRIBUTE = "_freeride_adaptation"  # on the engine, so that nothing here keeps its memory alive


def adaptation_of(engine: object) -> Adaptation | None:
    return getattr(engine, "__dict__", {}).get(_ATTRIBUTE)


def start(engine: Any) -> Adaptation | None:
    """None if nothing new was started."""
    earlier = adaptation_of(engine)
    if earlier and not earlier.is_stopping:
        return None
    rendezvous = adaptation = None
    try:
        rendezvous = Rendezvous() if torch.distributed.is_initialized() else None
        runner = _runner_for(engine)
        place = runner.place_of(engine)
        if rendezvous is None or len(place.pipeline) < 2:
            raise FreeRideError("a pipeline of one stage has no links")
        if place.device.type not in ("cpu", "cuda") or 0 in place.pipeline[1:]:
            raise FreeRideError("adapting needs stages on CPU or CUDA, with rank 0 on a first stage")
        adaptation = Adaptation(place, rendezvous, earlier if earlier and not earlier.finished else None)
        runner.install(engine, adaptation)
    except Exception as error:
        if adaptation is not None:
            adaptation.stop(reason_for(error))
            return None
        warn(reason_for(error))
        if rendezvous is not None:
            with contextlib.suppress(RuntimeError):
                rendezvous.refuse(reason_for(error))
        return None
    vars(engine)[_ATTRIBUTE] = adaptation
    return adaptation


def _runner_for(engine: object) -> Any:
    for module, base, runner in RUNNERS:
        if isinstance(engine, getattr(sys.modules.get(module), base, ())):
            return importlib.import_module(f"freeride.adapt.{runner}")
    raise FreeRideError(f"adapt=True takes a DeepSpeed PipelineEngine or a torch schedule, not {type(engine).__name__}")
