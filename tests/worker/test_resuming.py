"""Tasks that are stopped at a telling point by a real signal, and must end as if they had not been."""

import csv
import os
import shutil
import signal
import textwrap
from pathlib import Path

import pytest

from freeride import Client
from tests.attempts import attempt, files_in, finish, log, start
from tests.helpers import cli, eventually, task_status, trainer

pytestmark = pytest.mark.lane("untimed")

EVICTED = 128 + signal.SIGTERM
PREAMBLE = '''
import asyncio, collections, csv, dataclasses, itertools, os, random, signal, sys, time
from pathlib import Path
import numpy as np
import freeride

def at(*point):
    """Notes that the task got here, and stops it if the test has asked for that."""
    name = " ".join(map(str, point))
    with open("points", "a") as points:
        print(name, file=points)
    for signal_name in ("SIGTERM", "SIGKILL"):
        if Path(f"{signal_name} at {name}").exists():
            os.remove(f"{signal_name} at {name}")
            signal.raise_signal(signal.Signals[signal_name])

def save(name, value):
    Path("out", str(name)).write_text(repr(value))
'''
TASK = "job.py:job"


def define(body, kind="def"):
    Path("out").mkdir(exist_ok=True)
    body = textwrap.indent(textwrap.dedent(body), "    ")
    Path("job.py").write_text(f"{PREAMBLE}\n@freeride.task\n{kind} job(ctx):{body}")


def stop_at(point, signal_name="SIGTERM"):
    Path(f"{signal_name} at {point}").touch()
    assert attempt(TASK) == (EVICTED if signal_name == "SIGTERM" else -signal.SIGKILL), log()
    assert not Path(f"{signal_name} at {point}").exists()


def undisturbed():
    finish(TASK, folder="undisturbed")
    expected = files_in("out")
    shutil.rmtree("out"), os.mkdir("out"), Path("points").unlink(missing_ok=True)
    return expected


def points_after_stopping_at(*points, signal_name="SIGTERM"):
    """Checks the files, and returns the points that the last attempts passed."""
    expected = undisturbed()
    for point in points:
        stop_at(point, signal_name)
    Path("points").write_text("")
    finish(TASK)
    assert files_in("out") == expected
    return Path("points").read_text().splitlines()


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


HANDLERS = {
    "exit": "signal.signal(signal.SIGTERM, lambda *_: at('handler') or sys.exit(0))",
    "flag": "signal.signal(signal.SIGTERM, lambda *_: at('handler') or stop.append(1))",
    "chained": "old = signal.signal(signal.SIGTERM, lambda *given: at('handler') or old(*given))",
    "loop": "asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: at('handler') or stop.append(1))",
}


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize("handler", HANDLERS)
def test_a_tasks_own_handler_runs_and_does_not_make_it_done(handler, is_saved):
    source = f"""
        stop, rows = [], []
        {HANDLERS[handler]}
        {"ctx.state(rows=rows)" * is_saved}
        await asyncio.sleep(at("start") or 0)
        async for row in ctx.steps(range(6)):
            if stop:
                break
            rows.append(row)
            at(row)
        save("rows", rows)
    """
    define(source, "async def")
    expected = undisturbed()
    stop_at("start"), stop_at(2)
    finish(TASK)
    assert files_in("out") == expected
    points = Path("points").read_text().split()
    assert (points.count("handler"), points.count("1")) == (2, 1 if is_saved else 2)


def test_a_signal_at_the_top_of_a_resume_ends_it_before_a_flag_can_change_its_path():
    define("""
        stop = []
        signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
        at("top")
        lines = ctx.output("out/lines")
        for epoch in ctx.steps(range(3)):
            if stop:
                break
            for row in ctx.steps(range(3)):
                at(epoch, row)
        for row in ctx.steps([]):
            pass
    """)
    assert points_after_stopping_at("1 1", "top")[:2] == ["top", "1 2"]


def test_a_task_that_swallows_the_exit_is_not_done():
    define("""
        lines = ctx.output("out/lines", whole=True)
        try:
            for row in ctx.steps(range(6)):
                lines.write(row)
                at(row)
        except BaseException:
            lines.write("interrupted")
        lines.close()
    """)
    assert points_after_stopping_at(2) == ["3", "4", "5"]


