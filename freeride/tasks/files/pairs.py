"""Parses rows of two ids and perhaps a rating: with Arrow where a block is a regular table, and else row by row."""

import contextlib
import itertools
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from freeride.tasks.files import formats, layout, text

BLOCK_CHARACTERS = 2**20
LONGEST_LINE = 2**16
_PLAIN_INTEGER = r"^(0|[1-9]\d{0,17})$"
_BESIDE_COMMAS = rf"(?![1-9]\d?\d?\.\d{{3}}\Z){layout.NUMBER}|[+-]?\d+,(\d\d?|\d{{4,}})"  # 1,234 and 1.234 are unclear


class Pairs:
    """`ids` holds two codes a row. A plain integer id stands for itself, and names[i] is coded as -1 - i."""

    def __init__(self, path: Path, count: int, chosen: list[str]) -> None:
        blocks = text.blocks(path, BLOCK_CHARACTERS, LONGEST_LINE)
        _, top = next(blocks, (1, ""))
        self.format = formats.identify(top, may_be_any_table=bool(chosen))
        self.layout = layout.Layout(*_below(self.format.header_lines, self.format.as_table(top)), count, chosen)
        self._may_be_ragged = bool(self.format.kind) or "".join(chosen).isdecimal()
        self._lines: list[Any] = []
        self.ratings: list[NDArray[np.float32]] = []
        self.names, coded = pa.array([], pa.large_binary()), [np.empty(0, np.int32)]  # an id need not be UTF-8
        parsed = itertools.starmap(self._parse, itertools.chain([_below(self.layout.lines_above, top)], blocks))
        # The known names are hashed again with each batch, so batches grow with them.
        while batch := list(itertools.islice(parsed, max(128, self.names.nbytes >> 18) if self.names else 1)):
            codes = self._encode(pa.concat_arrays([self.names, *batch]))
            coded.append(codes.astype(np.int32 if codes.max(initial=0) < 2**31 else np.int64))
        self.ids: NDArray[Any] = np.concatenate(coded).reshape(-1, 2)
        self.texts = [name.decode("utf-8", "surrogateescape") for name in self.names.to_numpy(zero_copy_only=False)]

    def refuse(self, is_wrong: NDArray[np.bool_], cause: str) -> None:
        """Names the first id that is marked, if any is."""
        if is_wrong.any():
            line = next(itertools.islice(itertools.chain(*self._lines), int(is_wrong.argmax()) // 2, None))
            code = int(self.ids.flat[is_wrong.argmax()])
            raise ValueError(f"line {line}: {code if code >= 0 else self.texts[-1 - code][:60]!r} {cause}")

    def matching(self, pattern: str) -> NDArray[np.bool_]:
        """Marks the ids that are names of this form."""
        return np.isin(self.ids, -1 - np.flatnonzero(pc.match_substring_regex(self.names, f"^(?:{pattern})$")))

    def _parse(self, line: int, block: str) -> Any:
        """Returns the ids as text, row by row."""
        for tag in () if self.layout.has_numeric_ids else re.finditer(r'(?m)\n((#|%|//)\w[^"\n]*)$', f"\n{block}"):
            if len(tag[1].split(self.layout.delimiter)) == self.layout.width:
                line += block.count("\n", 0, tag.start())
                raise ValueError(f"line {line}: {tag[1][:60]!r} may be a row or a comment: quote it, or add a space")
        # An accent may be stored as one character or as two, and that must not split an id.
        table = layout.as_csv(unicodedata.normalize("NFC", self.format.as_table(block)), self.layout.delimiter)
        lines, columns = self._with_arrow(line, *table) or self._row_by_row(line, *table)
        self._lines.append(lines)
        self.ratings += [_ratings(lines, column) for column in columns[2:]]
        row_order = np.arange(2 * len(lines)).reshape(2, -1).T.ravel()
        return pa.concat_arrays(columns[:2]).take(row_order).cast(self.names.type)

    def _with_arrow(self, line: int, block: str, delimiter: str) -> tuple[Any, list[Any]] | None:
        names = list(map(str, range(self.layout.width)))
        reading = ReadOptions(column_names=names, use_threads=False, block_size=4 * len(block) + 1)
        as_text = ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        with contextlib.suppress(ValueError, IndexError):
            table = read_csv(pa.py_buffer(block.encode()), reading, ParseOptions(delimiter=delimiter), as_text)
            columns = [pc.utf8_trim_whitespace(table[index].combine_chunks()) for index in self.layout.columns]
            is_plain = all((pc.min(column).as_py() or "") >= "#" for column in columns)  # not empty, nor still quoted
            if is_plain and len(table) == block.count("\n", 0, -1) + 1:
                return range(line, line + len(table)), columns
        return None

    def _row_by_row(self, first_line: int, block: str, delimiter: str) -> tuple[Any, list[Any]]:
        columns, width = self.layout.columns, self.layout.width
        # A row that is too long may list a vertex's neighbours, or hold a name that has a delimiter in it.
        place, another_id = (width, r"\d{1,8}\Z") if self.layout.has_numeric_ids else (max(columns[:2]) + 1, r"[^\W\d]")
        lines, taken = [], []
        has_open_quotes = any(line.count('"') % 2 for line in block.split("\n"))  # a stray one must not swallow rows
        for line, row in layout.rows(first_line, block, delimiter, strict=has_open_quotes):
            if len(row) <= max(columns):
                between = "spaces" if delimiter == " " else repr(self.layout.delimiter)
                raise ValueError(f"line {line}: expected {max(columns) + 1} columns separated by {between}")
            if len(row) > max(width, place) and not self._may_be_ragged and re.match(another_id, row[place]):
                raise ValueError(f"line {line}: {len(row)} cells for {width} columns: number them with --columns")
            if not (row[columns[0]] and row[columns[1]]):
                raise ValueError(f"line {line}: an id is empty")
            lines.append(line)
            taken += [row[index].encode(errors="surrogateescape") for index in columns]
        return np.array(lines), [pa.array(taken[start :: len(columns)], pa.binary()) for start in range(len(columns))]

    def _encode(self, texts: Any) -> NDArray[np.int64]:
        """`texts` starts with the known names, so that they keep their codes."""
        if all(pc.all(pc.match_substring_regex(part, _PLAIN_INTEGER)).as_py() for part in (texts[:99], texts)):
            return np.asarray(texts.cast(pa.int64()))
        known_count, encoded = len(self.names), texts.dictionary_encode()
        self.names, codes = encoded.dictionary, -1 - np.arange(len(encoded.dictionary))
        is_integer = pc.match_substring_regex(self.names, _PLAIN_INTEGER)
        codes[np.asarray(is_integer)] = self.names.filter(is_integer).cast(pa.int64())
        return np.asarray(pc.take(codes, encoded.indices[known_count:]))


def _below(line: int, top: str) -> tuple[int, str]:
    return line + 1, "".join(top.split("\n", line)[line:])


def _ratings(lines: Any, column: Any) -> NDArray[np.float32]:
    with contextlib.suppress(ValueError):
        if (abs(values := column.cast(pa.float64()).to_numpy()) < 1e38).all():
            return np.asarray(values, np.float32)
    texts = [cell.decode(errors="replace") for cell in column.cast(pa.binary()).to_pylist()]
    rating = re.compile(_BESIDE_COMMAS if "," in "".join(texts) else layout.NUMBER, re.ASCII)
    for line, cell in zip(lines, texts, strict=True):
        if not rating.fullmatch(cell) or abs(float(cell.replace(",", "."))) >= 1e38:
            raise ValueError(f"line {line}: {cell[:60]!r} is not a rating: give a number")
    return np.array([float(cell.replace(",", ".")) for cell in texts], np.float32)
