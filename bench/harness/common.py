"""What every command shares: its options, its progress lines, and its report with the hardware."""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from freeride.cli import output
from freeride.errors import FreeRideError
from freeride.system import devices

_START_S = time.monotonic()
PATIENCE_S = 120
SAY_EVERY_S = 15


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--json", action="store_true", help="print only JSON")
    return made


def hardware() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpus = devices.visible_gpus()
    return {
        "cpu": model[1] if model else os.uname().machine,
        "cores": len(os.sched_getaffinity(0)),
        "gpu": devices.gpu_name(gpus[0]) if gpus else None,
    }


def percentiles_us(samples_ns: Sequence[float]) -> dict[str, float]:
    p50, p99 = np.percentile(samples_ns, [50, 99]) / 1000
    return {"p50_us": round(float(p50), 1), "p99_us": round(float(p99), 1), "samples": len(samples_ns)}


def say(text: str) -> None:
    print(f"[{time.monotonic() - _START_S:4.0f} s] {text}", file=sys.stderr, flush=True)


def wait_until(
    check: Callable[[], object], what: Callable[[], str], every_s: float = 0.1, patience_s: float = PATIENCE_S
) -> None:
    start_s = said_s = time.monotonic()
    while not check():
        if time.monotonic() > start_s + patience_s:
            raise FreeRideError(f"waited {patience_s} s in vain for {what()}")
        if time.monotonic() > said_s + SAY_EVERY_S:
            say(f"waiting for {what()}")
            said_s = time.monotonic()
        time.sleep(every_s)


def print_json(report: dict[str, Any]) -> None:
    output.print_json({"hardware": hardware(), **report})


def print_markdown(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print_markdown_row(cells)


def print_markdown_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def slowdown_cell(row: dict[str, Any]) -> str:
    return f"{row['slowdown']:.2%} ({row['slowdown_low']:.2%} to {row['slowdown_high']:.2%})"


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except FreeRideError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
