"""When each stage posts its receives, so that no schedule can deadlock on the trainer's own transport.

Under NCCL a send or a receive blocks until its peer has come to the matching call, and holds up all that its rank has
queued behind it. Two neighbours that each send before they receive then wait for ever.

So all ops of the job are put in one order that respects their dependencies, and each transfer directly follows the op
that produces it. Every rank posts its own part of that order. The first thing in it that is unfinished is then at the
head of the queue of each rank that takes part, and so it finishes. This holds with any real timing, with any subset of
the links delegated, and with collectives inside the ops, since all replicas share the order.

The order is that in which the ops are expected to end. A receive is therefore posted just ahead of its send, and
overlaps the receiver's own op.
"""

from freeride.schedule.model import Job, Op, Schedule, receiver_of
from freeride.schedule.simulator import simulate

Receives = list[list[list[Op]]]
"""For each stage and each of its ops: the ops, this one or later ones, whose receives are posted before it."""


def receives(job: Job, schedule: Schedule) -> Receives:
    # Ops that take no time can end together with those that they depend on. In this job, none does.
    ones = (1.0,) * job.stages
    tie_breaker = Job(job.micro_batches, ones, ones, ones, ones[1:])
    timings = zip(simulate(job, schedule).ops, simulate(tie_breaker, schedule).ops, strict=True)
    in_order = sorted(timings, key=lambda pair: (pair[0].end_ms, pair[1].end_ms))

    posted: Receives = [[] for _ in schedule]
    to_post: list[list[Op]] = [[] for _ in schedule]
    for op, _ in in_order:
        posted[op.stage].append(to_post[op.stage])
        to_post[op.stage] = []
        receiver = receiver_of(op.stage, op.kind, job.stages)
        if receiver is not None:
            to_post[receiver].append(Op(op.kind, op.micro_batch))
    return posted
