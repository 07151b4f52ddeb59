"""Edge lists and ratings, checked as a whole, with their ids numbered from 0."""

import statistics
import sys
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from freeride import FreeRideError
from freeride.tasks.files import checks, formats, layout
from freeride.tasks.files.pairs import Pairs


@dataclass(frozen=True)
class Ids:
    codes: NDArray[np.int64]  # of each index, rising: an integer id stands for itself, and names[i] is -1 - i
    names: list[str]

    def __len__(self) -> int:
        return len(self.codes)

    def texts(self, indices: NDArray[Any] | slice = slice(None)) -> list[str]:
        return [str(code) if code >= 0 else self.names[-1 - code] for code in self.codes[indices].tolist()]


class Ratings(NamedTuple):
    users: NDArray[np.int32]
    items: NDArray[np.int32]
    values: NDArray[np.float32]
    user_ids: Ids
    item_ids: Ids


class Graph(NamedTuple):
    sources: NDArray[np.int32]
    targets: NDArray[np.int32]
    vertices: Ids


def read_graph(path: Path, *, names: bool = False, columns: str | None = None) -> Graph:
    if path.is_file() and np.fromfile(path, "S6", 1).tobytes() == b"\x93NUMPY":
        return _read_npy(path)
    pairs = _read(path, 2, names, columns)
    ends, sizes = pairs.ids, pairs.format.sizes
    if "bip" in pairs.format.kind:
        first_count = sizes[0] if sizes else int(ends[:, 0].max())
        print(f"The graph is bipartite, so {first_count:,} is added to the ids in its second column")
        ends, sizes = ends + np.array([0, first_count]), sizes and (first_count, sum(sizes))
    ends, vertices = (ends - 1, Ids(np.arange(1, max(sizes) + 1), [])) if sizes else _number(ends, pairs.texts)
    ends = np.concatenate([ends, ends[:, ::-1]]) if pairs.format.kind & formats.UNDIRECTED else ends
    return Graph(ends[:, 0], ends[:, 1], vertices)


def read_ratings(path: Path, *, names: bool = False, columns: str | None = None) -> Ratings:
    pairs = _read(path, 3, names, columns)
    ids, values = pairs.ids, np.concatenate(pairs.ratings)
    if pairs.format.kind & {"symmetric", "skew-symmetric", "hermitian"}:
        mirrored, sign = ids[:, 0] != ids[:, 1], -1 if "skew-symmetric" in pairs.format.kind else 1
        ids, values = np.concatenate([ids, ids[mirrored, ::-1]]), np.append(values, sign * values[mirrored])
    (users, user_ids), (items, item_ids) = _number(ids[:, 0], pairs.texts), _number(ids[:, 1], pairs.texts)
    return Ratings(users, items, values, user_ids, item_ids)


def _read(path: Path, count: int, names: bool, columns: str | None) -> Pairs:
    try:
        pairs = Pairs(path, count, checks.column_choice(columns, count))
        _check_counts(pairs, must_be_a_graph=count == 2 and not columns)
        if pairs.texts and not names:
            _check_names(pairs)
    except ValueError as error:
        raise FreeRideError(f"{path}, {error}") from error
    headings = {index: f" {name!r}" for index, name in enumerate(pairs.layout.header)}
    taken = ", ".join(f"{index + 1}{headings.get(index, '')}" for index in pairs.layout.columns)
    print(f"Read {len(pairs.ids):,} rows of {path.name!r} as {pairs.format.name}, from the columns {taken}")
    return pairs


