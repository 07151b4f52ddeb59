"""The task API, run alone."""

from pathlib import Path
from typing import Literal

import pytest

import freeride
from freeride.worker.definition import bind_arguments
from freeride.worker.pacing import Pacer
from freeride.worker.runner import run_task
from tests.helpers import write

pytestmark = pytest.mark.lane("untimed")


@freeride.task
def tune(ctx, data: Path, *, out: "Path", batch_size=64, rate: float | None = None, fast: bool = False,
         kind: Literal["a", "b"] = "a", layers: list[int] = ()):  # fmt: skip
    pass


def bound(*arguments):
    return dict(list(bind_arguments(tune, "tune", arguments).arguments.items())[1:])


def test_arguments_follow_the_signature():
    assert bound("in", "--out", "o", "--batch-size", "8", "--rate", "1e-3", "--fast", "--layers", "1", "2") == {
        "data": Path("in"),
        "out": Path("o"),
        "batch_size": 8,
        "rate": 0.001,
        "fast": True,
        "kind": "a",
        "layers": [1, 2],
    }


def test_a_keyword_with_no_default_may_also_come_by_position():
    assert bound("in", "--fast", "o")["out"] == Path("o")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["in"], "--out is required"),
        (["--out", "o"], "required: data"),
        (["in", "--out", "o", "--batch-size", "many"], "invalid int value: 'many'"),
        (["in", "--out", "o", "--kind", "c"], "invalid choice"),
        (["in", "--out", "o", "--colour"], "unrecognized"),
    ],
)
def test_bad_arguments_are_named(arguments, complaint):
    with pytest.raises(freeride.FreeRideError, match=complaint):
        bound(*arguments)


def test_a_generator_cannot_be_a_task():
    with pytest.raises(TypeError, match="must not yield"):
        freeride.task(lambda ctx: (yield))


TASKS = """
    import asyncio, freeride

    async def trickle():
        for number in range(3):
            await asyncio.sleep(0)
            yield number

    @freeride.task
    def plain(ctx):
        with ctx.setup():
            print(ctx.device)
        print(*ctx.steps(range(3)))

    @freeride.task
    async def over_a_list(ctx):
        async with ctx.setup():
            print(ctx.device)
        print(*[number async for number in ctx.steps([0, 1, 2])])

    @freeride.task
    async def over_an_async_generator(ctx):
        print(ctx.device)
        print(*[number async for number in ctx.steps(trickle())])

    @freeride.task
    def leaves_early(ctx):
        print(ctx.device)
        print(*ctx.steps([0, 1]), end=" ")
        for number in ctx.steps(range(2, 100)):
            return print(number)
"""


@pytest.mark.parametrize("name", ["plain", "over_a_list", "over_an_async_generator", "leaves_early"])
def test_every_form_of_task_takes_its_steps(name, capsys):
    reports = []
    run_task(f"{write('forms.py', TASKS)}:{name}", [], "cpu", Pacer(lambda *report: reports.append(report)))
    assert capsys.readouterr().out == "cpu\n0 1 2\n"
    assert sorted({steps for steps, _ in reports}) == [0, 1, 2, 3]
    assert reports[-1] == (3, 3)
