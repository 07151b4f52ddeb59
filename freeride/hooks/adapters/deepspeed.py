"""DeepSpeed's PipelineEngine.

Every wait of a step ends in a blocking torch.distributed call: the receives and sends, the gradient
norm inside the optimizer step, tied gradients, the loss broadcast. Wrapping those calls, and not the
engine's instructions, leaves the work around them (copies to the host, the update) outside the bubble.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from freeride.errors import FreeRideError
from freeride.hooks import setting
from freeride.hooks.adapters import distributed
from freeride.hooks.lender import Lender, lender_for
from freeride.hooks.patches import Patches
from freeride.hooks.watcher import watcher

MODULE = "deepspeed.runtime.pipe.engine"
COMPUTE_INSTRUCTIONS = ("ForwardPass", "BackwardPass")
BATCHED_TRANSFERS = "CommitP2P"  # DualPipeV's, which no blocking call shows


def takes(engine: object) -> bool:
    return MODULE in sys.modules and isinstance(engine, sys.modules[MODULE].PipelineEngine)


def install(engine: Any, patches: Patches) -> Lender:
    names = {kind.__name__ for kind in getattr(engine, "_INSTRUCTION_MAP", ())}
    if not names >= set(COMPUTE_INSTRUCTIONS) or BATCHED_TRANSFERS in names:
        raise FreeRideError(f"this mode or version of DeepSpeed's {type(engine).__name__} is not known")
    lender = lender_for(setting.device_of(engine.device))

    def batch(kind: str, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if patches.are_in_force:
                watcher.begin_batch(lender, kind, lambda: engine.stage_id)
                if kind == "train_batch":
                    watcher.shielded(lender.mark_iteration, engine.global_steps, engine)
            return run(*args, **kwargs)

        return watched

    patches.share(distributed.install)
    for name in ("train_batch", "eval_batch"):
        patches.set(engine, name, batch(name, getattr(engine, name)))
    # The class's map holds plain functions, so overriding the engine's methods would do nothing.
    instructions = {
        kind: watcher.computing(run) if kind.__name__ in COMPUTE_INSTRUCTIONS else run
        for kind, run in engine._INSTRUCTION_MAP.items()
    }
    patches.set(engine, "_INSTRUCTION_MAP", instructions)
    return lender
