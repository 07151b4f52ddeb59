"""JSON Lines in, JSON Lines out, in the same order, with batches of like length in between."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import freeride
from freeride.tasks.files import checks, shares, text
from freeride.tasks.language.sequences import Sequence

LONGEST_LINE = 2**22
# Sorting by length happens within a window, which bounds the memory.
WINDOW = 8192
_ALL = slice(None)


@dataclass
class Record:
    id: Any
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    result: dict[str, Any] | None = None
    line_number: int = 0
    sequences: list[Sequence] = field(default_factory=list)
    answer_count: int = 1  # its share of a window

    def fail(self, cause: str) -> None:
        self.result = {"error": cause}


def check(records: Path, out: Path, batch: int, batch_tokens: int | None) -> None:
    checks.require_file(records, checks.MAX_TEXT_BYTES)
    checks.require_output(out, records)
    checks.require(
        batch > 0 and (batch_tokens is None or batch_tokens > 0), "--batch and --batch-tokens must be 1 or more"
    )
    checks.require_modules("llm", "torch", "transformers", "xopen")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    for first_number, block in text.blocks(path, 2**20, LONGEST_LINE):
        for number, line in enumerate(block.split("\n"), first_number):
            if line := line.strip().removeprefix("\ufeff"):
                yield number, line


def read(path: Path, key: str, share: slice = _ALL) -> Iterator[Record]:
    """A line that cannot be used gives a record that has already failed. With no id, its line number is its id."""
    for number, line in itertools.islice(numbered_lines(path), share.start, share.stop):
        yield _parse(line, key, number, f"{path.name}, line {number}")


def _share(ctx: freeride.Context, path: Path, unchanged: checks.Unchanged) -> slice:
    if ctx.shard[1] == 1:
        return _ALL
    checks.require(path.is_file(), f"{path} cannot be sharded, since it can be read only once: give a regular file")
    first, line_count = shares.as_first_seen(lambda: [unchanged.description(), sum(1 for _ in numbered_lines(path))])
    checks.require(
        unchanged.is_described_by(first), f"{path} has changed since the first shard began: submit the task anew"
    )
    return shares.of(ctx, line_count)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not allowed")


def json_object(line: str, parse_constant: Callable[[str], Any] = _refuse_constant) -> dict[str, Any]:
    """Raises a ValueError that names the cause."""
    try:
        fields = json.loads(line, parse_constant=parse_constant)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not JSON ({getattr(error, 'msg', error)})") from error
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object")
    return fields


def _parse(line: str, key: str, number: int, place: str) -> Record:
    try:
        fields = json_object(line)
    except ValueError as error:
        return Record(None, result={"error": f"{place}: {error}"})
    record = Record(fields.get("id", number), fields.get(key, ""), line_number=number)
    if not isinstance(record.text, str) or not record.text:
        record.fail(f'{place}: "{key}" must be a string that is not empty')
    elif any("\ud800" <= character <= "\udfff" for character in ("" if record.text.isascii() else record.text)):
        record.fail(f"{place}: the text is not valid UTF-8")
    return record


def require_usable(path: Path, key: str) -> None:
    """Before a model is loaded: a file with nothing usable at its top is the wrong file."""
    if not path.is_file():
        return  # a pipe can be read only once
    top = list(itertools.islice(read(path, key), WINDOW))
    checks.require(bool(top), f"{path} is empty")
    if all(record.result for record in top):
        cause = (top[0].result or {})["error"]
        raise freeride.FreeRideError(f'{cause}; each line must look like {{"id": 1, "{key}": "..."}}')


def batches(records: list[Record], most_rows: int, most_tokens: int) -> Iterator[list[Record]]:
    """Longest first, so that too large a batch fails at once. They depend on the input alone, never on timing."""
    pending = sorted((record for record in records if record.result is None), key=lambda record: -len(record.tokens))
    start = 0
    while start < len(pending):
        rows = max(1, min(most_rows, most_tokens // len(pending[start].tokens)))
        yield pending[start : start + rows]
        start += rows


def _next_window(records: Iterator[Record]) -> list[Record]:
    window, answer_count = [], 0
    while answer_count < WINDOW and (record := next(records, None)):
        window.append(record)
        answer_count += record.answer_count
    return window


Plan = Callable[[list[Record]], Iterator[list[Record]]]
Run = Callable[[list[Record]], Iterator[None] | None]


class _Batches:
    """Keeps its own place: the lines that are written, and the results so far of the window after them."""

    def __init__(self, records: Iterator[Record], plan: Plan, write: Callable[[bytes], None]) -> None:
        self._records, self._plan, self._write = records, plan, write
        self._window: list[Record] = []
        self._saved_results: list[dict[str, Any] | None] = []
        self.written = self.failed = 0

    def __iter__(self) -> Iterator[list[Record]]:
        records = itertools.islice(self._records, self.written, None)
        while window := _next_window(records):
            good = [record for record in window if record.result is None]
            batches = list(self._plan(good)) if good else []  # the same as before a resume
            for record, result in zip(window, self._saved_results, strict=False):
                record.result = result
            self._window, self._saved_results = window, []
            for batch in batches:
                pending = [record for record in batch if record.result is None]
                while pending and pending[0].result is None:
                    yield pending
            for record in window:
                assert record.result is not None
                line = json.dumps({"id": record.id, **record.result}, ensure_ascii=False)
                self._write(line.encode(errors="backslashreplace"))
                self.failed += bool(record.result.get("error"))
            self.written += len(window)

    def state_dict(self) -> dict[str, Any]:
        return {"written": self.written, "failed": self.failed, "results": [record.result for record in self._window]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written, self.failed, self._saved_results = state["written"], state["failed"], state["results"]


def process(ctx: freeride.Context, path: Path, key: str, out: Path, plan: Plan, run: Run) -> None:
    """For lines that have an id, and a text under `key`."""
    process_with(ctx, path, functools.partial(read, path, key), out, plan, run)


def process_with(
    ctx: freeride.Context, path: Path, reader: Callable[[slice], Iterator[Record]], out: Path, plan: Plan, run: Run
) -> None:
    """`plan` tokenises a window's good records and batches them; `run` gives each record of a batch its result.

    A `run` that yields ends a step each time, and gives the results after its last. A resume repeats it from its start.
    """
    unchanged = checks.Unchanged(path)
    work = _Batches(reader(_share(ctx, path, unchanged)), plan, ctx.output(out, whole=True).write)
    ctx.state(records=unchanged, work=work)
    begun, passes = None, None
    for batch in ctx.steps(work):
        if batch is not begun:
            begun, passes = batch, run(batch)
        if passes:
            next(passes, None)
    print(f"wrote {work.written:,} lines to {out}, {work.failed:,} of them errors")
