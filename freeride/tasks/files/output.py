"""Writes results so that they appear whole, or not at all."""

import contextlib
import csv
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from freeride.system import durable

# A cell that starts with one of these characters, unless it is just a negative number.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)\s*[=+\-@]|[\t\r]")


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields the name of a draft beside `path`. The draft becomes `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # The draft is named after the task, so that a later attempt takes over the one that a killed attempt left.
    task_id = Path(os.environ.get("FREERIDE_TASK_DIR", "")).parent.name or secrets.token_hex()
    digest = hashlib.sha256(os.fsencode(task_id + path.name)).hexdigest()
    draft = path.with_name(f".{digest[:12]}.partial")
    with durable.drafting(path, draft, sync_folder=False):
        yield draft


@contextlib.contextmanager
def atomic_csv(path: Path, header: list[str]) -> Iterator[Callable[[Iterable[Iterable[str]]], None]]:
    """Yields a function that writes rows. Bytes of an id that were not UTF-8 go out as they came in."""
    with atomic_path(path) as draft, draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        yield writer.writerows


def spreadsheet_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
