"""Attaches with no edit to the script: startup/sitecustomize.py reports each framework as it is imported."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from freeride.hooks import setting
from freeride.hooks.adapters import deepspeed, megatron, pipelining, stalls
from freeride.hooks.attachment import Hooks, attach, report_unhooked
from freeride.hooks.patches import Patches

ENGINES = {deepspeed.MODULE: ("PipelineEngine",), pipelining.MODULE: pipelining.SCHEDULES}
STEP_METHODS = {deepspeed.MODULE: "train_batch", pipelining.MODULE: "step"}

Adapt = Callable[[Hooks, object], None]

_ADAPTS_LATER = "_freeride_adapts_later"  # on an engine: its hooks, and whether it has made a step
_for_good = Patches()


def hook(module_name: str, adapt: Adapt | None = None) -> None:
    if setting.reason_to_stay_out() is not None:
        return
    if module_name == stalls.SAFETENSORS:
        _for_good.share(stalls.install_for_safetensors)
    elif module_name not in ENGINES:
        attached = attach()
        if adapt and module_name == megatron.MODULE:
            adapt(attached, None)
    for name in ENGINES.get(module_name, ()):
        kind = getattr(sys.modules[module_name], name, None)
        if kind is None:
            report_unhooked(f"this version of {module_name} is not known")
            continue
        _attach_when_made(kind, will_adapt=adapt is not None)
        if adapt:
            _adapt_at_second_step(kind, STEP_METHODS[module_name], adapt)


def _attach_when_made(kind: Any, *, will_adapt: bool) -> None:
    initialise = kind.__init__

    @functools.wraps(initialise)
    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        attached = attach(self)
        if will_adapt:
            vars(self)[_ADAPTS_LATER] = attached, False

    kind.__init__ = __init__


def _adapt_at_second_step(kind: Any, name: str, adapt: Adapt) -> None:
    """Until its first step the script may change the engine, and one made for a single step would gain nothing."""
    run = getattr(kind, name)

    @functools.wraps(run)
    def step(self: object, *args: Any, **kwargs: Any) -> Any:
        attached, has_stepped = vars(self).pop(_ADAPTS_LATER, (None, False))
        if attached and not has_stepped:
            vars(self)[_ADAPTS_LATER] = attached, True
        elif attached and attached.reason != "detached":
            adapt(attached, self)
        return run(self, *args, **kwargs)

    setattr(kind, name, step)
