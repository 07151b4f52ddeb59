"""Commands that bring up FreeRide on this node."""

import enum
import logging
from pathlib import Path
from typing import Annotated

import typer

from freeride.cli import output


class Backend(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


def agents(
    devices: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="GPU numbers or UUIDs, or cpu:N. By default every GPU, else every core."),
    ] = None,
) -> None:
    """Run this node's agent, until Ctrl-C or SIGTERM.

    Example: freeride agents --devices 0,1
    """
    from freeride.agents import service

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    service.run(None if devices is None else devices.split(","))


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
