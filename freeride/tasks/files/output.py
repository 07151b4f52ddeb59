"""Results appear whole, or not at all."""

import contextlib
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)\s*[=+\-@]|[\t\r]")


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A scratch name beside `path`, which becomes `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def spreadsheet_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
