"""Splits a block of lines into columns: with Arrow if it is a regular table, and otherwise row by row."""

import contextlib
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from freeride.tasks.files import syntax, text
from freeride.tasks.files.layout import Layout

MAX_RATING = 1e38
# In a file with decimal commas, both 1,234 and 1.234 could mean a thousand.
_RATING_AMONG_COMMAS = rf"(?![1-9]\d?\d?\.\d{{3}}\Z){syntax.NUMBER}|[+-]?\d+,(\d\d?|\d{{4,}})"
_LINE_WITH_A_HASHTAG = re.compile(r'\n((#|%|//)\w[^"\n]*)$', re.MULTILINE)


class Block(NamedTuple):
    lines: Iterable[int]  # the line number of each row
    columns: list[pa.Array]  # as text


def parse(first_line: int, block: str, layout: Layout, *, allow_extra_cells: bool) -> Block:
    if not layout.has_numeric_ids:
        _refuse_hashtags(first_line, block, layout)
    # An accent may be stored as one character or as two, and that must not make two ids of one.
    block = unicodedata.normalize("NFC", block)
    block, delimiter = syntax.as_csv(block, layout.delimiter)
    columns = _with_arrow(block, delimiter, layout)
    if columns is None and delimiter == " ":
        columns = _with_arrow(syntax.without_padding(block), delimiter, layout)
    if columns is None:
        return _row_by_row(first_line, block, delimiter, layout, allow_extra_cells)
    return Block(range(first_line, first_line + len(columns[0])), columns)


def _refuse_hashtags(first_line: int, block: str, layout: Layout) -> None:
    """Where ids are names, a line such as "#python,bob" could be a row just as well as a comment."""
    if not any(mark in block for mark in "#%/"):
        return
    for match in _LINE_WITH_A_HASHTAG.finditer(f"\n{block}"):
        if len(match[1].split(layout.delimiter)) == layout.width:
            line = first_line + block.count("\n", 0, match.start())
            raise ValueError(f"line {line}: {match[1][:60]!r} may be a row or a comment: quote it, or add a space")


def _with_arrow(block: str, delimiter: str, layout: Layout) -> list[pa.Array] | None:
    """Returns None unless each line is one row of the layout's width, with a plain value in each column taken."""
    names = [str(column) for column in range(layout.width)]
    reading = ReadOptions(column_names=names, use_threads=False, block_size=4 * len(block) + 1)
    as_text = ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
    try:
        table = read_csv(pa.py_buffer(block.encode()), reading, ParseOptions(delimiter=delimiter), as_text)
    except ValueError:
        return None
    line_count = text.count_line_ends(block.removesuffix("\n")) + 1
    if len(table) != line_count or max(layout.columns) >= layout.width:
        return None
    if delimiter == " " and any(map(_has_an_empty_cell, table.columns)):  # from padding, which shifts the columns
        return None
    columns = [pc.utf8_trim_whitespace(table[column].combine_chunks()) for column in layout.columns]
    if any(map(_has_an_empty_cell, columns)):
        return None
    if '"' in block and any(pc.any(pc.starts_with(column, '"')).as_py() for column in columns):
        return None  # Arrow leaves the quotes on a cell that has a space before them
    return columns


def _has_an_empty_cell(column: pa.Array) -> bool:
    return bool(pc.min(pc.binary_length(column)).as_py() == 0)


def _row_by_row(first_line: int, block: str, delimiter: str, layout: Layout, allow_extra_cells: bool) -> Block:
    lines = []
    columns: list[list[bytes]] = [[] for _ in layout.columns]
    least_cells = max(layout.columns) + 1
    has_open_quotes = any(line.count('"') % 2 for line in block.split("\n"))  # a stray one must not swallow rows
    for line, row in syntax.rows(first_line, block, delimiter, strict=has_open_quotes):
        if len(row) < least_cells:
            separator = "spaces" if delimiter == " " else repr(layout.delimiter)
            raise ValueError(f"line {line}: expected {least_cells} columns separated by {separator}")
        if len(row) > layout.width and not allow_extra_cells and _may_have_a_third_id(row, layout):
            raise ValueError(f"line {line}: {len(row)} cells for {layout.width} columns: number them with --columns")
        if not row[layout.columns[0]] or not row[layout.columns[1]]:
            raise ValueError(f"line {line}: an id is empty")
        lines.append(line)
        for cells, column in zip(columns, layout.columns, strict=True):
            cells.append(row[column].encode(errors="surrogateescape"))
    return Block(np.array(lines), [pa.array(cells, pa.binary()) for cells in columns])


def _may_have_a_third_id(row: syntax.Row, layout: Layout) -> bool:
    """A row that is too long may list a vertex's neighbours, or hold a name that has the delimiter in it."""
    if layout.has_numeric_ids:
        return re.fullmatch(r"\d{1,8}", row[layout.width]) is not None  # a longer number is a timestamp
    after_the_ids = max(layout.columns[:2]) + 1
    return after_the_ids < len(row) and re.match(r"[^\W\d]", row[after_the_ids]) is not None  # it starts with a letter


def ratings(block: Block) -> NDArray[np.float32]:
    """Converts the third column. Whatever Arrow cannot convert is either a decimal comma or a mistake."""
    column = block.columns[2]
    with contextlib.suppress(ValueError):
        values = column.cast(pa.float64()).to_numpy()
        if (abs(values) < MAX_RATING).all():
            return np.asarray(values, np.float32)

    cells = [cell.decode(errors="replace") for cell in column.cast(pa.binary()).to_pylist()]
    has_commas = any("," in cell for cell in cells)
    pattern = re.compile(_RATING_AMONG_COMMAS if has_commas else syntax.NUMBER, re.ASCII)
    values = []
    for line, cell in zip(block.lines, cells, strict=True):
        if not pattern.fullmatch(cell) or abs(value := float(cell.replace(",", "."))) >= MAX_RATING:
            raise ValueError(f"line {line}: {cell[:60]!r} is not a rating: give a number")
        values.append(value)
    return np.array(values, np.float32)
