"""The fixed schedules, which know nothing of the links."""

from collections.abc import Sequence

from freeride.errors import FreeRideError
from freeride.schedule.greedy import greedy
from freeride.schedule.model import Job, Op, Schedule


def gpipe(job: Job) -> Schedule:
    return one_f_one_b(job, [job.micro_batches] * job.stages)


def stock_warm_ups(job: Job) -> list[int]:
    return [min(job.stages - stage, job.micro_batches) for stage in range(job.stages)]


def one_f_one_b(job: Job, warm_ups: Sequence[int] | None = None) -> Schedule:
    """A stage's warm-up is the number of forwards before its first backward, and so the most it has in flight."""
    warm_ups = stock_warm_ups(job) if warm_ups is None else list(warm_ups)
    if len(warm_ups) != job.stages or min(warm_ups) < 1 or warm_ups != sorted(warm_ups, reverse=True):
        raise FreeRideError(f"give one warm-up a stage, at least 1 and never above the one before, not {warm_ups}")
    forwards, backwards = ([Op(kind, index) for index in range(job.micro_batches)] for kind in "FB")
    schedule = []
    for warm_up in warm_ups:
        steady = [op for pair in zip(backwards, forwards[warm_up:], strict=False) for op in pair]
        schedule.append(forwards[:warm_up] + steady + backwards[len(steady) // 2 :])
    return schedule


def zero_bubble(job: Job) -> Schedule:
    """B before F before W, under the job's cap, in the order that instant links would give."""
    return greedy(job.with_instant_links())
