"""When the scheduler has tasks swapped, and when a long wait's memory is lent."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from freeride.agents.memory_loans import MemoryLoans, Unused
from freeride.agents.policy import events
from freeride.agents.policy.long_waits import WAITS_KEPT, LongWaits
from freeride.agents.policy.memory import LEAST_BYTES
from freeride.agents.policy.model import Haste, Swap, Trainer, Usage
from freeride.store.records import Memory, State
from tests.agents.played_node import GPU, G, Node, S

pytestmark = pytest.mark.lane("untimed")
CONTEXT_BYTES, HEADROOM_BYTES = G // 2, 4 * G


class SwappingNode(Node):
    def __init__(self, **view):
        super().__init__(swaps=True)
        self.scheduler.devices[GPU].total_bytes = 80 * G
        self.look(is_guarded=True, **view)

    def runs(self, name, gib, **options):
        """A command, which declares its memory and takes all of it."""
        self.submit(name, gpu=gib, iterative=False, **options)
        return self.settle()

    def settle(self, seconds=1, **view):
        """Lets tasks take their memory and swaps end, until nothing changes. Returns those on the GPU."""
        self.look(seconds, **view)
        for _ in range(8):
            for task in self.scheduler.placed_tasks:
                self._advance(task)
            self.look(1)
        return [task.id for task in self.scheduler.placed_tasks if task.run.usage.swap is Swap.NONE]

    def _advance(self, task):
        size_bytes = task.declared_bytes(Memory.GPU) - CONTEXT_BYTES
        usage = self.usages.get(task.id, Usage(1, True))
        if usage.swap in (Swap.LEAVING, Swap.OUT):
            sizes = {"swap": Swap.OUT, "swappable_bytes": 0, "swapped_bytes": size_bytes}
        else:
            sizes = {"swap": Swap.NONE, "swappable_bytes": size_bytes * task.run.swaps, "swapped_bytes": 0}
        used_bytes = {Memory.GPU: CONTEXT_BYTES + size_bytes - sizes["swapped_bytes"]}
        self.usages[task.id] = dataclasses.replace(usage, used_bytes=used_bytes, **sizes)

    def grant(self, name, seconds):
        usage = self.usages[name]
        spent_ns = usage.granted_ns + seconds * S
        self.usages[name] = dataclasses.replace(usage, granted_ns=spent_ns, used_ns=spent_ns)


def test_a_task_is_swapped_while_the_trainer_is_large_or_gone():
    node = SwappingNode()
    assert node.runs("a", 30) == ["a"]
    assert node.settle(room_bytes=10 * G) == []
    assert node.reason("a") == "swapped out: the trainer has grown"
    assert node.settle(room_bytes=40 * G) == ["a"]

    assert node.settle(trainer=Trainer.ABSENT, is_guarded=False) == []
    assert node.settle(trainer=Trainer.LENDING, knows_trainer=False) == []
    assert node.settle(knows_trainer=True, is_guarded=True) == ["a"]
    assert not node.ended

    node.settle(trainer=Trainer.ABSENT)
    node.settle(600)
    assert node.ended == {"a": Haste.GRACE}
    assert node.usages["a"].swap is Swap.NONE  # so that it can answer its SIGTERM


@pytest.mark.parametrize("obstacle", ["no guard", "no host memory", "not even its context fits", "a function"])
def test_what_a_swap_cannot_save_is_evicted(obstacle):
    node = SwappingNode()
    node.submit("a", gpu=30, iterative=obstacle == "a function")
    node.host_room_bytes = (20 if obstacle == "no host memory" else 64) * G
    node.settle(is_guarded=obstacle != "no guard")
    node.settle(room_bytes=-HEADROOM_BYTES if obstacle == "not even its context fits" else 10 * G)
    assert node.ended == {"a": Haste.NOW}


@pytest.mark.parametrize(
    ("pinned_gib", "free_gib", "room_gib"), [(0, 100, 100), (20, 80, 100), (30, 5, 35), (30, -1, 0), (20, 5, 0)]
)
def test_what_a_task_has_pinned_is_a_part_of_the_room_for_its_swaps(pinned_gib, free_gib, room_gib):
    node = SwappingNode()
    node.runs("a", 30)
    node.usages["a"] = dataclasses.replace(node.usages["a"], pinned_bytes=pinned_gib * G)
    node.host_room_bytes = free_gib * G + LEAST_BYTES[Memory.HOST]
    node.settle()
    assert [task.run.swap_room_bytes for task in node.scheduler.placed_tasks] == [room_gib * G]


def test_a_swapped_task_keeps_its_context_in_the_headroom_of_a_guarded_trainer():
    node = SwappingNode()
    node.runs("usual", 15)
    assert node.runs("urgent", 15, priority=1) == ["usual", "urgent"]
    node.settle(room_bytes=2 * CONTEXT_BYTES - HEADROOM_BYTES)
    assert not node.ended
    node.settle(room_bytes=CONTEXT_BYTES - HEADROOM_BYTES)
    assert node.ended == {"usual": Haste.NOW}
    node.settle(is_guarded=False)
    assert node.ended == {"usual": Haste.NOW, "urgent": Haste.NOW}


def test_a_swapped_task_is_not_evicted_with_one_that_cannot_be_swapped():
    node = SwappingNode()
    node.runs("command", 15, priority=-1)
    node.submit("function", gpu=15)
    node.settle()
    node.settle(room_bytes=10 * G)
    assert node.ended == {"function": Haste.NOW}


def test_a_higher_priority_swaps_out_no_more_than_it_must_and_they_return_after_it():
    node = SwappingNode()
    node.runs("low", 15, priority=-1)
    node.runs("usual", 15)
    assert node.runs("urgent", 20, priority=1) == ["usual", "urgent"]
    assert node.reason("low") == "swapped out: it is the turn of task urgent"
    node.exits("urgent")
    assert node.settle() == ["low", "usual"] and not node.ended


def test_tasks_that_do_not_fit_together_take_turns():
    node = SwappingNode()
    node.runs("a", 30)
    assert node.runs("b", 30) == ["a"]
    order = ["a"]
    for _ in range(3):
        node.grant(order[-1], 100)
        assert node.settle() == order[-1:]
        node.grant(order[-1], 21)
        order += node.settle()
    assert order == ["a", "b", "a", "b"] and not node.ended


def test_a_swapped_task_keeps_no_other_off_the_gpu_and_then_takes_it_back():
    node = SwappingNode()
    node.runs("urgent", 30, priority=1)
    node.settle(room_bytes=20 * G)
    node.submit("function", gpu=15)
    assert node.settle() == ["function"]
    node.settle(room_bytes=40 * G)
    assert node.ended == {"function": Haste.GRACE}
    node.exits("function")
    assert node.settle() == ["urgent"]


@pytest.mark.parametrize("failure", ["reported", "stuck"])
def test_a_task_that_fails_to_swap_starts_again_without_and_uses_no_retry(failure):
    node = SwappingNode()
    node.runs("a", 30, retries=0)
    if failure == "reported":
        node.usages["a"] = dataclasses.replace(node.usages["a"], swap_failure="it shares GPU memory")
    else:
        node.look(room_bytes=10 * G)
        node.grant("a", 61)
    node.look(room_bytes=40 * G)
    assert node.ended == {"a": Haste.NOW}
    assert node.exits("a", -9) is State.QUEUED
    assert "not swapped again" in node.reason("a")
    assert node.settle() == ["a"] and not node.scheduler.tasks["a"].run.swaps


def test_only_a_task_that_can_be_swapped_gets_the_memory_of_a_long_wait():
    node = SwappingNode(room_bytes=3 * G)
    device = node.scheduler.devices[GPU]
    node.submit("function", gpu=25)
    assert node.runs("large", 25) == [] and "can never fit" in node.reason("function")
    assert node.reason("large") == (
        "waiting for GPU memory: it needs 25.0G, and the trainer leaves 3.0G on GPU-a; no wait has freed more so far"
    )
    assert node.runs("small", 2) == ["small"]

    assert node.settle(lendable_bytes=39 * G) == ["small"]
    assert "waiting for a long wait" in node.reason("large") and "can never fit" in node.reason("function")
    for _ in range(2):
        assert node.scheduler.wanted_loan_bytes(device) == 25 * G
        assert node.settle(lent_bytes=39 * G) == ["small", "large"]
        assert node.limit_gib("large") == 25 and node.scheduler.wanted_loan_bytes(device) == 0
        assert node.settle(lent_bytes=0) == ["small"]
        assert node.reason("large") == "swapped out: it fits only in the trainer's long waits"
    assert not node.ended


@pytest.mark.parametrize(("iterative", "state"), [(False, State.QUEUED), (True, State.FAILED)])
def test_a_command_that_runs_out_before_the_first_forecast_waits_for_a_loan(iterative, state):
    node = SwappingNode(room_bytes=3 * G)
    node.submit("a", iterative=iterative)
    assert node.look() == ["a"]
    assert node.exits("a", code=1, refused_gib=4) is state
    assert node.look() == []
    if state is State.QUEUED:
        assert node.look(lendable_bytes=39 * G, lent_bytes=39 * G) == ["a"] and node.limit_gib("a") == 42
        assert node.exits("a", code=1, refused_gib=43) is State.FAILED


def test_a_task_that_is_still_loading_when_the_loan_ends_is_held_and_keeps_its_limit():
    node = SwappingNode(room_bytes=3 * G, lendable_bytes=39 * G, lent_bytes=39 * G)
    node.submit("large", gpu=25, iterative=False)
    node.look(1)
    node.look(1, lent_bytes=0)
    assert node.usages["large"].swap is Swap.LEAVING and node.limit_gib("large") == 25


steps = st.one_of(
    st.tuples(st.just("submit"), st.integers(1, 35), st.integers(-1, 1)),
    st.tuples(st.just("room"), st.integers(3, 40), st.integers(0, 30)),
    st.tuples(st.sampled_from(["grant", "exit"]), st.integers(0, 3), st.just(0)),
)


@given(st.lists(steps, max_size=12))
def test_commands_are_never_killed_for_memory_and_never_hold_more_than_the_room(plan):
    node = SwappingNode()
    node.host_room_bytes = 1000 * G
    for number, (step, first, second) in enumerate(plan):
        running = [task.id for task in node.scheduler.placed_tasks if task.run.usage.swap is Swap.NONE]
        if step == "submit":
            node.submit(f"t{number}", gpu=first, priority=second, iterative=False)
        elif step == "room":
            node.look(1, room_bytes=first * G, lendable_bytes=30 * G, lent_bytes=second * G)
        elif running and step == "grant":
            node.grant(running[first % len(running)], 121)
        elif running:
            node.exits(running[first % len(running)])
        node.settle()
        assert Haste.NOW not in node.ended.values()
        for name in list(node.ended):
            node.exits(name, -15)
        resident = node.settle()
        used_bytes = sum(task.used_bytes(Memory.GPU) for task in node.scheduler.placed_tasks)
        assert used_bytes <= node.views[GPU].room_bytes + node.views[GPU].lent_bytes
        commands = node.scheduler.handle(events.Observed(node.now_ns + 9 * S, 1000 * G, node.views, node.usages))
        assert node.ended or not commands, f"it has not come to rest with {resident}"


def test_a_waits_forecast_follows_how_long_it_has_lasted():
    waits = LongWaits()
    for length_s in (0.5, 2, 2, 2, 20, 21, 19):
        waits.record(int(length_s * S))
    assert [waits.left_ns(waited_s * S) / S for waited_s in (0, 3, 20)] == [2, 16, 0]
    assert not waits.pays(0, 25 * G) and waits.pays(3 * S, 25 * G) and not waits.pays(3 * S, 60 * G)
    waits.record_swap(25 * G, 4 * S)
    assert not waits.pays(3 * S, 25 * G)


def test_among_short_waits_only_one_that_has_outlasted_them_is_taken_for_long():
    waits = LongWaits()
    for _ in range(3):
        for length_ns in [S // 20] * 100 + [20 * S]:
            waits.record(length_ns)
    assert not waits.pays(0, G) and not waits.pays(S // 20, G) and waits.pays(S // 10, G)
    assert waits.ever_pays()
    waits.record(20 * S)
    waits.record(20 * S)
    assert waits.pays(0, G)


def test_one_slow_swap_does_not_end_the_loans_for_good():
    """With no loan, no swap is timed again."""
    waits = LongWaits()
    waits.record_swap(25 * G, 10 * S)
    paid = []
    for _ in range(WAITS_KEPT + 1):
        waits.record(20 * S)
        paid.append(waits.pays(0, 25 * G))
    assert paid == [False] * WAITS_KEPT + [True]


def test_a_loan_ends_one_swap_ahead_of_the_forecast_or_with_the_wait(page):
    loans, fields = MemoryLoans(page), page.fields

    def wait(length_s, wanted_gib):
        """Returns the seconds at which memory was lent. The trainer releases its 39 GiB as soon as it is asked."""
        open_ns, lent = page.open(page.epoch, 0), []
        fields.cached_bytes, fields.cached_epoch = 39 * G, page.epoch
        for second in range(length_s):
            is_released = fields.cache_wanted_epoch == page.epoch
            fields.cached_bytes *= not is_released
            now_ns = open_ns + second * S + 1
            loans.look(now_ns, Unused(39 * G * is_released, now_ns), wanted_gib * G)
            lent += [second] * (loans.lent_bytes == 39 * G)
        page.close()
        fields.bubbles[fields.bubble_count - 1].close_ns = open_ns + length_s * S
        loans.look(open_ns + length_s * S, None, 0)
        assert loans.lent_bytes == 0
        return lent

    assert wait(20, 25) == wait(20, 25) == []
    assert loans.lendable_bytes == 39 * G
    assert wait(20, 0) == [] and fields.cache_wanted_epoch == 0
    assert wait(20, 25) == list(range(1, 17))
    assert wait(5, 25) == [1, 2, 3, 4]


def test_a_look_is_due_at_once_where_a_loan_begins_or_ends(page):
    loans = MemoryLoans(page)
    for _ in range(2):
        open_ns = page.open(page.epoch, 0)
        assert not loans.is_due(open_ns)
        page.close()
        page.fields.bubbles[page.fields.bubble_count - 1].close_ns = open_ns + 20 * S
        loans.look(open_ns, None, 25 * G)
    assert not loans.is_due(open_ns)

    open_ns, due = page.open(page.epoch, 0), []
    for tenths in range(1, 200):
        now_ns = open_ns + tenths * S // 10
        if loans.is_due(now_ns):
            due.append(tenths)
            loans.look(now_ns, Unused(39 * G, now_ns), 25 * G if tenths == 1 else 0)
    assert due == [1, 2, 3, 4, 5, 169, 170]
