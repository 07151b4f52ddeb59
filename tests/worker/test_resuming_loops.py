"""A task that is stopped in or between loops of any shape must end as if it had not been."""

import os
from pathlib import Path

import pytest

from freeride import Client
from tests.attempts import files_in, log
from tests.helpers import cli
from tests.worker.stopping import TASK, define, points_after_stopping_at, stop_at

pytestmark = pytest.mark.lane("untimed")

EPOCHS = """
    random.seed(0)
    ctx.state(model=(model := {"weight": 1.0}))
    save("initial", model)
    for epoch in OUTER:
        rows = random.sample(range(100), 3)
        for number, row in ctx.steps(enumerate(rows)):
            model["weight"] += row * random.random()
            at("step", epoch, number)
        at("end", epoch)
        model["weight"] /= 2
        save(epoch, model)
"""


@pytest.mark.parametrize(
    ("outer", "point", "rest"),
    [
        ("range(4)", "step 0 1", ["step 0 2", "end 0"]),
        ("range(4)", "step 2 1", ["end 0", "end 1", "step 2 2", "end 2"]),
        ("range(4)", "end 1", ["end 0", "end 1", "step 2 0"]),
        ("ctx.steps(range(4))", "step 2 1", ["step 2 2", "end 2"]),
        ("ctx.steps(range(4))", "end 1", ["step 2 0"]),
    ],
)
def test_code_between_loops_sees_the_state_that_it_first_saw_and_no_step_runs_twice(outer, point, rest):
    define(EPOCHS.replace("OUTER", outer))
    assert points_after_stopping_at(point)[: len(rest)] == rest


def test_nested_loops_keep_only_a_few_states_on_the_disk():
    define(EPOCHS.replace("OUTER", "ctx.steps(range(40))"))
    stop_at("step 38 1", "SIGKILL")
    assert len(os.listdir("task/checkpoint")) < 10


def test_with_no_room_for_the_states_between_loops_an_earlier_checkpoint_is_used():
    define("\n    freeride.worker.saving.MOST_KEPT_BYTES = 0" + EPOCHS.replace("OUTER", "range(4)"))
    assert points_after_stopping_at("step 3 1")[:2] == ["end 0", "step 1 1"]
    assert "outer loop" in log()


@pytest.mark.parametrize(
    "loop",
    [
        "for row in ctx.steps(range(5)):\n\tif row == 2: break\nelse:\n\tsave('else', 1)",
        "try:\n\tfor row in ctx.steps(range(5)): 1 / (2 - row)\n\tsave('no error', 1)\nexcept Exception: pass",
        "def find():\n\tfor row in ctx.steps(range(5)):\n\t\tif row == 2: return row\nsave('found', find())",
        "for a, b in zip(ctx.steps(range(5)), ctx.steps('abcde')): lines.write([a, b])",
        "for row in ctx.steps(range(5)): loss = 1 / (row + 1)\nsave('loss', loss)",
        "losses = []\nfor row in ctx.steps(range(5)): losses.append(row)\nsave('loss', losses[-1])",
    ],
    ids=["else", "exception", "return", "zip", "unset variable", "empty list"],
)
def test_a_loop_that_a_resume_cannot_pass_over_is_run_again(loop):
    second = "\nfor row in ctx.steps(range(5)): lines.write(row); at('second', row)"
    define("\nlines = ctx.output('out/lines')\n" + loop.replace("\t", "    ") + second)
    points_after_stopping_at("second 3")


@pytest.mark.parametrize("point", ["step 0 3", "end 0", "step 1 2", "step 1 3", "end 1"])
@pytest.mark.parametrize("outer", ["range(2)", "ctx.steps(range(2))"])
def test_a_variable_that_the_last_step_sets_is_there_after_the_loop(outer, point):
    define(f"""
        ctx.state()
        for epoch in {outer}:
            loss = None
            for row in ctx.steps(range(4)):
                loss = epoch + row
                at("step", epoch, row)
            at("end", epoch)
            save(epoch, loss)
    """)
    points_after_stopping_at(point)


def test_an_iterable_that_keeps_its_place_is_asked_again_for_what_it_left_undone():
    """The image tasks try a broken file again in this way, and fail after their loop if it still is."""
    define("""
        class Remaining:
            done, broken = (), ()
            def state_dict(self): return {"done": self.done}
            def load_state_dict(self, state): self.done = state["done"]
            def __iter__(self):
                self.broken = ("b",)
                for name in sorted({"a", "c"} - set(self.done)):
                    self.done += (name,)
                    yield name
        ctx.state(remaining=(remaining := Remaining()))
        for name in ctx.steps(remaining):
            pass
        at("end")
        save("broken", remaining.broken)
    """)
    points_after_stopping_at("end")


def test_a_loop_before_any_state_is_named_is_run_again():
    define("""
        total = sum(ctx.steps(range(10)))
        lines = ctx.output("out/lines")
        for row in ctx.steps(range(5)):
            lines.write(row / (1 + total))
            at(row)
    """)
    assert points_after_stopping_at(2) == ["3", "4"]


def test_two_coroutines_that_take_steps_are_not_taken_for_nested_loops():
    source = """
        async def count(lines, name, pause_s):
            async for row in ctx.steps(range(6)):
                await asyncio.sleep(pause_s)
                lines.write(row)
                at(name, row)
        await asyncio.gather(count(ctx.output("out/a"), "a", 0.01), count(ctx.output("out/b"), "b", 0))
    """
    define(source, "async def")
    points_after_stopping_at("b 2", "a 4")


def test_run_resume_starts_a_task_again_that_has_dropped_its_checkpoint():
    define("""
        ctx.output("out/lines")
        rows = []
        for row in ctx.steps(range(5)):
            rows.append(row)
        at("end")
        save("last", rows[-1])
    """)
    task_id = Client().submit(TASK, retries=0)
    Path("SIGTERM at end").touch()
    assert cli("run", "--device=cpu", "--resume", task_id).returncode == 1
    again = cli("run", "--device=cpu", "--resume", task_id)
    assert (again.returncode, "cannot resume" in again.stderr, files_in("out")["last"]) == (0, True, b"4")
