"""`freeride simulate`."""

import dataclasses
import enum
import math
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from freeride.cli import output
from freeride.errors import FreeRideError
from freeride.hooks.waits import WORTH_LENDING_NS
from freeride.units import parse_share, parse_size_bytes

Number = TypeVar("Number", int, float)
_ADAPTATIONS = {"split_backward": "Adaptive", "deeper_warm_up": "Deeper warm-up"}

SHORTEST_BUBBLE_MS = WORTH_LENDING_NS / 1e6


class ScheduleName(enum.StrEnum):
    GPIPE = "gpipe"
    ONE_F_ONE_B = "1f1b"
    ZERO_BUBBLE = "zero-bubble"
    ADAPTIVE = "adaptive"


def simulate(
    stages: Annotated[int, typer.Option(metavar="N", help="At most 256.")] = 4,
    micro_batches: Annotated[int, typer.Option(metavar="N", help="Times the stages, at most 65,536.")] = 12,
    forward: Annotated[str, typer.Option(metavar="MS", help="A micro-batch's forward (F), by stage.")] = "10",
    backward: Annotated[str, typer.Option(metavar="MS", help="Its input's gradient (B), by stage.")] = "10",
    weight: Annotated[str, typer.Option(metavar="MS", help="Its weights' gradient (W), by stage.")] = "10",
    link_delay: Annotated[
        str, typer.Option(metavar="MS", help="One way, by link. 0/30 is 0 forward and 30 back.")
    ] = "0",
    schedule: Annotated[ScheduleName, typer.Option(help="Only adaptive knows the links.")] = ScheduleName.ONE_F_ONE_B,
    max_in_flight: Annotated[
        str | None, typer.Option(metavar="N", help="Cap on micro-batches with F begun and W not done, by stage.")
    ] = None,
    link_gbps: Annotated[
        str | None, typer.Option(metavar="GBIT/S", help="Bandwidth, by link, or FORWARD/BACK. Messages queue for it.")
    ] = None,
    message_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="A micro-batch's activations, such as 8M, by link.")
    ] = None,
    serial_links: Annotated[
        bool, typer.Option("--serial-links", help="A message leaves only when the one before has arrived.")
    ] = False,
    jitter: Annotated[
        str, typer.Option(metavar="SHARE", help="Standard deviation of every op's and message's time, such as 10%.")
    ] = "0",
    seed: Annotated[int, typer.Option(metavar="N", help="For the jitter.")] = 0,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the timeline here.")] = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Simulate one training iteration: its time, its bubbles, and what FreeRide would win. It needs no GPU.

    Options by stage or by link take one value for all, or a list with commas. A link's value holds for both of its
    directions, unless it is two numbers: FORWARD/BACK.

    \b
    Examples:
      freeride simulate --stages 8 --micro-batches 16 --forward 40 --backward 45 --weight 35
      freeride simulate --link-delay 0,0,30 --schedule adaptive --max-in-flight 8 --svg timeline.svg
      freeride simulate --link-gbps 100,100,100/0.3 --message-size 1M
    """
    from freeride.schedule import gains, model, picture, planner, schedules, simulator

    model.require_size(stages, micro_batches)
    if stages == 1 and (link_delay != "0" or link_gbps is not None):
        raise FreeRideError("a job of one stage has no links: leave out --link-delay and --link-gbps")
    delays_ms, return_delays_ms = _by_direction("--link-delay", link_delay, float, stages - 1)
    transfers_ms, return_transfers_ms = _transfers_ms(link_gbps, message_size, stages - 1)
    job = model.Job(
        micro_batches,
        _values("--forward", forward, float, stages, "stage"),
        _values("--backward", backward, float, stages, "stage"),
        _values("--weight", weight, float, stages, "stage"),
        delays_ms,
        None if max_in_flight is None else _values("--max-in-flight", max_in_flight, int, stages, "stage"),
        transfers_ms,
        serial_links,
        return_delays_ms,
        return_transfers_ms,
    )
    builders: dict[ScheduleName, Callable[[model.Job], model.Schedule]] = {
        ScheduleName.GPIPE: schedules.gpipe,
        ScheduleName.ONE_F_ONE_B: schedules.one_f_one_b,
        ScheduleName.ZERO_BUBBLE: schedules.zero_bubble,
        ScheduleName.ADAPTIVE: planner.plan,
    }
    jitter_share = 0.0 if re.fullmatch(r"0+(\.0*)?%?", jitter) else parse_share(jitter)

    def run(order: model.Schedule) -> tuple[simulator.Timeline, dict[str, Any]]:
        timeline = simulator.simulate(job, order, jitter=jitter_share, seed=seed)
        figures = {"iteration_ms": timeline.iteration_ms, "bubble_share": timeline.bubble_share}
        return timeline, figures | {"in_flight": model.peak_in_flight(order)}

    timeline, report = run(builders[schedule](job))
    report |= dataclasses.asdict(gains.estimate(timeline, SHORTEST_BUBBLE_MS)) | {"adapted": {}}
    if schedule is not ScheduleName.ADAPTIVE and not job.has_instant_links:
        report["adapted"]["split_backward"] = run(planner.plan(job))[1]
        if schedule is ScheduleName.ONE_F_ONE_B:
            report["adapted"]["deeper_warm_up"] = run(schedules.one_f_one_b(job, planner.plan_warm_ups(job)))[1]
    if svg is not None:
        try:
            svg.write_text(picture.svg(timeline), encoding="utf-8")
        except OSError as error:
            raise FreeRideError(f"cannot write {svg}: {error.strerror}") from error
    if as_json:
        output.print_json({"schedule": schedule, **report, "ops": [op._asdict() for op in timeline.ops]})
    else:
        print(picture.text(timeline, shutil.get_terminal_size((100, 24)).columns), end="\n\n")
        for label, text in _summary(report, gains.assumptions(SHORTEST_BUBBLE_MS)).items():
            print(f"{label:16}{text}")


def _summary(report: dict[str, Any], assumptions: str) -> dict[str, str]:
    rows = {
        "Iteration": f"{report['iteration_ms']:,.1f} ms, with up to {max(report['in_flight'])} micro-batches in flight",
        "Bubble share": f"{report['bubble_share']:.1%} of the training's time is idle",
        "Net gain": f"about {report['net_gain']:.0%} of each GPU, from side tasks in the bubbles",
        "Assuming": assumptions,
    }
    for name, adapted in report["adapted"].items():
        speed_up = report["iteration_ms"] / adapted["iteration_ms"] if adapted["iteration_ms"] else 1
        rows[_ADAPTATIONS[name]] = (
            f"would take {adapted['iteration_ms']:,.1f} ms ({speed_up:.2f}× as fast),"
            f" with up to {max(adapted['in_flight'])} in flight"
        )
    return rows


def _transfers_ms(link_gbps: str | None, message_size: str | None, links: int) -> list[tuple[float, ...] | None]:
    """Forward, and back."""
    if link_gbps is None and message_size is None:
        return [None, None]
    if link_gbps is None or message_size is None:
        raise FreeRideError("give --link-gbps and --message-size together")
    rates_gbps = _by_direction("--link-gbps", link_gbps, float, links)
    if not all(0 < rate_gbps < math.inf for direction in rates_gbps for rate_gbps in direction):
        raise FreeRideError("--link-gbps must be a finite number above zero")
    sizes_bytes = _by_direction("--message-size", message_size, parse_size_bytes, links)
    return [
        tuple(8 * size / (rate * 1e6) for size, rate in zip(sizes, rates, strict=True))
        for sizes, rates in zip(sizes_bytes, rates_gbps, strict=True)
    ]


def _by_direction(option: str, text: str, parse: Callable[[str], Number], links: int) -> list[tuple[Number, ...]]:
    """Each link's value forward, and each link's value back."""

    def forward(value: str) -> Number:
        return parse(value.split("/", 1)[0])

    def back(value: str) -> Number:
        return parse(value.split("/", 1)[-1])

    return [_values(option, text, direction, links, "link") for direction in (forward, back)]


def _values(option: str, text: str, parse: Callable[[str], Number], count: int, each: str) -> tuple[Number, ...]:
    try:
        values = tuple(map(parse, text.split(",")))
    except ValueError:
        kind = "whole number" if parse is int else "number"
        raise FreeRideError(f"{option} takes a {kind}, or a list with commas, not {text[:40]!r}") from None
    if len(values) not in (1, count):
        raise FreeRideError(f"{option} takes one value, or one a {each} ({count}), not {len(values)}")
    return values * count if len(values) == 1 else values
