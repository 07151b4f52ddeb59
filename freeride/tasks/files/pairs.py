"""Parses lines of two ids and perhaps a value: through NumPy where a block is plain numbers, else line by line."""

import csv
import functools
import math
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freeride import FreeRideError
from freeride.tasks.files import layout as layouts
from freeride.tasks.files import text

MAX_FILE_BYTES = 64 * 2**30
MAX_ROWS = 2**31 - 2**20
BLOCK_CHARACTERS = 2**20
LONGEST_LINE = 2**16

_PLAIN_INTEGER = re.compile(r"0|[1-9]\d{0,17}", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,(\d{1,2}|\d{4,})", re.ASCII)  # 1,234 could be either


@dataclass
class Pairs:
    """A plain integer id stands for itself. Any other id is a name, and name i is coded as -1 - i."""

    first: list[NDArray[Any]] = field(default_factory=list)
    second: list[NDArray[Any]] = field(default_factory=list)
    values: list[NDArray[np.float32]] = field(default_factory=list)
    names: dict[str, int] = field(default_factory=dict)

    def add(self, first: NDArray[Any], second: NDArray[Any], values: NDArray[Any] | None = None) -> None:
        for blocks, ids in ((self.first, first), (self.second, second)):
            blocks.append(ids.astype(np.int32 if ids.max(initial=0) < 2**31 else np.int64))
        if values is not None:
            self.values.append(values.astype(np.float32))


def read_pairs(path: Path, *, with_values: bool, names: bool) -> Pairs:
    """With `names`, a few words among numeric ids are ids too, and not taken for a mistake."""
    parser: _Parser | None = None
    for line_number, block in text.blocks(path, BLOCK_CHARACTERS, LONGEST_LINE):
        if parser is None:
            try:
                layout = layouts.detect(block, 3 if with_values else 2)
            except csv.Error as error:
                raise FreeRideError(f"cannot read {path}: {error}") from error
            parser = _Parser(path, layout)
            block = "".join(block.split("\n", layout.skipped_lines)[layout.skipped_lines :])
            line_number += layout.skipped_lines
        parser.parse(line_number, block)
    if parser is None or not parser.rows:
        raise FreeRideError(f"{path} has no data rows: each line needs two ids" + " and a rating" * with_values)
    if not names:
        parser.refuse_stray_words()
    return parser.pairs


def _has_padded_number(block: str) -> bool:
    """NumPy would read 007 and +7 as 7, but ids are kept as they are written."""
    data = np.frombuffer(f"\n{block}\n".encode(errors="replace"), np.uint8)
    is_digit = data - np.uint8(ord("0")) < 10
    starts_with_zero = (data[1:-1] == ord("0")) & is_digit[2:] & ~is_digit[:-2] & (data[:-2] != ord("."))
    return "+" in block or bool(starts_with_zero.any())


def _any_padded(ids: NDArray[Any]) -> bool:
    ids = np.char.strip(ids)
    return bool(((ids < b"1") & (ids != b"0")).any())  # signs sort below the digits


class _Parser:
    def __init__(self, path: Path, layout: layouts.Layout) -> None:
        self.pairs = Pairs()
        self.rows = 0
        self._path = path
        self._layout = layout
        self._with_values = len(layout.columns) == 3
        self._row_type = np.dtype(
            [("first", np.int64), ("second", np.int64), ("value", np.float32)][: len(layout.columns)]
        )
        self._codes = self.pairs.names
        self._words: set[int] = set()
        self._rows_with_words = 0
        self._first_word: tuple[int, str] | None = None
        self._lines_of_decimals: dict[str, int] = {}

    def parse(self, line_number: int, block: str) -> None:
        rows = self._parse_numbers(block)
        if rows is None:
            rows = self._parse_lines(line_number, block)
        self.rows += len(rows)
        if self.rows > MAX_ROWS:
            raise text.line_error(self._path, line_number, f"over the limit of {MAX_ROWS:,} rows")
        self.pairs.add(rows["first"], rows["second"], rows["value"] if self._with_values else None)

    def _parse_numbers(self, block: str) -> NDArray[Any] | None:
        delimiter = self._layout.delimiter
        if delimiter == "::":
            block, delimiter = block.replace("::", "\x1f"), "\x1f"
        quote = '"' if block.count('"') % 2 == 0 else None
        load = functools.partial(np.loadtxt, block.split("\n"), comments=None, delimiter=delimiter, quotechar=quote)
        try:
            with warnings.catch_warnings(action="error"):
                rows: NDArray[Any] = load(self._row_type, usecols=self._layout.columns, ndmin=1)
                # It may only be a date in another column.
                if _has_padded_number(block) and _any_padded(load("S32", usecols=self._layout.columns[:2])):
                    return None
        except (ValueError, OverflowError, Warning):
            return None
        in_range = all(rows[name].min() >= 0 and rows[name].max() < 10**18 for name in ("first", "second"))
        every_line = '"' not in block or len(rows) == block.strip().count("\n") + 1  # a quote can swallow lines
        return rows if in_range and every_line and (not self._with_values or np.isfinite(rows["value"]).all()) else None

    def _parse_lines(self, first_line_number: int, block: str) -> NDArray[Any]:
        delimiter, columns = self._layout.delimiter, self._layout.columns
        codes, words = self._codes, self._words
        rows: list[tuple[float, ...]] = []
        for number, line in enumerate(block.split("\n"), first_line_number):
            if layouts.holds_nothing(line):
                continue
            try:
                fields = layouts.split(line, delimiter)
                first_id, second_id = fields[columns[0]], fields[columns[1]]
                first = codes.get(first_id) or self._code(first_id, number)
                second = codes.get(second_id) or self._code(second_id, number)
                rows.append((first, second, _value(fields[columns[2]])) if self._with_values else (first, second))
            except IndexError:
                between = "spaces" if delimiter is None else repr(delimiter)
                cause = f"expected {max(columns) + 1} columns separated by {between}, found {line[:60]!r}"
                raise text.line_error(self._path, number, cause) from None
            except (ValueError, csv.Error) as error:
                raise text.line_error(self._path, number, str(error)) from None
            if first in words or second in words:
                self._rows_with_words += 1
        return np.array(rows, self._row_type)

    def _code(self, id_text: str, line_number: int) -> int:
        if _PLAIN_INTEGER.fullmatch(id_text):
            return int(id_text)
        if not id_text:
            raise ValueError("an id is empty")
        code = self._codes[id_text] = -1 - len(self._codes)
        if not layouts.NUMBER.fullmatch(id_text):
            self._words.add(code)
            self._first_word = self._first_word or (line_number, id_text)
        elif "." in id_text:
            self._lines_of_decimals[id_text] = line_number
        return code

    def refuse_stray_words(self) -> None:
        advice = "remove it, or pass --names to take every id as it is written"
        if self._first_word and self._rows_with_words <= max(1, self.rows // 100) < self.rows - 1:
            line_number, word = self._first_word
            raise text.line_error(self._path, line_number, f"{word[:60]!r} stands among numeric ids: {advice}")
        has_integers = any(ids.max(initial=-1) >= 0 for ids in self.pairs.first + self.pairs.second)
        if has_integers and self._lines_of_decimals and not self._first_word:
            name, line_number = next(iter(self._lines_of_decimals.items()))
            raise text.line_error(self._path, line_number, f"{name[:60]!r} stands among whole-number ids: {advice}")


def _value(field_text: str) -> float:
    if _DECIMAL_COMMA.fullmatch(field_text):
        field_text = field_text.replace(",", ".")
    value = float(field_text) if layouts.NUMBER.fullmatch(field_text) else math.nan
    if not abs(value) < 1e38:
        raise ValueError(f"{field_text[:60]!r} is not a rating: give a number")
    return value
