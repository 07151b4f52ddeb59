"""The guard on a GPU: whether a trainer that suddenly takes the whole card survives, and what the guard costs it.

Example: python bench/guard.py --jumps 50
"""

import contextlib
import functools
import json
import shutil
import statistics
from collections.abc import Callable
from typing import Any

from guard_cases import tasks
from harness import common

from freeride.agents.temporary import private_directory, running_agent
from freeride.bus.page import Page
from freeride.client import Client
from freeride.demo.comparison import mean_and_margin
from freeride.errors import FreeRideError
from freeride.system import binaries, devices
from freeride.system.paths import Paths, make_private
from freeride.system.processes import Child

G = 2**30
TRAINERS = {
    "torch": {},
    "torch, expandable segments": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "torch, stream-ordered": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    # Its usual allocator never gives memory back, so it could only jump once.
    "jax": {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
}
PAIRS_AT_ONCE, WARM_TURNS, TIMED_TURNS = 6, 20, 150

FillTheRoom = Callable[[str, tasks.Order], contextlib.AbstractContextManager[None]]


def _order(child: Child, *words: object) -> Any:
    print(*words, file=child.process.stdin, flush=True)
    if not (reply := child.process.stdout.readline()):
        child.process.wait()
        child.require_alive("the trainer")
    return json.loads(reply)


def _end(child: Child) -> None:
    child.process.kill()
    child.process.wait()


def _second_launch(first: Child, start: Callable[[], Child], gpu: str, fill_the_room: FillTheRoom) -> dict[str, Any]:
    """Another trainer starts beside the first and jumps: once with no task, and once while tasks hold the memory."""
    _order(second := start(), "step")
    size_bytes = _order(second, "jump-bytes")
    alone = _order(second, "jump", 0)
    _end(second)
    with fill_the_room(gpu, functools.partial(_order, first)):
        _order(second := start(), "step")
        free_bytes = devices.gpu_memory(gpu).free_bytes  # it shows whether the agent has evicted a task already
        beside = _order(second, "jump", 0, size_bytes)
        _end(second)
    return {
        "wait_s": beside["seconds"] - alone["seconds"],
        "losses_identical": beside["loss"] == alone["loss"],
        "free_before_gib": free_bytes / G,
    }


def _jumps(trainer: Child, gpu: str, fill_the_room: FillTheRoom, count: int) -> dict[str, Any]:
    """Every other jump is one allocation, and the rest come in pieces of 1 GiB."""
    order = functools.partial(_order, trainer)
    for in_pieces in (0, 1):  # the first jump of each kind compiles
        order("jump", in_pieces)
    alone = [order("jump", in_pieces) for in_pieces in (0, 1)]
    waits_s, most_free_bytes, is_identical = [], 0, True
    for number in range(count):
        in_pieces = number % 2
        with fill_the_room(gpu, order):
            most_free_bytes = max(most_free_bytes, devices.gpu_memory(gpu).free_bytes)
            beside = order("jump", in_pieces)
        waits_s.append(beside["seconds"] - alone[in_pieces]["seconds"])
        is_identical &= beside["loss"] == alone[in_pieces]["loss"]
        common.say(f"jump {number + 1} of {count} waited {waits_s[-1]:.3f} s")
    return {
        "jumps": count,
        "median_wait_s": statistics.median(waits_s),
        "longest_wait_s": max(waits_s),
        "waits_s": [round(wait_s, 3) for wait_s in waits_s],
        "losses_identical": is_identical,
        "most_free_before_gib": most_free_bytes / G,
        "left_free_gib": alone[0]["left_free_bytes"] / G,
        "too_large_gets_its_error": order("too-large"),
    }


def _in_turn(number: int) -> tuple[str, str]:
    return ("guarded", "plain") if number % 2 else ("plain", "guarded")


def _iteration_rise(pair: dict[str, Child], number: int) -> float:
    """A virtual core's speed can halve within 50 ms, so the two share one, and take turns of a single iteration."""
    times_s: dict[str, list[float]] = {arm: [] for arm in pair}
    for turn in range(WARM_TURNS + TIMED_TURNS):
        for arm in _in_turn(number + turn):
            times_s[arm].append(_order(pair[arm], "time"))
    return sum(times_s["guarded"][WARM_TURNS:]) / sum(times_s["plain"][WARM_TURNS:]) - 1


def _costs(starts: dict[str, Callable[[], Child]], pair_count: int) -> dict[str, Any]:
    """Processes differ among themselves, so the interval is over pairs of them. Each arm starts first in half."""
    rises: list[float] = []
    while missing := pair_count - len(rises):
        pairs = [{arm: starts[arm]() for arm in _in_turn(number)} for number in range(min(missing, PAIRS_AT_ONCE))]
        children = [child for pair in pairs for child in pair.values()]
        for child in children:
            _order(child, "use-the-last-core")
        rises += [_iteration_rise(pair, number) for number, pair in enumerate(pairs)]
        common.say(f"{len(rises)} pairs: an iteration takes {statistics.fmean(rises):.2%} longer")
        if len(rises) == pair_count:
            launch = _order(pairs[0]["guarded"], "launch-cost")
        for child in children:
            _end(child)
    rise, margin = mean_and_margin(rises)
    iteration = {"slowdown": rise, "slowdown_low": rise - margin, "slowdown_high": rise + margin, "by_pair": rises}
    return {"iteration": iteration, "launch": launch}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--jumps", type=int, choices=range(1, 1000), metavar="N", default=50, help="for each trainer")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--no-agent", action="store_true", help="tasks run under their supervisors alone")
    parser.add_argument("--pairs", type=int, choices=range(2, 200), metavar="N", default=24, help="to time iterations")
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--only-jumps", action="store_true", help="do not time a launch and an iteration")
    part.add_argument("--only-costs", action="store_true", help="time only those")
    options = parser.parse_args()
    if not (gpus := devices.visible_gpus()):
        raise FreeRideError("no GPU is visible")
    with private_directory() as directory, contextlib.ExitStack() as stack:
        paths = Paths.from_environment()
        if options.no_agent:
            make_private(paths.live)
            stack.callback(shutil.rmtree, paths.live)
            fill_the_room = functools.partial(tasks.with_no_agent, Page.create(paths.page(gpus[0])), directory)
        else:
            stack.enter_context(running_agent(gpus[:1], "--max-slowdown=off"))  # the budget would ration the starts
            fill_the_room = functools.partial(tasks.under_the_agent, Client())
        guard = {"LD_PRELOAD": str(binaries.GUARD_LIBRARY), "FREERIDE_GUARD": str(paths.live)}

        def start(kind: str, variables: dict[str, str]) -> Child:
            return stack.enter_context(
                Child([tasks.PROGRAMS, kind], variables | {"CUDA_VISIBLE_DEVICES": gpus[0]}, talks=True)
            )

        starts = {name: functools.partial(start, name.split(",")[0], guard | TRAINERS[name]) for name in TRAINERS}
        report = {}
        if not options.only_jumps:
            report = _costs({"guarded": starts["torch"], "plain": functools.partial(start, "torch", {})}, options.pairs)
            common.say(json.dumps(report))
        trainers = {} if options.only_costs else {name: starts[name]() for name in options.trainers}
        for trainer in trainers.values():
            _order(trainer, "ready")
        for name, trainer in trainers.items():
            _order(trainer, "step")  # so that it has its context
            second_launch = _second_launch(trainer, starts[name], gpus[0], fill_the_room)
            report[name] = _jumps(trainer, gpus[0], fill_the_room, options.jumps) | {"second_launch": second_launch}
            common.say(f"{name}: {report[name]}")
            _end(trainer)  # a refused pool may keep what it could get
    if options.json:
        common.print_json(report)
    else:
        common.print_markdown(["Case", "Figures"], [[name, str(figures)] for name, figures in report.items()])


if __name__ == "__main__":
    common.run(main)