def _check_counts(pairs: Pairs, *, must_be_a_graph: bool) -> None:
    ids, (_, kind, line, stated_rows, sizes) = pairs.ids, pairs.format
    if max(len(ids), stated_rows or 0) > checks.MAX_ROWS or max(sizes or [0]) > checks.MAX_MATRIX_SIDE:
        raise ValueError(f"line 1: the limits are {checks.MAX_ROWS:,} rows and a side of {checks.MAX_MATRIX_SIDE:,}")
    if len(ids) < (stated_rows or 0) or (sizes and len(ids) != stated_rows):
        raise ValueError(f"line {line}: the header states {stated_rows:,} rows, and the file has {len(ids):,}")
    if not len(ids) and not (sizes and must_be_a_graph):
        raise ValueError(f"line {pairs.layout.lines_above + 1}: no data rows: each needs two ids, and for sgd a rating")
    if sizes:
        pairs.refuse((ids < 1) | (ids > sizes), f"is outside the header's {sizes[0]:,} by {sizes[1]:,}")
    if must_be_a_graph and sizes and sizes[0] != sizes[1] and "bip" not in kind:
        raise ValueError(f"line {line}: not square: if rows and columns are the same vertices, pass --columns 1,2")
    if must_be_a_graph and not kind and ids[0, 1] == len(ids) - 1 > 2 and ids[0, 0] >= ids[1:].max():
        pairs.refuse(ids[:1] >= 0, "may count the vertices: remove the line, or pass --columns 1,2 if it is an edge")


def _check_names(pairs: Pairs) -> None:
    ids, advice = pairs.ids, "remove it, or pass --names to take every id as it is written"
    pairs.refuse(pairs.matching(layout.SPREADSHEET_ERROR), f"is a spreadsheet's error: {advice}")
    is_word, is_gap = (ids < 0) & ~pairs.matching(layout.NUMBER), pairs.matching(layout.NO_ID)
    is_rare = np.count_nonzero(is_word[:, 0] | is_word[:, 1]) <= max(1, len(ids) // 100) < len(ids) - 1
    pairs.refuse(is_word if is_rare else is_gap & ~(is_word & ~is_gap).any(0), f"stands among numeric ids: {advice}")
    if not is_word.any() and (ids >= 0).any():
        pairs.refuse(pairs.matching(".*[.eE].*"), f"stands among whole-number ids: {advice}")
    if pairs.layout.header:
        is_heading = np.isin(ids, [-1 - at for at, name in enumerate(pairs.texts) if name in pairs.layout.header])
        pairs.refuse(is_heading & is_heading[:, ::-1], f"repeats the header: {advice}")
    elif not pairs.ratings and len(pairs.texts) < ids.size and np.isin(ids, ids[0]).sum() == 2:
        is_heading = pairs.matching(r"[A-Za-z]\D*[12]?")[:1]
        pairs.refuse(is_heading & is_heading[:, ::-1], "may be a header: give the names to --columns, or pass --names")
    plain = unicodedata.normalize("NFKC", "\0".join([*pairs.texts, ""])).casefold().replace(".\0", "\0").split("\0")
    if plain[:-1] != pairs.texts and len(set(plain)) < len(plain) and (shared := statistics.mode(plain)):
        first, second, *_ = (name[:60] for name, key in zip(pairs.texts, plain, strict=False) if key == shared)
        print(f"warning: {first!r} and {second!r} look alike, and are taken as two ids", file=sys.stderr)


def _read_npy(path: Path) -> Graph:
    try:
        edges = np.load(path, mmap_mode="r", allow_pickle=False)
        if edges.dtype.kind not in "iu" or edges.shape[1:] != (2,) or edges.min() < 0 or edges.max() >= 2**63:
            raise ValueError(f"an edge array has the shape (edges, 2) and ids from 0 to 2^63 - 1, unlike {edges.shape}")
    except ValueError as error:
        raise FreeRideError(f"{path}: {error}") from error
    ends, vertices = _number(np.asarray(edges, edges.dtype.newbyteorder("=")), [])
    return Graph(ends[:, 0], ends[:, 1], vertices)


def _number(codes: NDArray[Any], names: list[str]) -> tuple[NDArray[np.int32], Ids]:
    low, high = int(codes.min(initial=0)), int(codes.max(initial=0))
    if high - low > max(2**22, codes.size):  # too sparse for a table
        distinct = pc.unique(codes.ravel()).sort()
        return np.reshape(pc.index_in(codes.ravel(), distinct), codes.shape), Ids(np.array(distinct, np.int64), names)
    table = np.zeros(high - low + 1, np.int32)  # a negative code counts from its end
    table[codes] = 1
    distinct = np.flatnonzero(np.roll(table, -low)) + low
    table[distinct] = np.arange(len(distinct))
    return table[codes], Ids(distinct, names)
