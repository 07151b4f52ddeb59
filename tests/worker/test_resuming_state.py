"""What a resume restores, and what it does when its input or its checkpoint is no longer the same."""

import os
from pathlib import Path

import pytest

from tests.attempts import files_in, finish, log
from tests.worker.stopping import TASK, define, points_after_stopping_at, stop_at, undisturbed

pytestmark = pytest.mark.lane("untimed")


def test_variables_that_name_a_part_of_the_state_see_it_restored():
    define("""
        Best = dataclasses.make_dataclass("Best", ["rows"])
        globals()["Best"], Best.__module__ = Best, __name__
        first = np.zeros(2)
        weights, losses, seen, best = np.zeros(2), [], collections.Counter(), Best([])
        recent, noise, dice = collections.deque(maxlen=2), np.random.default_rng(0), random.Random(0)
        state = {"model": {"layers": [(weights, 1)]}, "losses": losses, "seen": seen, "best": best, "recent": recent}
        state |= {"noise": noise, "dice": dice, "rebound": first, "a": (a := [1]), "b": (b := [2]), "same": weights}
        ctx.state(state=state)
        for row in ctx.steps(range(7)):
            weights += noise.random(2) + dice.random()
            losses.append(row), seen.update("ab"), best.rows.append(row), recent.append(row), a.append(row)
            state["rebound"], state["same"] = state["rebound"] + 1, weights * 2
            state["a"], state["b"] = state["b"], state["a"]
            at(row)
        save("variables", [weights, losses, seen, best, recent, first, a, b])
        save("state", {name: value for name, value in state.items() if name not in ("noise", "dice")})
    """)
    assert points_after_stopping_at(2, 3) == ["4", "5", "6"]


def test_an_iterable_that_changes_the_state_as_it_ends_is_saved_after_that():
    define("""
        ctx.state(passes=(passes := []))
        class Rows:
            place = 0
            def state_dict(self): return {"place": self.place}
            def load_state_dict(self, state): self.place = state["place"]
            def __iter__(self):
                while self.place < 4:
                    self.place += 1
                    yield self.place
                self.place = 0
        ctx.state(rows=(rows := Rows()))
        for epoch in range(2):
            for row in ctx.steps(rows):
                passes.append(row)
                at("step", epoch, row)
            save(epoch, rows.place)
    """)
    points_after_stopping_at("step 1 1")


def test_a_list_in_the_state_is_passed_over_like_any_other():
    define("""
        ctx.state(queue=(queue := [1]))
        for row in ctx.steps(queue):
            queue += [2 * row, 2 * row + 1] if row < 4 else []
            at(row)
        save("queue", queue)
    """)
    assert points_after_stopping_at(3) == ["4", "5", "6", "7"]


def test_an_unseeded_shuffle_is_the_same_after_a_resume():
    define("""
        lines = ctx.output("out/lines")
        for number, row in ctx.steps(enumerate(random.sample(range(30), 30))):
            lines.write(row)
            at(number)
    """)
    stop_at(15)
    finish(TASK)
    assert sorted(map(int, Path("out/lines").read_text().split())) == list(range(30))
    assert len(Path("points").read_text().split()) == 30


@pytest.mark.parametrize("items", ["open('in.txt')", "open('in.txt').readlines()", "enumerate(open('in.txt'))"])
def test_an_input_that_has_changed_but_not_in_length_is_read_again(items):
    define(f"""
        lines = ctx.output("out/lines")
        for row in ctx.steps({items}):
            lines.write(row)
            at(row[-2] if isinstance(row, str) else row[1][0])
    """)
    Path("in.txt").write_text("x\nb\nc\nd\n")
    expected = undisturbed()
    Path("in.txt").write_text("a\nb\nc\nd\n")
    stop_at("c")
    Path("in.txt").write_text("x\nb\nc\nd\n")
    finish(TASK)
    assert files_in("out") == expected


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("state-*", lambda data: data[:40_000] + bytes(512) + data[40_512:]),
        ("state-*", lambda data: data[: len(data) // 2]),
        ("state-*", None),
        ("checkpoint.json", lambda data: data[:30]),
        ("checkpoint.json", lambda data: data.replace(b'"done": 3', b'"done": "3"')),
    ],
    ids=["zeroed", "truncated", "removed", "header cut", "header mistyped"],
)
def test_a_damaged_checkpoint_is_named_and_not_used(name, damage):
    define("""
        ctx.state(state=(state := {"weights": np.ones(10_000)}))
        for row in ctx.steps(range(6)):
            state["weights"] += row
            at(row)
        save("sum", state["weights"].sum())
    """)
    expected = undisturbed()
    stop_at(2)
    path = max(Path("task/checkpoint").glob(name), key=os.path.getsize)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    finish(TASK)
    assert files_in("out") == expected
    assert path.name in log() and "starts over" in log()
