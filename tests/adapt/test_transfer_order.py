"""The calls that an adapted iteration makes, replayed under NCCL's rules at their strictest.

There, all that a rank does is one queue. A send or a receive is not buffered: it stays at the head of that queue until
the matching call is at the head of the peer's. Whatever else NCCL may overlap only lets more happen.
"""

from collections import Counter, deque

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from freeride.adapt.policy import Plan
from freeride.adapt.transfers import OwnTransport, PlannedTransfers
from freeride.schedule import planner, transfer_order
from freeride.schedule.greedy import greedy
from freeride.schedule.model import Job
from freeride.schedule.schedules import one_f_one_b
from tests.schedule.test_planner import jobs

pytestmark = pytest.mark.lane("untimed")


class Recorder:
    """One rank's calls. A tensor holds the micro-batch that it is from, or meant for."""

    def __init__(self, plan, pipeline, stage):
        self.calls = deque()
        own = OwnTransport(lambda op: [torch.tensor(op.micro_batch)], self._poster("send"), self._poster("receive"))
        transfers = PlannedTransfers(plan, pipeline, stage, own, self)
        for op in plan.schedule[stage]:
            transfers.before()
            self.calls.append(("collective", stage, op))  # as under tensor parallelism or FSDP
            transfers.after([torch.tensor(op.micro_batch)])

    def _poster(self, name):
        def post(tensors, peer):
            self.calls.append((name, peer, int(tensors[0])))
            return []

        return post

    def send(self, tensor, peer):
        self.calls.append(("delegated send", peer, int(tensor)))

    def receive(self, tensor, peer, _wait_name):
        self.calls.append(("delegated receive", peer, int(tensor)))


def stuck_ranks(plan):
    """Of two replicas, whose ranks for stage s are 2s and 2s + 1."""
    stages = len(plan.schedule)
    queues = [Recorder(plan, range(rank % 2, 2 * stages, 2), rank // 2).calls for rank in range(2 * stages)]
    under_way = Counter()

    def advance(rank):
        name, peer, item = head = queues[rank][0]
        if name == "delegated send":
            under_way[rank, peer, item] += 1
        elif name == "delegated receive":
            if not under_way[peer, rank, item]:
                return False
        else:
            partner = rank ^ 1 if name == "collective" else peer
            match = {"collective": head, "send": ("receive", rank, item), "receive": ("send", rank, item)}[name]
            if not queues[partner] or queues[partner][0] != match:
                return False
            queues[partner].popleft()
        queues[rank].popleft()
        return True

    while sum(advance(rank) for rank in range(2 * stages) if queues[rank]):
        pass
    return [rank for rank, calls in enumerate(queues) if calls]


def plan_with(schedule, receives, delegated):
    return Plan(1, 1, schedule, [], 0.0, receives, delegated)


@settings(max_examples=60)
@given(jobs(), st.sets(st.integers(0, 7)))
def test_no_plan_deadlocks_whichever_links_of_whichever_replica_are_delegated(job, delegated):
    for schedule in (greedy(job, "BFW"), greedy(job, "FBW"), one_f_one_b(job, sorted(job.caps, reverse=True))):
        uncapped = Job(**vars(job) | {"max_in_flight": None})
        assert stuck_ranks(plan_with(schedule, transfer_order.receives(uncapped, schedule), delegated)) == []


def test_receiving_just_before_each_op_would_deadlock():
    job = Job(12, *[(10,) * 4] * 3, (0, 0, 60), max_in_flight=(8,) * 4)
    for schedule in (planner.plan(job), one_f_one_b(job, planner.plan_warm_ups(job))):
        just_before = [[[op] for op in ops] for ops in schedule]
        assert stuck_ranks(plan_with(schedule, just_before, [4, 5])) != []
        assert stuck_ranks(plan_with(schedule, transfer_order.receives(job, schedule), [4, 5])) == []
