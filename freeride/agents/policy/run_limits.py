"""What is learned of a run, when it has to go, and what its end means for its task."""

import dataclasses

from freeride.agents.policy.model import Cause, Haste, Leaving, Run, Swap, Task, Trainer, Unused, Usage
from freeride.store import exits
from freeride.store.records import Memory, Needs, Record, State
from freeride.units import format_size

MOST_GPU_OVERRUN_NS = 100_000_000
# A first overrun may be a one-off, such as a library tuning itself.
MOST_OVERRUNS = 2
COULD_NOT_START = 127  # as the supervisor exits when the command is missing
# Memory that no wrapper sees shows in NVML a moment late.
GPU_SLACK_BYTES = 256 * 2**20
OVER_LIMIT_LOOKS = 3
STEADY_GRANTED_NS = 2_000_000_000
NO_GPU_AFTER_NS = 60_000_000_000
WARM_STEPS = 2
LONGEST_SWAP_NS = 60_000_000_000  # in granted time
IDLE_WINDOW_NS = 1_000_000_000
# A task that was refused this share of all that it could ever have had was not just crowded out.
NEARLY_ALL = 0.8


def observe(task: Task, usage: Usage) -> None:
    run = task.placed
    run.usage = usage
    gpu_bytes = usage.used_bytes.get(Memory.GPU, 0)
    if gpu_bytes > run.peak_bytes.get(Memory.GPU, 0) * 1.02:
        run.grew_at_ns = usage.granted_ns
    for kind, used_bytes in usage.used_bytes.items():
        run.peak_bytes[kind] = max(run.peak_bytes.get(kind, 0), used_bytes)
    if run.first_step is None and usage.steps >= WARM_STEPS:
        run.first_step = usage.steps, usage.granted_ns
    if task.record.request.iterative:
        is_at_work = run.first_step is not None and usage.steps > run.first_step[0]
    else:
        is_at_work = gpu_bytes > 0
    is_at_work |= usage.granted_ns > NO_GPU_AFTER_NS
    run.is_measured |= is_at_work and usage.granted_ns - run.grew_at_ns >= STEADY_GRANTED_NS
    is_over = usage.swap is Swap.NONE and gpu_bytes > run.limit_bytes.get(Memory.GPU, gpu_bytes) + GPU_SLACK_BYTES
    run.over_limit_looks = run.over_limit_looks + 1 if is_over else 0
    if usage.uses_device and task.record.state is State.STARTING:
        task.record = task.record.moved_to(State.RUNNING)
    _judge_idleness(run)


def _judge_idleness(run: Run) -> None:
    usage, earlier = run.usage, run.idle_judged_at
    if (granted_ns := usage.granted_ns - earlier.granted_ns) < IDLE_WINDOW_NS:
        return
    # While it loads, a task has no work for its device either.
    has_started = earlier.uses_device and (run.is_measured or not run.device.is_gpu)
    run.is_mostly_idle = has_started and usage.used_ns - earlier.used_ns < granted_ns // 2
    run.idle_judged_at = usage


def _after_failing_to_swap(failure: str) -> Leaving:
    return Leaving(Cause.EVICTION, f"evicted, and not swapped again: {failure}", Haste.NOW)


def _by_the_supervisor(usage: Usage) -> Leaving | None:
    """Evictions that begin without the agent."""
    if usage.swap_failure:
        return _after_failing_to_swap(usage.swap_failure)
    if usage.memory_was_wanted:
        return Leaving(Cause.EVICTION, "evicted: GPU memory ran short", Haste.NOW, Memory.GPU)
    if usage.was_terminated:
        return Leaving(Cause.EVICTION, "evicted: its supervisor was told to end")
    return None


def swap_failure(run: Run) -> str | None:
    is_moving = run.usage.swap in (Swap.LEAVING, Swap.RETURNING)
    is_stuck = is_moving and run.usage.granted_ns - run.swap_changed_at_ns > LONGEST_SWAP_NS
    return run.usage.swap_failure or ("a swap did not end" if is_stuck else None)


