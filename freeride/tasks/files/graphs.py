"""Edge lists and ratings, from text, Matrix Market or .npy, with their ids numbered from 0."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freeride import FreeRideError
from freeride.tasks.files import text
from freeride.tasks.files.pairs import MAX_ROWS, Pairs, read_pairs

MAX_MATRIX_SIDE = 2**28
_NPY_BLOCK_ROWS = 2**22

Indices = NDArray[np.int32]


@dataclass(frozen=True)
class Ids:
    """The ids as the file has them; index i is the one coded as `codes[i]`, which rise."""

    codes: NDArray[np.int64]
    names: list[str]

    def __len__(self) -> int:
        return len(self.codes)

    def texts(self, indices: NDArray[Any] | slice = slice(None)) -> list[str]:
        return [str(code) if code >= 0 else self.names[-1 - code] for code in self.codes[indices].tolist()]

    def as_array(self) -> NDArray[Any]:
        """Integers if every id is one, else strings."""
        return self.codes if self.codes[0] >= 0 else np.array(self.texts())

    def places_in(self, other: "Ids") -> NDArray[Any]:
        """The index in `other` of each id, or -1."""
        code_of = {name: -1 - index for index, name in enumerate(other.names)}
        codes, named = self.codes.copy(), self.codes < 0
        codes[named] = [code_of.get(self.names[-1 - code], -(2**62)) for code in codes[named].tolist()]
        places = np.minimum(other.codes.searchsorted(codes), len(other) - 1)
        return np.where(other.codes[places] == codes, places, -1)


@dataclass(frozen=True)
class Ratings:
    users: Indices
    items: Indices
    values: NDArray[np.float32]
    user_ids: Ids
    item_ids: Ids


@dataclass(frozen=True)
class Graph:
    sources: Indices
    targets: Indices
    vertices: Ids


def read_graph(path: Path, *, names: bool = False) -> Graph:
    pairs, side = _read(path, with_values=False, names=names)
    codes = np.arange(1, side + 1) if side else _distinct(pairs.first + pairs.second)  # a matrix has lone vertices
    return Graph(_number(pairs.first, codes), _number(pairs.second, codes), Ids(codes, list(pairs.names)))


def read_ratings(path: Path, *, names: bool = False) -> Ratings:
    pairs, _ = _read(path, with_values=True, names=names)
    user_ids, item_ids = (Ids(_distinct(blocks), list(pairs.names)) for blocks in (pairs.first, pairs.second))
    users, items = _number(pairs.first, user_ids.codes), _number(pairs.second, item_ids.codes)
    return Ratings(users, items, np.concatenate(pairs.values), user_ids, item_ids)


def _read(path: Path, *, with_values: bool, names: bool) -> tuple[Pairs, int]:
    """Also returns the number of vertices, if the file states it."""
    start = b""
    if path.is_file():  # a pipe can be read only once, so it must hold plain rows
        with text.open_bytes(path) as file:
            start = file.read(32).removeprefix(b"\xef\xbb\xbf")
    try:
        if start.lower().startswith(b"%%matrixmarket"):
            return _read_matrix_market(path, with_values)
        if start.startswith(b"\x93NUMPY"):
            return _read_npy(path, with_values), 0
    except (ValueError, OverflowError, RuntimeError) as error:
        raise FreeRideError(f"{path}: {error}") from error
    return read_pairs(path, with_values=with_values, names=names), 0


def _read_matrix_market(path: Path, with_values: bool) -> tuple[Pairs, int]:
    import scipy.io

    with text.open_forward(path) as stream:
        rows, columns, entries, form, number_field, _ = scipy.io.mminfo(stream)
    if form != "coordinate" or number_field == "complex" or (with_values and number_field == "pattern"):
        raise ValueError(f"a matrix in {form} {number_field} form has no {'ratings' if with_values else 'edge list'}")
    if not 0 < max(rows, columns) <= MAX_MATRIX_SIDE or entries > MAX_ROWS // 2:
        raise ValueError(f"the limits are {MAX_MATRIX_SIDE:,} rows or columns and {MAX_ROWS // 2:,} entries")
    with text.open_forward(path) as stream:
        matrix = scipy.io.mmread(stream)
    if with_values and not np.isfinite(matrix.data).all():
        raise ValueError("a rating is not a finite number")
    if with_values and not matrix.nnz:
        raise ValueError("the matrix has no entries")
    pairs = Pairs()
    pairs.add(matrix.row + 1, matrix.col + 1, matrix.data if with_values else None)
    return pairs, max(rows, columns)


def _read_npy(path: Path, with_values: bool) -> Pairs:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    if with_values or array.dtype.kind not in "iu" or array.shape[1:] != (2,) or not 0 < len(array) <= MAX_ROWS:
        raise ValueError(f"an edge array holds integers and has the shape (edges, 2), not {array.dtype} {array.shape}")
    pairs = Pairs()
    for start in range(0, len(array), _NPY_BLOCK_ROWS):
        block = array[start : start + _NPY_BLOCK_ROWS]
        if block.min() < 0 or block.max() >= 2**63:
            raise ValueError("ids must be from 0 to 2^63 - 1")
        pairs.add(block[:, 0], block[:, 1])
    return pairs


def _distinct(blocks: list[NDArray[Any]]) -> NDArray[np.int64]:
    low, high = min(int(block.min(initial=0)) for block in blocks), max(int(block.max(initial=0)) for block in blocks)
    if high - low < max(2**22, sum(map(len, blocks))):
        present = np.zeros(high - low + 1, bool)
        for block in blocks:
            present[block.astype(np.int64) - low] = True
        return np.flatnonzero(present) + low
    found, pending = np.empty(0, np.int64), 0
    for end in range(1, len(blocks) + 1):
        if end == len(blocks) or sum(map(len, blocks[pending:end])) > max(len(found), 2**24):
            merged = np.concatenate([found, *blocks[pending:end]])
            merged.sort()
            found, pending = merged[np.append(True, merged[1:] != merged[:-1])], end
    return found


def _number(blocks: list[NDArray[Any]], codes: NDArray[np.int64]) -> Indices:
    """Empties `blocks` as it goes, so that the data is never held twice."""
    indices = np.empty(sum(map(len, blocks)), np.int32)
    low, high = int(codes[0]), int(codes[-1])
    table = None
    if high - low < max(2**22, len(indices)):
        table = np.zeros(high - low + 1, np.int32)
        table[codes - low] = np.arange(len(codes), dtype=np.int32)
    end = len(indices)
    while blocks:
        block = blocks.pop().astype(np.int64)
        part = indices[end - len(block) : end]
        end -= len(block)
        if table is not None:
            part[:] = table[block - low]
        else:
            order = block.argsort()  # sorted keys search several times faster
            part[order] = codes.searchsorted(block[order])
    return indices
