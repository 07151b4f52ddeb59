"""One rank of the demo's pipeline: PLAN STAGE RENDEZVOUS_FILE. It takes orders as JSON lines on stdin."""

import copy
import gc
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed

import freeride
from freeride.demo import engine, gpt
from freeride.demo.plan import Plan
from freeride.hooks.patches import Patches
from freeride.system.devices import core_of
from freeride.system.processes import cpu_seconds


class Stopwatch:
    """Times calls on the device's own clock, without making the host wait."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read
        self._spans: list[tuple[str, Any, Any]] = []

    def wrap(self, label: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = self._read()
            result = call(*args, **kwargs)
            self._spans.append((label, start, self._read()))
            return result

        return timed

    def seconds(self) -> dict[str, list[float]]:
        found = defaultdict(list)
        for label, start, end in self._spans:
            if isinstance(end, float):
                found[label].append(end - start)
            else:  # CUDA events, which give milliseconds
                found[label].append(start.elapsed_time(end) / 1000)
        return found


class Rank:
    def __init__(self, plan: Plan, stage: int, trainer: engine.Trainer) -> None:
        self._stage, self._device = stage, plan.devices[stage]
        self._on_gpu = plan.gpu_of(stage) is not None
        self._trainer = trainer
        self._batches = gpt.Batches(plan)
        self._saved: Any = None

    def train(self, iterations: int, hooked: list[int]) -> dict[str, Any]:
        hooks = freeride.attach(self._trainer.engine) if self._stage in hooked else None
        if hooks and not hooks.active:
            raise RuntimeError(f"the hooks are off: {hooks.reason}")
        seconds, losses = [], []
        for _ in range(iterations):
            start_s = time.perf_counter()
            losses.append(self._trainer.step(self._batches))
            seconds.append(time.perf_counter() - start_s)
        if hooks:
            hooks.detach()
        return {"seconds": seconds, "losses": losses}

    def time_parts(self, iterations: int) -> dict[str, float]:
        """With no FreeRide: the median compute times, and how long the device idles in waits in an iteration."""
        self.train(1, [])
        stopwatch, patches = Stopwatch(self._read_device_clock), Patches()
        if self._device:  # a stopwatch in a stand-in would lengthen the real stage's waits
            self._trainer.wrap_compute(patches, stopwatch.wrap)
            self._trainer.wrap_waits(patches, stopwatch.wrap)
        self.train(iterations, [])
        patches.undo()
        seconds = stopwatch.seconds()
        idle_s = sum(seconds.pop("wait", ())) / iterations
        medians_s = {label: statistics.median(lengths_s) for label, lengths_s in seconds.items()}
        return {"idle": idle_s, **medians_s}

    def stand_in(self, seconds: dict[str, float]) -> None:
        """From now on, a stand-in's forward, backward and update take so long."""

        def padded(label: str, call: Callable[..., Any]) -> Callable[..., Any]:
            def pad(*args: Any, **kwargs: Any) -> Any:
                self._synchronise()
                end_s = time.perf_counter() + seconds[label]
                result = call(*args, **kwargs)
                self._synchronise()
                time.sleep(max(0.0, end_s - time.perf_counter()))
                return result

            return pad

        if self._device is None:
            self._trainer.wrap_compute(Patches(), padded)

    def _synchronise(self) -> None:
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()

    def share_inside_waits(self, iterations: int, pids: dict[str, int]) -> float:
        """How much of the CPU time of this core's side task falls inside the trainer's waits."""
        pid = pids[str(self._device)]
        stopwatch, patches = Stopwatch(lambda: cpu_seconds(pid)), Patches()
        hooks = freeride.attach(self._trainer.engine)
        self._trainer.wrap_waits(patches, stopwatch.wrap)
        stopwatch.wrap("all", self.train)(iterations, [])
        patches.undo()
        hooks.detach()
        seconds = stopwatch.seconds()
        return sum(seconds["wait"]) / max(seconds["all"][0], 1e-9)

    def freeze_heap(self) -> None:
        """A full collection of torch's objects takes over 100 ms, which would fall into one arm by chance."""
        gc.collect()
        gc.freeze()

    def save(self) -> None:
        self._saved = self._batches.position, copy.deepcopy(self._state())

    def restore(self) -> None:
        self._batches.position, saved = self._saved
        for tensor, earlier in zip(self._state(), saved, strict=True):
            tensor.copy_(earlier)

    def _state(self) -> list[torch.Tensor]:
        parameters = list(self._trainer.module.parameters())
        moments = [tensor for parameter in parameters for tensor in self._trainer.optimizer.state[parameter].values()]
        return [tensor.detach() for tensor in parameters + moments]

    def _read_device_clock(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _deepspeed_rank(plan: Plan, stage: int) -> Rank:
    return Rank(plan, stage, engine.DeepSpeedTrainer(plan, stage))


def main(make_rank: Callable[[Plan, int], Rank] = _deepspeed_rank, plan_type: type[Plan] = Plan) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # DeepSpeed logs to stdout
    plan_json, stage_text, rendezvous_file = sys.argv[-3:]
    plan, stage = plan_type(**json.loads(plan_json)), int(stage_text)
    if (core := core_of(plan.devices[stage] or "")) is not None:
        os.sched_setaffinity(0, {core})
    gc.disable()  # collections would slow the frameworks' imports by a quarter
    engine.join(plan, stage, rendezvous_file)
    rank = make_rank(plan, stage)
    gc.enable()
    for line in sys.stdin:
        directory, method, arguments = json.loads(line)
        os.environ["FREERIDE_DIR"] = directory
        reply = getattr(rank, method)(**arguments)
        print(json.dumps(reply), file=replies)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    os._exit(0)  # tearing down the process groups would wait for ranks that have already gone


if __name__ == "__main__":
    main()
