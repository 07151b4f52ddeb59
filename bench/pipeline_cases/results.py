"""Prints and stores each row as it comes, so that a run which is cut short keeps what it has measured."""

import json
from pathlib import Path
from typing import Any

from harness import common

from freeride.cli.output import SCHEMA_VERSION
from freeride.errors import FreeRideError
from freeride.system import durable

HEADER = ["Case", "Program", "Control", "Slowdown (95%)", "Harvest", "Compute", "Same results"]


class Results:
    def __init__(self, out: Path | None, *, prints_table: bool, with_blocks: bool) -> None:
        self.rows: list[dict[str, Any]] = []
        self.failures: dict[str, str] = {}  # by the name of a program, a pipeline or a case
        self._out = out
        self._prints_table = prints_table
        self._with_blocks = with_blocks
        self._hardware = common.hardware()
        self._store()  # a path that cannot be written fails now, and not minutes later

    def report(self) -> dict[str, Any]:
        return {"rows": self.rows, "failures": self.failures}

    def add_row(self, figures: dict[str, Any], alone: list[dict[str, Any]], beside: list[dict[str, Any]]) -> None:
        """`alone` and `beside` are the blocks that the figures come from, one a round."""
        common.say(json.dumps(figures))
        row = dict(figures)
        if self._with_blocks:
            row["alone"] = [[block] for block in alone]  # a list for each round
            row["blocks"] = beside
        self.rows.append(row)
        self._store()
        if self._prints_table:
            if len(self.rows) == 1:
                common.print_markdown(HEADER, [])
            common.print_markdown_row(_cells(figures))

    def add_failure(self, what: str, error: FreeRideError) -> None:
        common.say(f"{what} failed: {error}")
        self.failures[what] = str(error)
        self._store()

    def require_no_failure(self) -> None:
        if self.failures:
            raise FreeRideError(f"these failed: {', '.join(self.failures)}")

    def _store(self) -> None:
        if self._out is None:
            return
        stored = {"schema_version": SCHEMA_VERSION, "hardware": self._hardware, **self.report()}
        try:
            with durable.replacing(self._out) as file:
                file.write(json.dumps(stored, indent=1).encode() + b"\n")
        except OSError as error:
            raise FreeRideError(f"cannot write {self._out}: {error.strerror}") from error


def _cells(row: dict[str, Any]) -> list[str]:
    is_same = row["weights_identical"] and row["results_identical"] and row["losses_identical"] is not False
    return [
        row["case"],
        row["program"],
        row["control"],
        common.slowdown_cell(row),
        "" if row["control"] == "paused" else f"{row['harvest']:.1%}",
        f"{row['compute_slowdown']:+.2%}",
        str(is_same),
    ]
