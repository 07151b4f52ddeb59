import pytest

from freeride.agents.policy import lending
from freeride.agents.policy.lending import (
    BubbleSeen,
    Grant,
    LookAgain,
    PreemptionsMeasured,
    SetLongest,
    SetRunQueue,
    SetSafetyMargin,
)

pytestmark = pytest.mark.lane("untimed")
MS, US = 10**6, 10**3


@pytest.fixture
def policy():
    made = lending.Lending(is_core=False)
    made.handle(lending.TrainerChanged(lends=True))
    assert made.handle(lending.TaskAdded(1, gated=True))[-1] == SetRunQueue((1,))
    first = made.handle(BubbleSeen(1, 0, 40 * MS, MS))
    assert first == [SetLongest(40 * MS), Grant(1, 0), LookAgain(45 * MS)]
    return made


def test_a_forecast_bubble_needs_no_grant(policy):
    assert policy.handle(BubbleSeen(3, 100 * MS, 10 * MS, 101 * MS)) == [LookAgain(114 * MS)]


def test_an_overdue_wait_is_lent_in_leases_that_grow(policy):
    assert policy.handle(BubbleSeen(1, 0, 40 * MS, 48 * MS)) == [Grant(1, 60 * MS), LookAgain(54 * MS)]
    assert policy.handle(BubbleSeen(1, 0, 40 * MS, 9000 * MS))[0] == Grant(1, 9100 * MS)


def test_an_erratic_wait_is_lent_on_with_no_gap_if_every_task_stops_at_once(policy):
    seen = BubbleSeen(3, 100 * MS, 10 * MS, 107 * MS, erratic_after_ns=6 * MS)
    assert policy.handle(seen) == [Grant(3, 117 * MS), LookAgain(112 * MS)]
    policy.handle(lending.TaskAdded(2, gated=False))
    assert policy.handle(seen) == [Grant(3, 0), LookAgain(114 * MS)]


def test_a_transfer_after_the_forecast_is_not_taken_for_an_overdue_wait(policy):
    assert policy.handle(BubbleSeen(3, 100 * MS, 10 * MS, 130 * MS, transfer_ns=50 * MS)) == [LookAgain(164 * MS)]


def test_under_mps_the_margin_covers_only_the_usual_preemption(policy):
    preemptions_ns = (250 * US,) * 70 + (2000 * US,) * 30
    assert policy.handle(PreemptionsMeasured(1, preemptions_ns, shares_mps=True)) == [SetSafetyMargin(1, 375 * US)]


def test_a_dead_trainers_bubble_is_not_lent_again(policy):
    assert policy.handle(lending.TrainerChanged(lends=False)) == [SetRunQueue(())]
    assert policy.handle(BubbleSeen(1, 0, 40 * MS, 500 * MS)) == []


@pytest.mark.parametrize(
    ("preemptions_us", "margin_us"),
    [
        ([10] * 100, 200),
        ([100] * 80 + [350] * 20, 350),
        ([250] * 99 + [9000], 250),
        ([250] * 97 + [1000] * 3, 600),
        ([900_000] * 100, 20_000),
    ],
)
def test_the_margin_follows_the_preemptions(policy, preemptions_us, margin_us):
    assert policy.handle(PreemptionsMeasured(1, tuple(us * US for us in preemptions_us))) == [
        SetSafetyMargin(1, margin_us * US)
    ]


def test_tasks_take_turns_within_a_priority_and_one_that_leaves_goes_first(policy):
    assert policy.handle(lending.TaskAdded(2))[1:] == [SetRunQueue((1, 2))]
    assert policy.handle(lending.TimeUsed({1: 10 * MS})) == []
    assert policy.handle(lending.TimeUsed({1: 9000 * MS})) == [SetRunQueue((2, 1))]
    assert policy.handle(lending.TimeUsed({2: 600 * MS})) == [SetRunQueue((1, 2))]  # it could not save up nine seconds
    assert policy.handle(lending.TaskAdded(3, priority=1))[1:] == [SetRunQueue((3, 1, 2))]
    assert policy.handle(lending.TimeUsed({3: 9000 * MS})) == []
    assert policy.handle(lending.TaskLeaving(2)) == [SetRunQueue((2, 3, 1))]
