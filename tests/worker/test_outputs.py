"""An output gets each line once, from one task, however that task is stopped."""

import csv
import os
from pathlib import Path

import pytest

from tests.attempts import attempt, files_in, finish, log, start
from tests.helpers import eventually
from tests.worker.stopping import TASK, define, points_after_stopping_at, stop_at

pytestmark = pytest.mark.lane("untimed")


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
    Path("name").write_text("a")
    Path("hold a 5").touch()
    Path("points").touch()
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


def test_results_follow_the_umask_and_checkpoints_are_private():
    define("""
        from freeride.tasks.files.output import atomic_path
        os.umask(0o027)
        lines = ctx.output("out/lines", whole=True)
        for row in ctx.steps(range(4)):
            at(row)
        with atomic_path(Path("out/atomic")) as draft:
            draft.touch()
    """)
    stop_at(1)
    assert {path.stat().st_mode & 0o777 for path in Path("task/checkpoint").iterdir()} == {0o600}
    finish(TASK)
    assert {path.name: path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {
        "lines": 0o640,
        "atomic": 0o640,
    }
