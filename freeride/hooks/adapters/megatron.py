"""Megatron-Core's pipeline schedules."""

import functools
import itertools
import sys
from typing import Any

from freeride.errors import FreeRideError
from freeride.hooks import manual
from freeride.hooks.adapters import distributed
from freeride.hooks.lender import shielded, warn_once
from freeride.hooks.patches import Patches
from freeride.hooks.watcher import watcher

MODULE = "megatron.core.pipeline_parallel.schedules"
COMPUTE = ("forward_step", "backward_step")

_iterations = itertools.count()


def install(patches: Patches) -> None:
    if not all(hasattr(sys.modules[MODULE], name) for name in (*COMPUTE, "get_model_config")):
        raise FreeRideError("this version of Megatron-Core is not known")
    patches.share(distributed.install)
    patches.share(_install)


def _find_stage() -> int:
    return int(sys.modules["megatron.core.parallel_state"].get_pipeline_model_parallel_rank())


def _install(patches: Patches) -> None:
    module = sys.modules[MODULE]
    get_model_config = module.get_model_config

    # Each schedule starts with this call. The schedule itself cannot be wrapped: the script may already hold it.
    @functools.wraps(get_model_config)
    def begin_batch(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        is_start = patches.are_in_force and caller.f_code.co_name.startswith("forward_backward_")
        if is_start and (lender := shielded(lambda error: warn_once(str(error)), manual.lender_of, None, patches)):
            trains = not caller.f_locals.get("forward_only")
            watcher.begin_batch(lender, "train" if trains else "eval", _find_stage)
            if trains:
                watcher.shielded(lender.mark_iteration, next(_iterations), module)
        return get_model_config(*args, **kwargs)

    patches.set(module, "get_model_config", begin_batch)
    for name in COMPUTE:
        patches.set(module, name, watcher.computing(getattr(module, name)))
