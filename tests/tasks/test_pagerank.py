import csv
from pathlib import Path

import networkx
import numpy as np
import pytest

from freeride import FreeRideError
from freeride.demo.side_work import rmat_edges
from freeride.tasks.files.graphs import Graph
from freeride.tasks.files.ids import Ids
from freeride.tasks.pagerank import layout, solvers
from freeride.tasks.pagerank.links import Links
from tests.helpers import BACKENDS, run_alone, shared_file

pytestmark = pytest.mark.lane("untimed")


def ranks_of(graph, *options, backend="cpu"):
    run_alone("pagerank", graph, "--out", "out/ranks.csv", *options, backend=backend)
    with open("out/ranks.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["vertex", "rank"]
    return {vertex: float(rank) for vertex, rank in rows}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("options", "kind", "damping", "within"),
    [
        ([], networkx.DiGraph, 0.85, 1e-6),
        (["--undirected", "--damping", "0.5"], networkx.Graph, 0.5, 1e-6),
        (["--tolerance", "1e-11"], networkx.DiGraph, 0.85, 1e-10),
    ],
)
def test_agrees_with_networkx(backend, options, kind, damping, within):
    """The graph has repeated edges, loops, dangling vertices, and both short and very long rows."""
    edges = rmat_edges(13)
    np.savetxt("edges.txt", edges, "%d")
    expected = networkx.pagerank(kind(edges.tolist()), damping, tol=1e-16, max_iter=1000)
    found = ranks_of("edges.txt", *options, backend=backend)
    assert len(found) == len(expected)
    assert sum(abs(found[str(vertex)] - rank) for vertex, rank in expected.items()) < within
    assert list(found.values()) == sorted(found.values(), reverse=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_wiki_vote(backend):
    found = ranks_of(shared_file("wiki-vote.txt"), backend=backend)
    assert len(found) == 7115
    assert dict(list(found.items())[:3]) == pytest.approx(
        {"4037": 0.0046072, "15": 0.0036799, "6634": 0.0035869}, abs=1e-7
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_ldbc(backend):
    expected = dict(line.split() for line in shared_file("ldbc-example-directed-PR").read_text().splitlines())
    found = ranks_of(shared_file("ldbc-example-directed.e"), "--iterations", "2", backend=backend)
    assert found == pytest.approx({vertex: float(rank) for vertex, rank in expected.items()}, rel=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_iteration_by_hand(backend):
    Path("edges.txt").write_text("1 2\n")
    assert ranks_of("edges.txt", "--iterations", "1", "--damping", "0.8", backend=backend) == pytest.approx(
        {"1": 0.3, "2": 0.7}
    )


def shaped_graph(shape, count):
    ring = np.column_stack([np.arange(count), np.roll(np.arange(count), 1)])
    star = np.column_stack([np.arange(0, count, 2), np.zeros((count + 1) // 2, int)])
    shapes = {"skewed": rmat_edges(count.bit_length() - 1), "ring": ring, "ring and star": np.vstack([ring, star])}
    edges = shapes[shape]
    return Links.build(Graph(edges[:, 0], edges[:, 1], Ids(np.arange(count), [])))


@pytest.mark.parametrize(("shape", "window"), [("skewed", 500), ("ring", 500), ("ring and star", 3)])
def test_launches_cover_every_link_once_and_none_is_long(shape, window):
    links = shaped_graph(shape, 2**13 + 5)
    made = layout.GpuLayout.build(links, window)
    core, scattered, found = made.core, made.scattered, []
    for first, end, first_window in core.shares(blocks=3, most_chunks=9000).reshape(-1, 3):
        assert end - first <= 9000 + layout.WARP
        windows = core.window_ends.searchsorted(np.arange(first, end), "right")
        assert first == end or windows[0] == first_window
        chunks, places = np.nonzero(core.places[first:end] != window)
        found += zip(
            core.rows[first + chunks], windows[chunks] * window + core.places[first + chunks, places], strict=True
        )
    for first, end in scattered.launches(5000):
        assert np.ptp(scattered.offsets[scattered.bundles[[first, end], 0]]) <= 5000 + layout.LONGEST_SCATTERED_ROW
        for first_row, log_lanes in scattered.bundles[first:end]:
            for row in range(first_row, min(first_row + (32 >> log_lanes), len(links.order))):
                found += [(row, source) for source in scattered.sources[slice(*scattered.offsets[row : row + 2])]]
    rows = np.repeat(np.arange(len(links.order)), np.diff(links.offsets))
    assert sorted(found) == list(zip(rows, links.sources, strict=True))
    assert np.diff(scattered.offsets).max() <= layout.LONGEST_SCATTERED_ROW


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["skewed", "ring", "ring and star"])
def test_the_kernels_follow_the_reference_over_many_windows(shape):
    links = shaped_graph(shape, 2**18 + 5)
    reference, ours = solvers.CpuSolver(links, 0.85), solvers.GpuSolver(links, layout.GpuLayout.build(links, 999), 0.85)
    for _ in range(4):
        reference.iterate()
        ours.iterate()
    np.testing.assert_allclose(ours.ranks(), reference.ranks(), rtol=1e-5, equal_nan=False)
    assert ours.last_change() == pytest.approx(reference.last_change(), abs=1e-6)


def test_an_id_does_not_become_a_formula():
    Path("edges.txt").write_text("=SUM(A1) @cmd\n-5 +x\n")
    assert ranks_of("edges.txt").keys() == {"'=SUM(A1)", "'@cmd", "-5", "'+x"}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--out", "edges.txt"], "is an input"),
        (["--out", "."], "is a folder"),
        (["--out", "edges.txt/ranks.csv"], "cannot write"),
        (["--damping", "1"], "below 1"),
        (["--tolerance", "1e-3", "--iterations", "3"], "not both"),
    ],
)
def test_bad_options(options, complaint):
    Path("edges.txt").write_text("1 2\n")
    with pytest.raises(FreeRideError, match=complaint):
        ranks_of("edges.txt", *options)
    assert Path("edges.txt").read_text() == "1 2\n"
