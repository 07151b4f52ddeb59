"""The host memory that swaps hold is the tasks', and what is only pinned ahead gives way to a task that needs it."""

import dataclasses

import pytest

from freeride.agents.policy import events
from freeride.agents.policy.model import Haste, Swap
from freeride.bus.switch import Switch
from freeride.store.records import Memory, State
from tests.agents.played_node import G
from tests.agents.test_swapping import SwappingNode

pytestmark = pytest.mark.lane("untimed")


class PinningNode(SwappingNode):
    """The trainer leaves 64 GiB of the host, and a task has pinned nearly 30 of them."""

    def __init__(self):
        self.left_bytes, self.has_bubbles = 64 * G, True
        super().__init__()
        self.runs("first", 30)
        assert self.pinned_gib() == 29.5

    def pinned_gib(self):
        return self.usages["first"].pinned_bytes / G

    def look(self, seconds=100, **view):
        held_bytes = sum(max(usage.pinned_bytes, usage.swapped_bytes) for usage in self.usages.values())
        self.host_room_bytes = self.left_bytes - held_bytes
        return super().look(seconds, **view)

    def _advance(self, task):
        super()._advance(task)
        usage = self.usages[task.id]
        if usage.swap is Swap.NONE and self.has_bubbles:
            pinned_bytes = min(usage.swappable_bytes, task.run.swap_room_bytes // 2)
            self.usages[task.id] = dataclasses.replace(usage, pinned_bytes=pinned_bytes)


@pytest.mark.parametrize("priority", [0, 1])
def test_pinned_memory_gives_way_to_a_queued_task_and_is_pinned_again_after_it(priority):
    node = PinningNode()
    node.has_bubbles = False
    node.submit("large", gpu=2, host=50, priority=priority)
    assert node.settle() == ["first"]
    assert node.reason("large") == "waiting for host memory: it needs 50.0G, and other tasks leave 34.4G"
    node.has_bubbles = True
    assert node.settle() == ["first", "large"]
    node.exits("large")
    node.settle()
    assert node.pinned_gib() == 29.5 and not node.ended


@pytest.mark.parametrize(("priority", "ended"), [(0, {}), (1, {"first": Haste.GRACE})])
def test_a_higher_priority_waits_only_so_long_for_a_task_that_gets_no_bubble_to_unpin_in(priority, ended):
    node = PinningNode()
    node.has_bubbles = False
    node.submit("large", gpu=2, host=50, priority=priority)
    node.settle()
    node.settle(500)
    assert not node.ended
    node.settle(100)
    assert node.ended == ended


def test_time_that_it_waited_for_something_else_does_not_count_against_that():
    node = PinningNode()
    node.has_bubbles, node.left_bytes = False, 45 * G
    node.look()
    node.submit("large", gpu=2, host=50, priority=1)
    node.settle(1000)
    node.left_bytes = 64 * G
    node.settle()
    assert "other tasks leave" in node.reason("large") and not node.ended


@pytest.mark.parametrize("obstacle", ["too large for the host", "too large for the GPU", "lower priority", "paused"])
def test_nothing_is_unpinned_for_a_task_that_could_not_start_anyway(obstacle):
    node = PinningNode()
    node.switch = Switch.PAUSED if obstacle == "paused" else Switch.ON
    gpu_gib, host_gib = 41 if "GPU" in obstacle else 2, 65 if "host" in obstacle else 50
    node.submit("large", gpu=gpu_gib, host=host_gib, priority=-(obstacle == "lower priority"))
    assert node.settle() == ["first"]
    assert node.pinned_gib() == 29.5


def test_a_swapped_task_is_evicted_for_a_higher_priority_that_needs_its_host_memory():
    node = PinningNode()
    assert node.settle(room_bytes=10 * G) == []
    node.submit("usual", gpu=2, host=50)
    node.settle()
    assert "other tasks leave" in node.reason("usual") and not node.ended
    node.submit("urgent", gpu=2, host=50, priority=1)
    node.settle()
    assert node.ended == {"first": Haste.GRACE}


def test_a_task_that_runs_out_of_host_memory_beside_pinned_memory_is_queued_again():
    node = PinningNode()
    node.submit("growing", gpu=2)
    node.settle()
    usage = dataclasses.replace(node.usages.pop("growing"), refused_bytes={Memory.HOST: 35 * G})
    node.handle(events.Exited("growing", usage, 1, "it failed"))
    assert node.scheduler.tasks["growing"].record.state is State.QUEUED


def test_when_the_trainer_takes_the_hosts_memory_no_more_tasks_go_than_must():
    node = PinningNode()
    node.submit("second", gpu=2)
    node.settle()
    node.usages["second"] = dataclasses.replace(node.usages["second"], used_bytes={Memory.HOST: 2 * G})
    node.left_bytes = 20 * G
    node.look()
    assert node.ended == {"first": Haste.NOW}


def test_a_report_counts_it_as_left_by_the_trainer():
    assert PinningNode().scheduler.host_room_bytes == 64 * G
