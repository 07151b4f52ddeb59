"""The scheduler."""

import dataclasses
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from freeride.agents.policy import events, memory, run_limits
from freeride.agents.policy import scheduler as policy
from freeride.agents.policy.model import DeviceView, Haste, Trainer, Unused, Usage
from freeride.bus.switch import Switch
from freeride.store.records import Memory, Needs, State
from freeride.worker.checkpoints import CannotResume
from tests.agents.played_node import CORE, GPU, G, Node, S

pytestmark = pytest.mark.lane("untimed")


def test_higher_priority_goes_first_and_then_the_oldest():
    node, order = Node(), []
    for name, priority in (("old", 0), ("new", 0), ("urgent", 1)):
        node.submit(name, gpu=30, priority=priority)
    assert node.look(trainer=Trainer.ABSENT) == []
    assert "has no trainer" in node.reason("old")
    assert node.look(trainer=Trainer.LENDING, knows_trainer=False) == []
    assert "learning" in node.reason("urgent")
    for _ in range(3):
        order += node.look(knows_trainer=True)
        node.exits(order[-1])
    assert order == ["urgent", "old", "new"]


def test_tasks_that_fit_together_share_and_the_rest_are_told_why():
    node = Node()
    for name, gib in (("a", 20), ("huge", 50), ("b", 25), ("c", 15)):
        node.submit(name, gpu=gib)
    assert node.look() == ["a", "c"]
    assert node.reason("b") == "waiting for GPU memory: it needs 25.0G, and other tasks leave 5.0G"
    assert "can never fit in the 40.0G that the trainer leaves on GPU-a" in node.reason("huge")


def test_a_large_task_is_not_overtaken_for_ever():
    node = Node()
    node.submit("first", gpu=20)
    node.submit("large", gpu=30)
    node.look()
    node.look(seconds=1000)
    node.submit("small", gpu=5)
    assert node.look() == ["first"]
    node.exits("first")
    assert node.look() == ["large", "small"]


def test_a_task_that_declares_nothing_is_measured_alone():
    node = Node()
    node.submit("a")
    node.submit("b")
    assert (node.look(), node.limit_gib("a")) == (["a"], 40)
    node.works("a", 10)
    assert (node.look(), node.limit_gib("a"), node.limit_gib("b")) == (["a", "b"], 11, 29)
    assert node.exits("b", 1, refused_gib=35) is State.FAILED  # it would not have done much better alone


def test_a_task_that_was_crowded_out_comes_back_with_more_room():
    node = Node()
    node.submit("a", gpu=30)
    node.submit("b")
    node.look()
    assert node.exits("b", 1, refused_gib=12) is State.QUEUED
    assert node.look() == ["a"]
    node.exits("a")
    assert (node.look(), node.limit_gib("b")) == (["b"], 40)


def test_a_remembered_need_above_the_room_is_only_a_hint():
    node = Node()
    node.submit("sizes itself", remembered=Needs({Memory.GPU: 70 * G}))
    node.submit("other", gpu=1)
    assert node.look() == ["sizes itself"]


def test_preemption_evicts_no_more_than_it_must_and_uses_no_retry():
    node = Node()
    for name, gib in (("small", 5), ("large", 25), ("other", 5)):
        node.submit(name, gpu=gib, retries=0)
    node.look()
    node.submit("urgent", gpu=20, priority=1)
    node.look(), node.look()
    assert node.ended == {"large": Haste.GRACE}
    assert node.exits("large", 143) is State.QUEUED
    assert node.look() == ["small", "other", "urgent"]
    assert node.reason("large").startswith("evicted: preempted by task urgent; waiting")


def test_a_task_of_higher_priority_keeps_others_off_its_device_only_while_it_has_work():
    node = Node([CORE, GPU])
    node.submit("server", priority=1, device=CORE)
    node.submit("batch", device=CORE)
    node.look()
    for granted_s, used_s, placed in ((1, 1, ["server"]), (2, 2, ["server"]), (3, 2, ["server", "batch"])):
        node.usages["server"] = Usage(1, True, granted_ns=granted_s * S, used_ns=used_s * S)
        assert node.look() == placed


