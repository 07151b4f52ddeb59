import pytest
from hypothesis import given
from hypothesis import strategies as st

from freeride.agents import scheduler as policy
from freeride.agents.scheduler import State, Trainer
from freeride.bus.messages import Submit
from freeride.errors import FreeRideError

G = 2**30
DEVICES = ["GPU-a", "cpu:0"]


def make_scheduler():
    return policy.Scheduler([policy.Device("GPU-a", 80 * G), policy.Device("cpu:0")], host_total_bytes=64 * G)


def submit(scheduler, task_id, **options):
    scheduler.handle(policy.Submitted(task_id, Submit(task_id, [b"true"], b"/", {b"TOKEN": b"x"}, False, **options)))
    return scheduler.task(task_id)


def place(scheduler, gpu_free_bytes=80 * G):
    return [command.task.id for command in scheduler.handle(policy.MemorySeen(64 * G, {"GPU-a": gpu_free_bytes}))]


def test_higher_priority_goes_first_and_then_the_oldest():
    scheduler, order = make_scheduler(), []
    for name, priority in (("old", 0), ("new", 0), ("urgent", 1)):
        submit(scheduler, name, priority=priority)
    assert place(scheduler) == []
    assert "no device has one" in scheduler.reason(scheduler.task("old"))
    scheduler.handle(policy.TrainerSeen("GPU-a", Trainer.LENDING))
    for _ in range(3):
        order += place(scheduler)
        scheduler.handle(policy.Exited(order[-1], 0, None))
    assert order == ["urgent", "old", "new"]


def test_a_task_waits_for_memory_and_says_so():
    scheduler = make_scheduler()
    scheduler.handle(policy.TrainerSeen("GPU-a", Trainer.LENDING))
    task = submit(scheduler, "large", gpu_memory_bytes=30 * G)
    assert place(scheduler, 10 * G) == []
    assert scheduler.reason(task) == "waiting for GPU memory: 10.0G is free on GPU-a"
    assert place(scheduler, 40 * G) == ["large"]
    assert task.gated


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"device": "GPU-a", "gpu_memory_bytes": 81 * G}, "never fit"),
        ({"host_memory_bytes": 65 * G}, "never fit"),
        ({"device": "cpu:7"}, "does not serve"),
    ],
)
def test_what_can_never_run_is_refused(options, complaint):
    scheduler = make_scheduler()
    with pytest.raises(FreeRideError, match=complaint):
        submit(scheduler, "task", **options)
    assert not scheduler.tasks


@given(st.lists(st.tuples(st.sampled_from(["submit", "cancel", "trainer", "place", "exit"]), st.integers(0, 11))))
def test_one_task_a_device_and_every_task_ends(actions):
    scheduler, running = make_scheduler(), []
    for action, number in actions:
        if action == "submit":
            submit(scheduler, f"t{len(scheduler.tasks)}", priority=number % 2, device=[*DEVICES, None][number % 3])
        elif action == "cancel" and scheduler.tasks:
            scheduler.handle(policy.CancelRequested(f"t{number % len(scheduler.tasks)}"))
        elif action == "trainer":
            scheduler.handle(policy.TrainerSeen(DEVICES[number % 2], list(Trainer)[number % 3]))
        elif action == "exit" and running:
            scheduler.handle(policy.Exited(running.pop(number % len(running)), number % 2, None))
        elif action == "place":
            running += (started := place(scheduler))
            assert all(scheduler.devices[scheduler.task(each).device].trainer is Trainer.LENDING for each in started)
        assert len({scheduler.task(each).device for each in running}) == len(running)
    for device in DEVICES:
        scheduler.handle(policy.TrainerSeen(device, Trainer.LENDING))
    while running := running + place(scheduler):
        scheduler.handle(policy.Exited(running.pop(), 0, None))
    for task in scheduler.tasks.values():
        assert task.has_ended
        assert task.attempts == 1 or task.state is State.CANCELLED
        assert task.request.environment == {}
