"""Replays a schedule: each op starts once its stage is free and its input has arrived."""

import math
import random
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from freeride.errors import FreeRideError
from freeride.schedule.model import Job, Schedule, peak_in_flight, splits_backward


class TimedOp(NamedTuple):
    stage: int
    kind: str
    micro_batch: int
    start_ms: float
    end_ms: float


@dataclass(frozen=True)
class Timeline:
    iteration_ms: float
    bubble_share: float
    ops: list[TimedOp]  # by stage, then by time

    @property
    def stages(self) -> int:
        return self.ops[-1].stage + 1


def simulate(job: Job, schedule: Schedule, *, jitter: float = 0.0, seed: int = 0) -> Timeline:
    """Raises FreeRideError if the schedule is incomplete, is over the job's cap, or deadlocks.

    `jitter` is the standard deviation of every op's and message's time, as a share of its mean.
    """
    _require_complete(job, schedule)
    _require_within_cap(job, schedule)
    spans_ms = _replay(job, schedule, _noise(job, jitter, seed))
    ops = [
        TimedOp(stage, *op, *span_ms)
        for stage in range(job.stages)
        for op, span_ms in zip(schedule[stage], spans_ms[stage], strict=True)
    ]
    iteration_ms = max(op.end_ms for op in ops)
    busy_ms = math.fsum(op.end_ms - op.start_ms for op in ops)
    return Timeline(iteration_ms, max(0.0, 1 - busy_ms / (job.stages * iteration_ms)) if iteration_ms else 0.0, ops)


def time_ms(job: Job, schedule: Schedule) -> float:
    """The iteration's time alone, at half the cost, for a schedule known to be complete and within the cap."""
    return max(spans_ms[-1][1] for spans_ms in _replay(job, schedule, _noise(job, 0, 0)))


def _require_complete(job: Job, schedule: Schedule) -> None:
    kinds = "FBW" if splits_backward(schedule) else "FB"
    expected = {(kind, micro_batch) for kind in kinds for micro_batch in range(job.micro_batches)}
    if len(schedule) != job.stages:
        raise FreeRideError(f"the schedule has {len(schedule)} stages, and the job {job.stages}")
    for stage, ops in enumerate(schedule):
        if len(ops) != len(expected) or set(ops) != expected:
            raise FreeRideError(f"stage {stage} must run each of {', '.join(kinds)} once for every micro-batch")


def _require_within_cap(job: Job, schedule: Schedule) -> None:
    for stage, (peak, cap) in enumerate(zip(peak_in_flight(schedule), job.caps, strict=True)):
        if peak > cap:
            raise FreeRideError(
                f"this schedule has {peak} micro-batches in flight on stage {stage}, over the cap of {cap}:"
                " raise the cap, or use the adaptive schedule"
            )


def _noise(job: Job, jitter: float, seed: int) -> dict[str, list[list[float]]]:
    """Factors with a mean of 1, drawn beforehand so that every schedule meets the same luck."""
    if not 0 <= jitter <= 1:
        raise FreeRideError(f"jitter must be from 0 to 100%, not {jitter * 100:g}%")
    draw, sigma = random.Random(seed).lognormvariate, math.sqrt(math.log1p(jitter**2))

    def factors() -> list[float]:
        return [draw(-(sigma**2) / 2, sigma) for _ in range(job.micro_batches)] if jitter else [1.0] * job.micro_batches

    return {name: [factors() for _ in range(job.stages)] for name in ("F", "B", "W", "F message", "B message")}


def _replay(job: Job, schedule: Schedule, noise: dict[str, list[list[float]]]) -> list[list[tuple[float, float]]]:
    """Each op's start and end. The events are arrivals: each wakes its stage, which runs on as far as it can."""
    last, is_split = job.stages - 1, splits_backward(schedule)
    mean_ms = {"F": job.forward_ms, "B": job.backward_ms, "W": job.weight_ms}
    message_noise = {kind: noise[f"{kind} message"] for kind in "FB"}
    latency_ms = {kind: job.latency_ms(kind) for kind in "FB"}
    busy_ms = {kind: job.busy_ms(kind) for kind in "FB"}
    link_free_ms = {kind: [0.0] * last for kind in "FB"}
    input_ms = [{kind: [math.inf] * job.micro_batches for kind in "FBW"} for _ in schedule]
    input_ms[0]["F"] = [0.0] * job.micro_batches
    spans_ms: list[list[tuple[float, float]]] = [[] for _ in schedule]

    woken = deque([0])
    while woken:
        stage = woken.popleft()
        ops, done, inputs = schedule[stage], spans_ms[stage], input_ms[stage]
        end_ms = done[-1][1] if done else 0.0
        for position in range(len(done), len(ops)):
            kind, micro_batch = ops[position]
            if (ready_ms := inputs[kind][micro_batch]) == math.inf:
                break
            start_ms = end_ms if end_ms > ready_ms else ready_ms
            end_ms = start_ms + mean_ms[kind][stage] * noise[kind][stage][micro_batch]
            if kind == "B" and is_split:
                inputs["W"][micro_batch] = end_ms
            elif kind == "B":
                end_ms += job.weight_ms[stage] * noise["W"][stage][micro_batch]
            elif kind == "F" and stage == last:
                inputs["B"][micro_batch] = end_ms
            done.append((start_ms, end_ms))

            link, receiver = (stage, stage + 1) if kind == "F" else (stage - 1, stage - 1)
            if kind != "W" and 0 <= link < last:
                factor = message_noise[kind][link][micro_batch]
                departure_ms = max(end_ms, link_free_ms[kind][link])
                link_free_ms[kind][link] = departure_ms + busy_ms[kind][link] * factor
                input_ms[receiver][kind][micro_batch] = departure_ms + latency_ms[kind][link] * factor
                if not woken or woken[-1] != receiver:
                    woken.append(receiver)

    for stage, (ops, done) in enumerate(zip(schedule, spans_ms, strict=True)):
        if len(done) < len(ops):
            kind, micro_batch = ops[len(done)]
            raise FreeRideError(f"the schedule deadlocks: stage {stage} waits for ever to run {kind}{micro_batch}")
    return spans_ms
