"""The `pagerank` task."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import freeride
from freeride.tasks import kernels
from freeride.tasks.files import checks
from freeride.tasks.files.output import atomic_csv, spreadsheet_text
from freeride.tasks.pagerank.links import Links
from freeride.tasks.pagerank.solvers import CpuSolver, GpuSolver, layout_for_this_gpu

if TYPE_CHECKING:
    from freeride.tasks.files.ids import Ids

DEFAULT_TOLERANCE = 1e-6
_ROWS_PER_WRITE = 2**16


def check(
    graph: Path,
    out: Path,
    damping: float,
    tolerance: float | None,
    iterations: int | None,
    columns: str | None,
    **_: object,
) -> None:
    checks.require_file(graph, checks.MAX_TEXT_BYTES)
    checks.require_output(out, graph)
    checks.require(0 <= damping < 1, "--damping must be at least 0 and below 1")
    checks.require(tolerance is None or iterations is None, "give --tolerance or --iterations, not both")
    checks.require(tolerance is None or 0 < tolerance < 1, "--tolerance must be above 0 and below 1")
    checks.require(iterations is None or 0 <= iterations < 2**62, "--iterations must be 0 or more")
    checks.column_choice(columns, 2)
    checks.require_modules("tasks", "scipy", "pyarrow", "xopen")


@freeride.task
def pagerank(
    ctx: freeride.Context,
    graph: Path,
    *,
    out: Path,
    damping: float = 0.85,
    tolerance: float | None = None,
    iterations: int | None = None,
    undirected: bool = False,
    names: bool = False,
    columns: str | None = None,
) -> None:
    """Ranks the vertices of an edge list, and writes vertex,rank from the highest down. A step is one iteration.

    It stops when the ranks are within --tolerance (1e-6) of the converged ones, summed over all vertices.
    --columns A,B gives the source and the target, as names from the header or numbers from 1.

    Example: freeride submit pagerank edges.txt --out ranks.csv
    """
    from freeride.tasks.files.graphs import read_graph

    edges = read_graph(graph, names=names, columns=columns)
    vertices = edges.vertices
    links = Links.build(edges, undirected=undirected)
    del edges
    print(f"{len(vertices):,} vertices, {len(links.sources):,} edges")
    tolerance = tolerance or DEFAULT_TOLERANCE
    solver: CpuSolver | GpuSolver
    if ctx.device == "cuda":
        kernels.require_cupy()
        double = tolerance < DEFAULT_TOLERANCE
        layout = layout_for_this_gpu(links, double=double)
        with ctx.setup():
            solver = GpuSolver(links, layout, damping, double=double)
    else:
        solver = CpuSolver(links, damping)

    # Each iteration multiplies the error by the damping or less. That gives both a number of iterations that is
    # always enough, and a bound on the error from the last change.
    enough = math.ceil(math.log(tolerance / 2, damping)) if damping else 1
    ctx.state(graph=checks.Unchanged(graph), solver=solver)
    for _ in ctx.steps(range(enough if iterations is None else iterations)):
        solver.iterate()
        if iterations is None and solver.last_change() * damping / (1 - damping) < tolerance / 2:
            break
    _write(out, vertices, links.order, solver.ranks())
    print(f"{solver.iterations} iterations; wrote {out}")


def _write(out: Path, vertices: "Ids", order: NDArray[Any], ranks: NDArray[Any]) -> None:
    by_rank = np.lexsort((order, -ranks))
    digits = 9 if ranks.dtype == np.float32 else 15
    with atomic_csv(out, ["vertex", "rank"]) as write_rows:
        for start in range(0, len(by_rank), _ROWS_PER_WRITE):
            rows = by_rank[start : start + _ROWS_PER_WRITE]
            cells = (f"{rank:.{digits}g}" for rank in ranks[rows].tolist())
            write_rows(zip(map(spreadsheet_text, vertices.texts(order[rows])), cells, strict=True))
