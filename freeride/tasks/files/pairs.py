"""Reads a file whose rows have two ids and perhaps a rating."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freeride.tasks.files import formats, ids, layout, parsing, text
from freeride.tasks.files.layout import Layout

BLOCK_CHARACTERS = 2**20
LONGEST_LINE = 2**16


@dataclass(frozen=True)
class Pairs:
    format: formats.Format
    layout: Layout
    codes: NDArray[Any]  # two for each row; the module `ids` says what they stand for
    names: list[str]
    names_in_arrow: pa.Array  # the same, for searches
    ratings: NDArray[np.float32]  # empty if none were asked for
    lines_by_block: list[Iterable[int]]

    def line_of(self, row: int) -> int:
        lines = itertools.chain.from_iterable(self.lines_by_block)
        return next(itertools.islice(lines, row, None))


def read_pairs(path: Path, count: int, chosen: list[str]) -> Pairs:
    """Reads `count` columns. `chosen` has the words of --columns. A ValueError names the line that is at fault."""
    blocks = text.blocks(path, BLOCK_CHARACTERS, LONGEST_LINE)
    _, top = next(blocks, (1, ""))
    file_format = formats.identify(top)
    if not file_format.header_lines and not chosen:
        formats.refuse_other_formats(top)
    first_line, table_top = _below(file_format.header_lines, file_format.as_table(top))
    table_layout = layout.detect(first_line, table_top, count, chosen)
    # An extra cell cannot mislead where a graph format or the user's numbers say which cells the ids are.
    allow_extra_cells = file_format.header_lines > 0 or "".join(chosen).isdecimal()

    coder = ids.Coder()
    ratings = [np.empty(0, np.float32)]
    lines_by_block = []
    for line, block in itertools.chain([_below(table_layout.lines_above, top)], blocks):
        parsed = parsing.parse(line, file_format.as_table(block), table_layout, allow_extra_cells=allow_extra_cells)
        lines_by_block.append(parsed.lines)
        coder.add(parsed.columns[0], parsed.columns[1])
        if count == 3:
            ratings.append(parsing.ratings(parsed))
    codes = coder.finish()
    names = coder.name_texts()
    return Pairs(file_format, table_layout, codes, names, coder.names, np.concatenate(ratings), lines_by_block)


def _below(line_count: int, top: str) -> tuple[int, str]:
    """Leaves out the first lines of a file, and returns the rest with the number of its first line."""
    rest = top.split("\n", line_count)[line_count:]
    return line_count + 1, "".join(rest)
