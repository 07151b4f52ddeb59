"""The schedules of torch.distributed.pipelining.

The classes are wrapped rather than the schedule itself, which would then be freed only by a garbage collection.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

from freeride.errors import FreeRideError
from freeride.hooks import setting
from freeride.hooks.adapters import distributed
from freeride.hooks.lender import Lender, lender_for
from freeride.hooks.patches import Patches
from freeride.hooks.watcher import watcher

MODULE = "torch.distributed.pipelining.schedules"
SCHEDULES = ("PipelineScheduleSingle", "PipelineScheduleMulti")
COMPUTE = ("forward_one_chunk", "backward_one_chunk", "backward_weight_one_chunk")

_iterations = itertools.count()


def takes(schedule: object) -> bool:
    return any(kind.__module__ == MODULE for kind in type(schedule).__mro__)


def _stages_of(schedule: Any) -> list[Any]:
    return getattr(schedule, "_stages", None) or [getattr(schedule, "_stage", None)]


def install(schedule: Any, patches: Patches) -> Lender:
    module = sys.modules[MODULE]
    stages = _stages_of(schedule)
    is_known = all(hasattr(module, name) for name in (*SCHEDULES, "_PipelineStageBase"))
    if not is_known or not all(hasattr(stage, name) for stage in stages for name in (*COMPUTE, "device")):
        raise FreeRideError(f"this mode or version of torch's {type(schedule).__name__} is not known")
    patches.share(distributed.install)
    patches.share(_install)
    return lender_for(setting.device_of(sys.modules["torch"].device(stages[0].device)))


def _install(patches: Patches) -> None:
    module = sys.modules[MODULE]
    steps_under_way = 0

    def stepping(run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal steps_under_way
            if patches.are_in_force and not steps_under_way and (lender := watcher.lender):
                trains = getattr(self, "_has_backward", True)
                kind = f"{type(self).__name__}.{'step' if trains else 'eval'}"
                watcher.begin_batch(lender, kind, lambda: _stages_of(self)[0].group_rank)
                if trains:
                    watcher.shielded(lender.mark_iteration, next(_iterations), module)
            try:
                steps_under_way += 1
                return run(self, *args, **kwargs)
            finally:
                steps_under_way -= 1

        return step

    for kind in (getattr(module, name) for name in SCHEDULES):
        patches.set(kind, "step", stepping(kind.step))
    for name in COMPUTE:
        patches.set(module._PipelineStageBase, name, watcher.computing(getattr(module._PipelineStageBase, name)))
