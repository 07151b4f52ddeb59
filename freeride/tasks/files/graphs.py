"""Reads edge lists and ratings, and numbers their ids from 0."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freeride import FreeRideError
from freeride.tasks.files import checks, ids, mistakes
from freeride.tasks.files.ids import Ids
from freeride.tasks.files.pairs import Pairs, read_pairs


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
    if _is_npy(path):
        return _read_npy(path)
    pairs = _read(path, 2, names, columns)
    codes, sizes = pairs.codes, pairs.format.sizes
    vertex_count = max(sizes) if sizes else None
    if pairs.format.is_bipartite:  # each side counts its vertices from 1
        first_count = sizes[0] if sizes else int(codes[:, 0].max())
        print(f"The graph is bipartite, so {first_count:,} is added to the ids in its second column")
        codes = codes + np.array([0, first_count])
        vertex_count = sum(sizes) if sizes else None
    if vertex_count is None:
        edges, vertices = ids.number(codes, pairs.names)
    else:  # the header's count includes the vertices that have no edge
        edges, vertices = codes - 1, Ids(np.arange(1, vertex_count + 1), [])
    if pairs.format.is_undirected:
        edges = np.concatenate([edges, edges[:, ::-1]])
    return Graph(edges[:, 0], edges[:, 1], vertices)


def read_ratings(path: Path, *, names: bool = False, columns: str | None = None) -> Ratings:
    pairs = _read(path, 3, names, columns)
    codes, values = pairs.codes, pairs.ratings
    if pairs.format.is_symmetric_matrix:  # the file holds only one of its two triangles
        is_off_the_diagonal = codes[:, 0] != codes[:, 1]
        sign = -1 if "skew-symmetric" in pairs.format.kind else 1
        codes = np.concatenate([codes, codes[is_off_the_diagonal, ::-1]])
        values = np.concatenate([values, sign * values[is_off_the_diagonal]])
    users, user_ids = ids.number(codes[:, 0], pairs.names)
    items, item_ids = ids.number(codes[:, 1], pairs.names)
    return Ratings(users, items, values, user_ids, item_ids)


def _read(path: Path, count: int, names: bool, columns: str | None) -> Pairs:
    is_a_graph = count == 2 and not columns  # with --columns, the user has said how the file is meant
    try:
        pairs = read_pairs(path, count, checks.column_choice(columns, count))
        mistakes.check_counts(pairs, is_a_graph=is_a_graph)
        if is_a_graph:
            mistakes.check_that_it_is_a_graph(pairs)
        if pairs.names and not names:
            mistakes.check_names(pairs)
    except ValueError as error:
        raise FreeRideError(f"{path}, {error}") from error
    taken = ", ".join(_describe(column, pairs.layout.header) for column in pairs.layout.columns)
    print(f"Read {len(pairs.codes):,} rows of {path.name!r} as {pairs.format.name}, from the columns {taken}")
    return pairs


def _describe(column: int, header: list[str]) -> str:
    return f"{column + 1} {header[column]!r}" if column < len(header) else f"{column + 1}"


def _is_npy(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return file.read(np.lib.format.MAGIC_LEN).startswith(np.lib.format.MAGIC_PREFIX)


def _read_npy(path: Path) -> Graph:
    try:
        codes = np.load(path, mmap_mode="r", allow_pickle=False)
        has_two_integers_a_row = codes.dtype.kind in "iu" and codes.shape[1:] == (2,)
        if not has_two_integers_a_row or codes.min() < 0 or codes.max() >= 2**63:
            raise ValueError(f"an edge array has the shape (edges, 2) and ids from 0 to 2^63 - 1, unlike {codes.shape}")
    except ValueError as error:
        raise FreeRideError(f"{path}: {error}") from error
    in_native_byte_order = np.asarray(codes, codes.dtype.newbyteorder("="))
    edges, vertices = ids.number(in_native_byte_order, [])
    return Graph(edges[:, 0], edges[:, 1], vertices)