def broken_limit(task: Task) -> Leaving | None:
    run, time_limit_ns = task.placed, task.record.request.time_limit_ns
    if leaving := _by_the_supervisor(run.usage):
        return leaving
    if failure := swap_failure(run):
        return _after_failing_to_swap(failure)
    if obstacle := run.device.view.obstacle:
        return Leaving(Cause.EVICTION, f"evicted: {obstacle}")
    if run.device.view.unused is Unused.TAKEN:
        return Leaving(Cause.EVICTION, "evicted: another program has begun to use the GPU", Haste.NOW)
    if run.over_limit_looks >= OVER_LIMIT_LOOKS:
        return Leaving(Cause.MEMORY, haste=Haste.NOW, short_of=Memory.GPU)
    if run.usage.gpu_overrun_ns > MOST_GPU_OVERRUN_NS:
        reason = f"overran: one kernel ran on for more than {MOST_GPU_OVERRUN_NS // 10**6} ms outside its bubbles"
        return Leaving(Cause.OVERRUN, reason, Haste.STOP)
    if time_limit_ns is not None and task.record.granted_ns + run.usage.granted_ns > time_limit_ns:
        return Leaving(Cause.TIME_LIMIT, f"reached its time limit of {time_limit_ns / 1e9:g} s")
    if run.usage.step_is_overdue:
        return Leaving(Cause.OVERRUN, "overran: a step did not end in time; FREERIDE_STEP_LIMIT allows longer ones")
    return None


def has_lost_its_trainer(task: Task) -> bool:
    """With `--lend-unused` it stays, since the agent then watches who comes next."""
    device = task.placed.device
    return device.is_gpu and device.view.trainer is Trainer.ABSENT and device.view.unused is Unused.OFF


def progress(task: Task) -> Record:
    """The task's record, with what its present run has done so far."""
    run, record = task.placed, task.record
    usage, step_ns = run.usage, record.measured.step_ns
    if run.first_step and usage.steps > run.first_step[0]:
        step_ns = (usage.granted_ns - run.first_step[1]) // (usage.steps - run.first_step[0])
    peak_bytes = {kind: size_bytes for kind, size_bytes in run.peak_bytes.items() if size_bytes}
    counts = (usage.steps, usage.total) if usage.steps or usage.total else (record.steps, record.total)
    return dataclasses.replace(
        record,
        steps=counts[0],
        total=counts[1],
        granted_ns=record.granted_ns + usage.granted_ns,
        used_ns=record.used_ns + usage.used_ns,
        measured=Needs(peak_bytes, step_ns),
    )


def outcome(task: Task, exit_code: int | None, failure: str | None) -> Record:
    """`exit_code` is negative for a signal, and None if the run was lost."""
    run = task.placed
    record = dataclasses.replace(progress(task), exit_code=exit_code, run=None)
    leaving = run.leaving or _by_the_supervisor(run.usage)
    if leaving:  # whatever its exit code: a task may answer SIGTERM with 0
        return _after_leaving(task, record, leaving)
    ended = exits.after_exit(record, exit_code, failure)
    if ended.failures > record.failures:
        for kind, refused_bytes in run.usage.refused_bytes.items():
            if refused_bytes:
                return _short_of_memory(task, record, kind, refused_bytes)
    return ended


def _after_leaving(task: Task, record: Record, leaving: Leaving) -> Record:
    """A function that had in fact finished says so at its next start."""
    if leaving.cause is Cause.CANCEL:
        return record.moved_to(State.CANCELLED, reason=None)
    if leaving.cause is Cause.TIME_LIMIT:
        return record.moved_to(State.FAILED, reason=leaving.reason)
    if leaving.cause is Cause.OVERRUN:
        state = State.QUEUED if record.overruns + 1 < MOST_OVERRUNS else State.FAILED
        return record.moved_to(state, reason=leaving.reason, overruns=record.overruns + 1)
    if leaving.short_of:
        return _short_of_memory(task, record, leaving.short_of, task.placed.peak_bytes.get(leaving.short_of, 0))
    return record.moved_to(State.QUEUED, reason=leaving.reason)


def _short_of_memory(task: Task, record: Record, kind: Memory, wanted_bytes: int) -> Record:
    declared_bytes, room_bytes = task.declared_bytes(kind), task.placed.best_room_bytes.get(kind, 0)
    wanted = f"it wanted {format_size(wanted_bytes)} or more"
    if declared_bytes and wanted_bytes > declared_bytes:
        reason = f"over its {kind} memory limit of {format_size(declared_bytes)}: {wanted}"
        return record.moved_to(State.FAILED, reason=reason)
    was_evicted = task.placed.leaving and task.placed.leaving.cause is Cause.EVICTION
    had_all_there_is = wanted_bytes >= NEARLY_ALL * room_bytes and not task.may_get_more_room(task.placed.device, kind)
    if not declared_bytes and not was_evicted and had_all_there_is:
        reason = f"out of {kind} memory: {wanted}, and the trainer leaves {format_size(room_bytes)}"
        return record.moved_to(State.FAILED, reason=reason)
    # Next time it asks for twice as much, where there is that much.
    hint = Needs(
        record.measured.memory_bytes | {kind: wanted_bytes * (1 if was_evicted else 2)}, record.measured.step_ns
    )
    return record.moved_to(
        State.QUEUED,
        reason=f"evicted: {kind} memory ran short",
        least_bytes=record.least_bytes | {kind: wanted_bytes},
        measured=hint,
    )