def test_with_lend_unused_a_task_outlasts_its_trainer_but_no_stranger():
    node = Node(max_slowdown=0.01)
    node.submit("a", gpu=1)
    node.look()
    assert (node.look(trainer=Trainer.ABSENT, unused=Unused.NOT_YET), node.ended) == (["a"], {})
    for number in range(20):  # with no trainer to slow, starts are not rationed
        node.submit(str(number), gpu=1)
        assert node.look(seconds=0, unused=Unused.YES) == ["a", str(number)]
        node.exits(str(number))
    node.look(unused=Unused.TAKEN)
    assert node.ended == {"a": Haste.NOW}


def test_a_growing_trainer_evicts_at_once_and_one_that_ends_evicts_the_rest():
    node = Node()
    for name, gib in (("small", 4), ("large", 20)):
        node.submit(name, gpu=gib)
        node.look(), node.works(name, gib)
    node.look(room_bytes=10 * G)
    assert node.ended == {"large": Haste.NOW}
    assert node.exits("large", -9) is State.QUEUED
    assert (node.look(trainer=Trainer.DETACHED), node.ended) == (["small"], {})
    node.look(trainer=Trainer.ABSENT)
    assert node.ended == {"small": Haste.GRACE}


def test_placement_follows_the_bubbles_each_task_would_get():
    node = Node([GPU, "GPU-b"])
    node.views = {
        each: DeviceView(Trainer.LENDING, 40 * G, True, share) for each, share in ((GPU, 0.15), ("GPU-b", 0.4))
    }
    for name in "abc":
        node.submit(name, gpu=1)
    node.look()
    assert [[task.id for task in device.tasks] for device in node.scheduler.devices.values()] == [["c"], ["a", "b"]]


def test_starts_on_a_gpu_are_rationed_by_the_budget():
    node = Node(max_slowdown=0.01)
    for number in range(100):
        node.submit(str(number), gpu=1)
    for _ in range(180):
        for name in node.look(seconds=1):
            node.exits(name)
    done = sum(task.record.has_ended for task in node.scheduler.tasks.values())
    assert done == policy.STARTS_AT_ONCE + int(179 * 0.01 * S / policy.START_COST_NS)


@pytest.mark.parametrize(("retries", "code", "attempts"), [(None, 1, 1), (None, -9, 4), (2, 1, 3), (0, -9, 1)])
def test_retries_are_bounded(retries, code, attempts):
    node = Node()
    node.submit("a", retries=retries)
    while node.look():
        state = node.exits("a", code)
    assert (state, node.scheduler.tasks["a"].record.attempts) == (State.FAILED, attempts)


def test_a_function_that_exits_with_0_when_it_is_evicted_is_not_done():
    node = Node()
    node.submit("a")
    node.look()
    node.look(trainer=Trainer.ABSENT)
    assert node.exits("a", 0) is State.QUEUED


def test_a_function_that_has_dropped_its_checkpoint_is_queued_again_and_uses_no_retry():
    node = Node()
    node.submit("a", retries=0)
    node.look()
    record = run_limits.outcome(node.scheduler.tasks["a"], os.EX_TEMPFAIL, str(CannotResume("other items")))
    assert (record.state, record.failures) == (State.QUEUED, 0)
    assert node.exits("a", os.EX_TEMPFAIL) is State.FAILED


def test_only_the_last_ended_tasks_stay_in_memory(monkeypatch):
    monkeypatch.setattr(policy, "ENDED_TASKS_KEPT", 3)
    node = Node()
    for name in "abcdef":
        node.submit(name)
        node.exits(*node.look())
    assert list(node.scheduler.tasks) == ["d", "e", "f"]


