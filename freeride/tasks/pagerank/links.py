"""A graph as PageRank reads it: for each vertex, the vertices that link to it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from freeride import FreeRideError
from freeride.tasks.files.checks import MAX_ROWS

if TYPE_CHECKING:
    from freeride.tasks.files.graphs import Graph

_CHUNK = 2**22


@dataclass(frozen=True)
class Links:
    """Vertices are renumbered by falling in-degree.

    Neighbouring rows are then equally long, and the ranks that are read most lie together.
    """

    order: NDArray[Any]  # the file's index of each vertex
    offsets: NDArray[np.int32]
    sources: NDArray[np.int32]
    share_per_link: NDArray[np.float64]  # 1 / out-degree, or 0 for a vertex with no links out

    @classmethod
    def build(cls, graph: "Graph", *, undirected: bool = False) -> "Links":
        count = len(graph.vertices)
        directions = [(graph.sources, graph.targets)]
        if undirected:
            directions.append((graph.targets, graph.sources))
        if len(graph.sources) * len(directions) > MAX_ROWS:
            raise FreeRideError(f"the graph is over the limit of {MAX_ROWS:,} directed edges")
        in_degree = np.zeros(count, int)
        for _, targets in directions:
            in_degree += np.bincount(targets, minlength=count)
        order = np.argsort(-in_degree, kind="stable")
        new_index = np.empty(count, np.uint32)
        new_index[order] = np.arange(count, dtype=np.uint32)

        # Each edge becomes a 64-bit key, with its target in the high half. One sort then groups rows and finds repeats.
        halves = np.empty((len(directions), len(graph.sources), 2), np.uint32)
        for part, (sources, targets) in zip(halves, directions, strict=True):
            for start in range(0, len(sources), _CHUNK):
                chunk = slice(start, start + _CHUNK)
                part[chunk, 0] = new_index[sources[chunk]]
                part[chunk, 1] = new_index[targets[chunk]]
        keys = halves.reshape(-1).view("<u8")
        keys.sort()
        is_first = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
        starts = keys.searchsorted(np.arange(count + 1, dtype=np.uint64) << np.uint64(32))
        repeats_before = np.flatnonzero(~is_first).searchsorted(starts)
        offsets = (starts - repeats_before).astype(np.int32)
        low_halves = keys.view(np.int32)[::2]
        link_sources = low_halves[is_first]
        out_degree = np.bincount(link_sources, minlength=count)
        share_per_link = np.divide(1.0, out_degree, out=np.zeros(count), where=out_degree > 0)
        return cls(order, offsets, link_sources, share_per_link)
