"""Starts adapting an engine or a schedule, or tells all ranks why not."""

import contextlib
import functools
import importlib
import sys
from typing import Any

import torch.distributed

from freeride.adapt import megatron_calls
from freeride.adapt.adaptation import Adaptation, reason_for, warn
from freeride.adapt.rendezvous import Rendezvous
from freeride.adapt.status import StatusPublisher
from freeride.errors import FreeRideError
from freeride.hooks import setting, signals
from freeride.hooks.adapters import megatron
from freeride.hooks.patches import Patches

# A framework's module, the class of its engines, and the runner, which is imported only when it is needed.
RUNNERS = (
    ("deepspeed.runtime.pipe.engine", "PipelineEngine", "deepspeed_runner"),
    ("torch.distributed.pipelining.schedules", "_PipelineSchedule", "torch_runner"),
    (megatron_calls.__name__, "Pipeline", "megatron_runner"),
)

_ATTRIBUTE = "_freeride_adaptation"  # on the engine, so that nothing here keeps its memory alive


def adaptation_of(engine: object) -> Adaptation | None:
    return getattr(engine, "__dict__", {}).get(_ATTRIBUTE)


def adapt_until_undone(patches: Patches, engine: object) -> None:
    """With no engine, it adapts whatever Megatron-Core comes to train."""
    if engine is None and megatron.MODULE in sys.modules:
        try:
            megatron_calls.watch(patches, functools.partial(adapt_until_undone, patches))
        except Exception as error:
            _refuse(error, None)
    elif adaptation := start(engine):
        patches.on_undo(adaptation.stop)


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
        if adaptation is None:
            _refuse(error, rendezvous)
        else:
            adaptation.stop(reason_for(error))
        return None
    vars(engine)[_ATTRIBUTE] = adaptation
    return adaptation


def _refuse(error: Exception, rendezvous: Rendezvous | None) -> None:
    reason = reason_for(error)
    warn(reason)
    with signals.ignoring(Exception):
        StatusPublisher(setting.default_device()).withdraw(reason)
    if rendezvous is not None:
        with contextlib.suppress(RuntimeError):  # the store may have gone, and then so has the job
            rendezvous.refuse(reason)


def _runner_for(engine: object) -> Any:
    for module, base, runner in RUNNERS:
        if isinstance(engine, getattr(sys.modules.get(module), base, ())):
            return importlib.import_module(f"freeride.adapt.{runner}")
    raise FreeRideError(
        "adapt=True takes a DeepSpeed PipelineEngine, a torch schedule, or nothing once Megatron-Core is imported, "
        f"not {type(engine).__name__}"
    )