def test_an_agents_eviction_of_a_task_with_the_usual_handler_loses_no_line(client):
    define("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        lines = ctx.output("out/lines")
        for row in ctx.steps(range(400)):
            lines.write(row)
            time.sleep(0.2 if row > 10 and os.environ["FREERIDE_ATTEMPT"] == "1" else 0)
    """)
    with trainer():
        task_id = client.submit(TASK)
        eventually(lambda: task_status(client, task_id)["steps"] > 10)
        cli("pause", "--evict")
        eventually(lambda: task_status(client, task_id)["pid"] is None)
        cli("resume")
        assert client.wait(task_id, timeout=120)[0]["state"] == "done"
    assert Path("out/lines").read_text().split() == list(map(str, range(400)))


def test_a_whole_output_that_is_closed_on_the_way_out_keeps_the_earlier_result():
    define("""
        lines = ctx.output("out/lines", whole=True)
        try:
            for row in ctx.steps(range(8)):
                lines.write(row)
                at(row)
                assert row < 6 or Path("mended").exists()
        finally:
            lines.close()
    """)
    Path("out/lines").write_text("earlier")
    stop_at(2)
    assert attempt(TASK) == 1
    assert Path("out/lines").read_text() == "earlier"
    Path("mended").touch()
    finish(TASK)
    assert files_in("out") == {"lines": b"0\n1\n2\n3\n4\n5\n6\n7\n"}
    assert Path("points").read_text().split().count("0") == 1


def test_outputs_that_were_opened_in_skipped_steps_or_completed_since_the_checkpoint_are_kept():
    define("""
        lines = ctx.output("out/lines", whole=True)
        for row in ctx.steps(range(8)):
            ctx.output(f"out/{row}", whole=True).write(row)
            lines.write(row)
            at(row)
        lines.close()
        at("closed")
    """)
    assert "0" not in points_after_stopping_at("closed", signal_name="SIGKILL")


LINES = """
    lines = ctx.output("out/lines", whole=Path("whole").exists())
    name = Path("name").read_text()
    for row in ctx.steps(range(8)):
        lines.write(f"{name} {row}")
        at(name, row)
        while Path(f"hold {name} {row}").exists():
            time.sleep(0.01)
"""


def lines_of(name):
    return "".join(f"{name} {row}\n" for row in range(8))


def test_two_tasks_that_write_one_file_in_turn_do_not_mix_their_lines():
    define(LINES)
    Path("name").write_text("a")
    stop_at("a 3")
    Path("name").write_text("b")
    finish(TASK, folder="other")
    Path("name").write_text("a")
    finish(TASK)
    assert Path("out/lines").read_text() == lines_of("a")


@pytest.mark.parametrize("second_is_whole", [False, True])
def test_of_two_tasks_that_write_one_file_at_once_one_fails(second_is_whole):
    define(LINES)
    Path("name").write_text("a"), Path("hold a 5").touch(), Path("points").touch()
    first = start(TASK)
    try:
        eventually(lambda: "a 5" in Path("points").read_text())
        Path("name").write_text("b")
        if second_is_whole:
            Path("whole").touch()
        second_code = attempt(TASK, folder="other")
    finally:
        os.remove("hold a 5")
        first.join()
    assert (first.exitcode, second_code) == ((1, 0) if second_is_whole else (0, 1))
    assert Path("out/lines").read_text() == lines_of("b" if second_is_whole else "a")
    assert "another task" in log("task" if second_is_whole else "other")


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


def test_the_text_file_serves_print_and_csv():
    define("""
        table = csv.writer(ctx.output("out/table.csv", whole=True).text)
        with ctx.output("out/printed").text as file:
            for row in ctx.steps(range(4)):
                table.writerow([row, "two\\nlines"])
                print(row, "é", end=";", file=file)
                at(row)
            print(file=file)
    """)
    assert points_after_stopping_at(1) == ["2", "3"]
    assert Path("out/printed").read_text("utf-8") == "0 é;1 é;2 é;3 é;\n"
    with open("out/table.csv", newline="") as file:
        assert list(csv.reader(file)) == [[str(row), "two\nlines"] for row in range(4)]


def test_a_handler_does_not_publish_a_part_under_freeride_run():
    define("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        lines = ctx.output("out/lines", whole=True)
        for row in ctx.steps(range(4)):
            lines.write(row)
            at(row)
    """)
    Path("SIGTERM at 2").touch()
    assert (cli("run", "--device=cpu", TASK).returncode, files_in("out")) == (EVICTED, {})
