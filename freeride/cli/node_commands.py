"""Commands about FreeRide on this node."""

import contextlib
import enum
import logging
import re
import time
from pathlib import Path
from typing import Annotated

import typer

from freeride.agents.options import Options
from freeride.bus import switch
from freeride.cli import output
from freeride.cli.task_commands import Address
from freeride.client import Client
from freeride.client.connection import Connection
from freeride.cluster import address as cluster_address
from freeride.errors import FreeRideError, NoAgent
from freeride.system.paths import Paths
from freeride.units import parse_duration_s, parse_share, parse_size_bytes

SHORTEST_SILENCE_S = 0.05


class Backend(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


class Sharing(enum.StrEnum):
    ISOLATED = "isolated"
    MPS = "mps"


Devices = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="GPU numbers or UUIDs, or cpu:N. By default every GPU, else every core."),
]
MaxSlowdown = Annotated[
    str, typer.Option(metavar="SHARE", help="Lend less when the training is slowed by more than this; or `off`.")
]
Reserve = Annotated[
    str, typer.Option(metavar="SIZE", help="Keep this much more memory free, for what the trainer will need later.")
]
SharingMode = Annotated[Sharing, typer.Option(help="Under mps, a task's GPU fault can end the training.")]
LendUnused = Annotated[
    str,
    typer.Option(metavar="DURATION", help="Run tasks at full speed on a device that no program has used for so long."),
]
LendSilent = Annotated[
    str,
    typer.Option(
        metavar="DURATION", help="Lend a launched program's GPU once it has been idle so long, such as 200ms."
    ),
]
LendMemory = Annotated[
    bool,
    typer.Option("--lend-memory", help="Swap commands' GPU memory to the host, and lend the trainer's in long waits."),
]
MetricsPort = Annotated[
    str | None, typer.Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics there; by default on loopback.")
]


def _metrics_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[?([^][]+)\]?:)?(\d{1,5})", text, re.ASCII)
    if not match or not 0 < int(match[2]) < 2**16:
        raise FreeRideError(f"{text!r} is not a port: give one from 1 to 65535, such as 9464 or 0.0.0.0:9464")
    return match[1] or "127.0.0.1", int(match[2])


def _silence_ns(text: str) -> int | None:
    if text == "off":
        return None
    if (silence_s := parse_duration_s(text)) < SHORTEST_SILENCE_S:
        raise FreeRideError(f"--lend-silent takes 50ms or more, or off: a pause of {text} may be a part of any step")
    return int(silence_s * 1e9)


def agent_options(
    max_slowdown: str,
    reserve: str,
    sharing: Sharing,
    for_launches: bool = False,
    metrics_port: str | None = None,
    address: str | None = "",
    lend_unused: str = "off",
    lend_silent: str = "off",
    lend_memory: bool = False,
) -> Options:
    if lend_memory and sharing is Sharing.MPS:
        raise FreeRideError(
            "--lend-memory needs --sharing isolated: under MPS, a swap gone wrong could end the training"
        )
    if lend_unused != "off" and sharing is Sharing.MPS:
        raise FreeRideError("--lend-unused needs --sharing isolated: MPS hides who uses a GPU")
    return Options(
        max_slowdown=None if max_slowdown == "off" else parse_share(max_slowdown),
        reserve_bytes=0 if reserve.rstrip("KMGTkmgt") == "0" else parse_size_bytes(reserve),
        lend_unused_ns=None if lend_unused == "off" else int(parse_duration_s(lend_unused) * 1e9),
        lend_silent_ns=_silence_ns(lend_silent),
        lend_memory=lend_memory,
        use_mps=sharing is Sharing.MPS,
        for_launches=for_launches,
        cluster_address=cluster_address.chosen(address),
        metrics_address=None if metrics_port is None else _metrics_address(metrics_port),
    )


def agents(
    devices: Devices = None,
    max_slowdown: MaxSlowdown = "1%",
    reserve: Reserve = "0",
    sharing: SharingMode = Sharing.ISOLATED,
    metrics_port: MetricsPort = None,
    address: Address = None,
    lend_unused: LendUnused = "off",
    lend_silent: LendSilent = "off",
    lend_memory: LendMemory = False,
    for_launches: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run this node's agent, until Ctrl-C or SIGTERM.

    Example: freeride agents --devices 0,1 --max-slowdown 0.5% --reserve 4G
    """
    from freeride.agents import service

    options = agent_options(
        max_slowdown, reserve, sharing, for_launches, metrics_port, address, lend_unused, lend_silent, lend_memory
    )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    service.run(None if devices is None else devices.split(","), options)


def pause(
    evict: Annotated[bool, typer.Option("--evict", help="Also requeue the tasks, to free their memory.")] = False,
) -> None:
    """Stop all side work on this node at once, until `freeride resume`. It needs no agent that answers.

    Example: freeride pause --evict
    """
    _turn(switch.Switch.EVICTED if evict else switch.Switch.PAUSED)
    try:
        with contextlib.suppress(NoAgent):
            while evict and any(task["pid"] for task in Client(address="").status()["tasks"]):
                time.sleep(0.05)
    finally:
        if evict:
            _turn(switch.Switch.PAUSED)


def resume() -> None:
    """Undo `freeride pause`.

    Example: freeride resume
    """
    _turn(switch.Switch.ON)


def _turn(position: switch.Switch) -> None:
    paths = Paths.from_environment()
    try:
        switch.turn(paths, position)
    except OSError as error:
        raise FreeRideError(f"cannot write in {paths.home}: {error.strerror}") from error
    Connection(address="").tell_the_agent(timeout_s=0.3)


def demo(
    backend: Annotated[Backend | None, typer.Option(help="By default cuda, if there is a GPU.")] = None,
    graph: Annotated[Path | None, typer.Option(metavar="FILE", help="An edge list to rank in the bubbles.")] = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Train a small GPT with DeepSpeed, with and without side tasks, and compare.

    Example: freeride demo --backend cpu
    """
    from freeride.demo import show

    report = show.run(backend, graph)
    if as_json:
        output.print_json(report)
    else:
        print(*map(output.plain, show.summary(report)), sep="\n")
    raise typer.Exit(0 if report["losses_identical"] else 1)
