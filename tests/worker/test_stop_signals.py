"""A task's own signal handlers run, and never make a task that was cut short look done."""

from pathlib import Path

import pytest

from tests.attempts import files_in, finish
from tests.helpers import cli, eventually, task_status, trainer
from tests.worker.stopping import EVICTED, TASK, define, points_after_stopping_at, stop_at, undisturbed

pytestmark = pytest.mark.lane("untimed")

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
    stop_at("start")
    stop_at(2)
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
