"""Writes tasks of many shapes, stops them at any line by eviction or kill, and compares their files."""

import os
import random
import signal
from pathlib import Path

import pytest

from tests.attempts import attempt, files_in, finish, log

pytestmark = pytest.mark.lane("untimed")

TASKS_FOR_A_SEED = 10
STOPS = 4
TOP = """
import asyncio, collections, contextlib, csv, itertools, random, signal, sys
from pathlib import Path
import numpy as np
import freeride

class Counter:
    value = 0
    def state_dict(self): return {"value": self.value}
    def load_state_dict(self, state): self.value = state["value"]

class KeepsItsPlace(Counter):
    def __iter__(self):
        while self.value < 3:
            self.value += 1
            yield self.value
        self.value = 0

async def trickle(count):
    for number in range(count):
        await asyncio.sleep(0)
        yield number

@freeride.task
"""
# How each kind of state is set up, changed and read.
STATES = [
    ("ctx.state(sums=(sums := {'n': 0}))", "sums['n'] = sums['n'] * 3 % 1009 + VALUE", "sums"),
    ("ctx.state(history=(history := []))", "history.append(VALUE)", "history"),
    ("ctx.state(seen=(seen := set()))", "seen.add(len(seen) + VALUE)", "sorted(seen)"),
    ("ctx.state(counter=(counter := Counter()))", "counter.value += 1 + VALUE", "counter.value"),
    ("ctx.state(model={'layers': [w := np.ones(2)]})", "w *= 1.01; w += VALUE", "w.tolist()"),
    ("ctx.state(deep={'a': {'b': (inner := [0])}})", "inner[0] += 1 + VALUE", "inner"),
    ("ctx.state(pair=(pair := [first := np.ones(1), first]))", "pair[0] = pair[0] + VALUE", "[pair, first]"),
    ("ctx.state(own={'noise': (noise := np.random.default_rng(1))})", "noise.random()", "noise.random()"),
    ("ctx.state(); random.seed(1); np.random.seed(1)", "random.random()", "[random.random(), np.random.rand()]"),
]
# How each kind of output is opened and written.
OUTPUTS = [
    ("plain = ctx.output(out / 'plain')", "plain.write(repr(VALUE))"),
    ("whole = ctx.output(out / 'whole', whole=True)", "whole.write(repr(VALUE))"),
    ("text = ctx.output(out / 'text').text", "print(NAME, VALUE, end=' ', file=text)"),
    ("stack.callback((closed := ctx.output(out / 'closed', whole=True)).close)", "closed.write(repr(VALUE))"),
    ("table = csv.writer(stack.enter_context(ctx.output(out / 'csv', whole=True)).text)", "table.writerow([VALUE])"),
    ("pass", "with ctx.output(out / f'own {NAME}', whole=True) as own: own.write(repr(VALUE))"),
    ("pass", "(out / f'saved {NAME}').write_text(repr(VALUE))"),
]
HANDLERS = [
    "pass",
    "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))",
    "signal.signal(signal.SIGTERM, lambda *_: stop.append(True))",
    "stack.enter_context(contextlib.suppress(SystemExit))",
]
ITEMS = [
    "range(3)",
    "range(0)",
    "[2, 0, 1]",
    "(n * n for n in range(3))",
    "itertools.count()",
    "order.sample(range(9), 2)",
]


class Author:
    def __init__(self, choices):
        self.choices = choices
        self.is_async = choices.random() < 0.3
        self.states = choices.sample(STATES, choices.randint(1, 3))
        self.outputs = choices.sample(OUTPUTS, choices.randint(1, 3))
        self.places = 0

    def statements(self, variables):
        """Changes some state, and writes all of it."""
        self.places += 1
        name, value = f"[{', '.join([str(self.places), *variables])}]", " + ".join(["1", *variables])
        change, write = self.choices.choice(self.states)[1], self.choices.choice(self.outputs)[1]
        seen = f"[{', '.join(state[2] for state in self.states)}]"
        return [change.replace("VALUE", f"({value})"), write.replace("NAME", name).replace("VALUE", seen)]

    def loop(self, variables):
        variable, kind = f"i{len(variables)}", self.choices.random()
        inside = [*variables, variable]
        body = self.block(inside, self.choices.choice([0, 1, 1, 2][: 5 - 2 * len(inside)] or [0]))
        if kind < 0.25 and not variables:
            return [f"for {variable} in range(3):", *indented(self.block(inside, 1))]
        own_place = [f"places[{len(variables)}]"]
        items = self.choices.choice([*ITEMS, *own_place, *["trickle(3)"] * self.is_async])
        lines = [f"{'async ' * self.is_async}for {variable} in ctx.steps({items}):", "    if stop: break"]
        lines += indented(body)
        if items == "itertools.count()" or (kind > 0.8 and items not in own_place):
            lines += [f"    if {variable} == 2: break"]
        if kind > 0.9:
            lines += ["else:", *indented(self.statements(variables))]
        return lines

    def block(self, variables, loops):
        lines = self.statements(variables)
        for _ in range(loops):
            lines += self.loop(variables) + self.statements(variables)
        return lines

    def source(self):
        body = [self.choices.choice(HANDLERS), *(each[0] for each in (*self.states, *self.outputs))]
        body += ["places = [KeepsItsPlace() for _ in range(3)]"]
        body += ["ctx.state(p0=places[0], p1=places[1], p2=places[2], order=[order := random.Random(2)])"]
        body += self.block([], self.choices.randint(1, 3))
        lines = ["stop = []", "with contextlib.ExitStack() as stack:", *indented(body)]
        return TOP + "\n".join([f"{'async ' * self.is_async}def job(ctx, out: Path):", *indented(lines)])


def indented(lines):
    return [f"    {line}" for line in lines]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2))])
@pytest.mark.slow
def test_a_task_that_is_stopped_anywhere_gives_the_files_of_an_undisturbed_run(seed):
    choices, stops = random.Random(seed), 0
    for number in range(TASKS_FOR_A_SEED):
        source = Author(choices).source()
        Path(f"job{number}.py").write_text(source)
        task, expected, found, folder = f"job{number}.py:job", f"expected{number}", f"found{number}", f"task{number}"
        os.mkdir(expected)
        os.mkdir(found)
        # The worker's own lines far outnumber the task's, so half of the tasks are stopped only in their own.
        tracing = {"traces_the_worker": number % 2 == 0}
        assert attempt(task, expected, folder=f"alone{number}", stop_signal=signal.SIGTERM, **tracing) == 0, source
        lines = int(Path(f"alone{number}/lines").read_text())
        for _ in range(STOPS):
            stop = {"stop_signal": choices.choice([signal.SIGTERM, signal.SIGKILL])}
            exit_code = attempt(
                task, found, folder=folder, at_line=choices.randint(1, lines * 2 // 3), **stop, **tracing
            )
            assert exit_code in (0, 128 + signal.SIGTERM, -stop["stop_signal"]), log(folder) + source
            if exit_code == 0:
                break
            stops += 1
        else:
            finish(task, found, folder=folder)
        assert files_in(found) == files_in(expected), source
        assert "starts over" not in log(folder) and "cannot resume" not in log(folder), log(folder) + source
    assert stops > 2 * TASKS_FOR_A_SEED
