"""The adapter for DeepSpeed's PipelineEngine.

Every wait of a step ends in a blocking torch.distributed call: the receives and sends, the gradient
norm inside the optimizer step, tied gradients, the loss broadcast. Wrapping those calls, and not the
engine's instructions, leaves the work around them (copies to the host, the update) outside the bubble.
"""

import functools
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

from freeride.errors import FreeRideError
from freeride.hooks import gpu, setting
from freeride.hooks.lender import Lender, lender_for
from freeride.hooks.patches import Patches

BLOCKING_CALLS = ("recv", "send", "all_reduce", "broadcast", "barrier", "all_gather", "all_gather_into_tensor")
# Collectives inside these belong to the model (tensor parallelism), and are not pipeline waits.
COMPUTE_INSTRUCTIONS = ("ForwardPass", "BackwardPass")


def is_pipeline_engine(engine: object) -> bool:
    module = sys.modules.get("deepspeed.runtime.pipe.engine")
    return module is not None and isinstance(engine, module.PipelineEngine)


class DeepSpeedAdapter:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._distributed = sys.modules["torch.distributed"]
        if not set(COMPUTE_INSTRUCTIONS) <= {kind.__name__ for kind in getattr(engine, "_INSTRUCTION_MAP", ())}:
            raise FreeRideError("this version of DeepSpeed's pipeline engine is not known")
        on_gpu = engine.device.type == "cuda"
        self._on_stream = on_gpu and "nccl" in self._distributed.get_backend()
        self.lender: Lender = lender_for(gpu.gpu_uuid(engine.device.index) if on_gpu else setting.cpu_device())
        self._installed = False
        self._thread = 0  # the one whose calls are waits right now
        self._batch_kind = ""
        self._position = 0

    def install(self, patches: Patches) -> None:
        engine = self._engine
        for name in BLOCKING_CALLS:
            patches.set(self._distributed, name, self._waiting(getattr(self._distributed, name)))
        for name in ("train_batch", "eval_batch"):
            patches.set(engine, name, self._batch(name, getattr(engine, name)))
        # The class's map holds plain functions, so overriding the engine's methods would do nothing.
        instructions = {
            kind: self._computing(run) if kind.__name__ in COMPUTE_INSTRUCTIONS else run
            for kind, run in engine._INSTRUCTION_MAP.items()
        }
        patches.set(engine, "_INSTRUCTION_MAP", instructions)
        self._installed = True

    def go_inert(self) -> None:
        self._installed = False
        self._thread = 0

    def _batch(self, kind: str, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def batch(*args: Any, **kwargs: Any) -> Any:
            self._batch_kind, self._position = kind, 0
            self._thread = get_ident() if self._installed else 0
            if self._installed and kind == "train_batch":
                self.lender.mark_iteration(self._engine.global_steps, self._engine)
            try:
                return run(*args, **kwargs)
            finally:
                self._thread = 0

        return batch

    def _computing(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def instruction(*args: Any, **kwargs: Any) -> Any:
            thread, self._thread = self._thread, 0
            try:
                return run(*args, **kwargs)
            finally:
                self._thread = thread

        return instruction

    def _waiting(self, call: Callable[..., Any]) -> Callable[..., Any]:
        name, lender = call.__name__, self.lender

        @functools.wraps(call)
        def wait(*args: Any, **kwargs: Any) -> Any:
            if not self._thread or self._thread != get_ident() or kwargs.get("async_op"):
                return call(*args, **kwargs)
            self._position += 1
            if not lender.begin((self._batch_kind, self._position, name), 0, self._on_stream):
                return call(*args, **kwargs)
            try:
                return call(*args, **kwargs)
            finally:
                lender.end()

        return wait