ACTIONS = ["submit", "submit", "look", "look", "cancel", "trainer", "room", "works", "overruns", "exit", "switch"]


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 1000)), min_size=20, max_size=80))
def test_no_slot_has_two_owners_no_memory_is_promised_twice_and_every_task_ends(actions):
    node = Node([GPU, CORE], max_slowdown=0.01)
    tasks = node.scheduler.tasks
    for action, number in actions:
        placed = node.scheduler.placed_tasks
        chosen = placed[number % len(placed)].id if placed else None
        if action == "submit":
            options = {"priority": number % 3, "device": [GPU, CORE, None, None][number % 4]}
            after = [f"t{number % len(tasks)}"] if tasks and number % 5 == 0 else []
            node.submit(f"t{len(tasks)}", number % 7 * 6, number % 11 * 5, after=after, **options)
        elif action == "look":
            node.look(seconds=number)
            for task in set(node.scheduler.placed_tasks) - set(placed):
                device = task.run.device
                assert (device.view.trainer, node.switch) == (Trainer.LENDING, Switch.ON)
                assert all(tasks[each].record.state is State.DONE for each in task.record.request.after)
                assert sum(each.declared_bytes(Memory.HOST) for each in node.scheduler.placed_tasks) <= 64 * G
                limits = [each.run.limit_bytes.get(Memory.GPU, 0) for each in device.tasks]
                assert sum(limits) <= (device.view.room_bytes or 0) + len(limits)
        elif action == "trainer":
            node.views[GPU] = dataclasses.replace(node.views[GPU], trainer=list(Trainer)[number % 4])
        elif action == "room":
            node.views[GPU] = dataclasses.replace(node.views[GPU], room_bytes=number % 41 * G)
        elif action == "switch":
            node.switch = [*Switch, Switch.ON][number % 4]
        elif chosen and action == "cancel":
            node.handle(events.CancelRequested(chosen))
        elif chosen and action == "works":
            most_bytes = tasks[chosen].run.limit_bytes.get(Memory.GPU, 0)
            node.usages[chosen] = Usage(1, True, number, None, number * S, used_bytes={Memory.GPU: most_bytes // 2})
        elif chosen and action == "overruns":
            node.usages[chosen] = Usage(1, True, gpu_overrun_ns=S)
        elif chosen:
            node.exits(chosen, [0, 1, -9][number % 3])
        for device in node.scheduler.devices.values():
            assert len({task.run.owner for task in device.tasks}) == len(device.tasks) <= 4
        assert len(set(node.scheduler.placed_tasks)) == len(node.scheduler.placed_tasks)
    node.switch = Switch.ON
    for _ in range(4 * len(tasks)):
        for name in node.look(trainer=Trainer.LENDING, room_bytes=40 * G):
            node.exits(name, -9)
    assert all(task.record.has_ended for task in tasks.values())


def learn(samples, **fixed):
    trainer = memory.TrainerMemory()
    for number, (used_gib, side_gib) in enumerate(samples):
        fields = {"reserved_bytes": 0, "peak_reserved_bytes": 0, "has_lent": True, "iterations": number} | fixed
        trainer.observe(memory.GpuSample(number * S // 4, used_gib * G, side_gib * G, **fields))
    return trainer.peak_bytes / G, trainer.is_learned


def test_the_trainers_peak_is_learned_and_no_task_is_mistaken_for_it():
    steady = [(30, 0)] * 8
    assert learn([(10, 0), (35, 0), (35, 0), *steady]) == (35, True)
    assert learn([(gib, 0) for gib in range(10, 30)]) == (29, False)
    assert learn(steady, iterations=1) == (30, False)
    assert learn(steady, reserved_bytes=29 * G, peak_reserved_bytes=33 * G) == (34, True)
    assert learn([*steady, (50, 0), (50, 20), (50, 0), (50, 0), (50, 0), *steady]) == (30, True)
