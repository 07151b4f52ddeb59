"""The longest launch on inputs of awkward shapes. They have no peer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

from freeride.tasks.files.graphs import Graph, Ids, Ratings
from freeride.tasks.pagerank.links import Links
from freeride.tasks.pagerank.solvers import GpuSolver, layout_for_this_gpu
from freeride.tasks.resize.resamplers import GpuResampler, pitch_of
from freeride.tasks.sgd.model import Model
from freeride.tasks.sgd.runs import Runs
from freeride.tasks.sgd.trainers import GpuTrainer
from kernel_cases import timing

Build = Callable[[], Callable[[], object]]


def _star(*, double: bool) -> Build:
    leaves = np.arange(1, 2**24, dtype=np.int32)
    links = Links.build(Graph(leaves, 0 * leaves, Ids(np.arange(2**24), [])), undirected=True)
    layout = layout_for_this_gpu(links, double=double)
    return lambda: GpuSolver(links, layout, 0.85, double=double).iterate


def _factorisation(users: int, items: int, rank: int) -> Build:
    random, count = np.random.default_rng(0), 4 * 10**6
    ids = (random.integers(size, size=count, dtype=np.int32) for size in (users, items))
    data = Ratings(*ids, random.random(count, np.float32), Ids(np.arange(users), []), Ids(np.arange(items), []))
    model, runs = Model.start(data, rank, 0), Runs.build(data, 0)
    return lambda: functools.partial(GpuTrainer(model, runs, 0.1).train, 0, 0.01)


def _resizing(source: tuple[int, int], target: tuple[int, int], channels: int) -> Build:
    def build() -> Callable[[], object]:
        image = cupy.random.randint(256, size=(1, source[1], pitch_of(source[0], channels)), dtype=np.uint8)
        return functools.partial(GpuResampler(target, "lanczos").resize_batch, image, source[0], channels)

    return build


_MAKERS: dict[str, Callable[[], Build]] = {
    "pagerank, a star of 17M vertices": functools.partial(_star, double=False),
    "pagerank, the star in double precision": functools.partial(_star, double=True),
    "sgd, rank 512": functools.partial(_factorisation, 50_000, 50_000, 512),
    "sgd, rank 1, ten items": functools.partial(_factorisation, 10**6, 10, 1),
    "resize, 134M pixels to 1/63": functools.partial(_resizing, (11584, 11584), (184, 184), 4),
    "resize, 100 x 100 to 134M pixels": functools.partial(_resizing, (100, 100), (16383, 8192), 4),
    "resize, a strip of 1M x 100": functools.partial(_resizing, (10**6, 100), (16383, 50), 3),
}
CASES = tuple(_MAKERS)


def prepare(case: str) -> Build:
    return _MAKERS[case]()


def measure(case: str, build: Build) -> Iterator[dict[str, Any]]:
    yield {"case": case, "longest_launch_us": timing.longest_launch_us(build)}
