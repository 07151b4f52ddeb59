"""Results appear whole, or not at all."""

import contextlib
import csv
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)\s*[=+\-@]|[\t\r]")


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A scratch name beside `path`, which becomes `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # A later attempt at the same task takes over the draft that a killed one left.
    mark = os.path.basename(os.path.dirname(os.environ.get("FREERIDE_TASK_DIR", ""))) or secrets.token_hex()
    draft = path.with_name(f".{hashlib.sha256(os.fsencode(mark + path.name)).hexdigest()[:12]}.partial")
    try:
        yield draft
        with draft.open("rb") as file:  # or a power cut could leave a finished task with an empty result
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
