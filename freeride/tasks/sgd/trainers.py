"""The descent itself, in NumPy and in sgd.cu. Where two runs touch one row at once, the last write stands."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from freeride.tasks import kernels
from freeride.tasks.sgd.model import Model
from freeride.tasks.sgd.runs import RUN_LENGTH, Runs

THREADS = 256
THREADS_PER_SM = 1536
# These two bound a launch, so that the gate can stop it: by its traffic, and by its chain of dependent updates.
BYTES_PER_LAUNCH_AND_SM = 3_000_000
MOST_RUNS_IN_A_ROW = 6
LAUNCHES_PER_STEP = 16
MOST_WRITERS_OF_AN_ITEM = 3
CPU_FLOATS_PER_STEP = 2**14


def learning_rate_at(first: float, epoch: int, epochs: int) -> float:
    return first * (1 - 0.9 * epoch / epochs)


def _standardised(model: Model, runs: Runs) -> np.ndarray:
    return (runs.values - np.float32(model.mean)) / np.float32(model.deviation)


def _with_readers_marked(items: np.ndarray, at_once: int) -> np.ndarray:
    """Marks the ratings that will read their item without updating it, by inverting the bits of the item's index.

    When many runs write a popular item at once, only one write counts, and the rest queue up for its cache line.
    """
    rating_counts = np.maximum(1, np.bincount(items))
    share_writing = (MOST_WRITERS_OF_AN_ITEM * len(items) / at_once / rating_counts).astype(np.float32)
    reads_only = np.random.default_rng(0).random(len(items), np.float32) >= share_writing[items]
    return np.where(reads_only, ~items, items)


class CpuTrainer:
    def __init__(self, model: Model, runs: Runs, penalty: float) -> None:
        self._model, self._runs, self._penalty = model, runs, penalty
        self._values = _standardised(model, runs)
        self.runs_per_step = min(runs.most_at_once, CPU_FLOATS_PER_STEP // model.user_factors.shape[1])

    def train(self, start: int, rate: float) -> None:
        user_factors, item_factors, user_bias, item_bias = self._model.arrays
        table = self._runs.table[start : start + self.runs_per_step]
        users, firsts, counts, _ = table[np.argsort(-table[:, 2], kind="stable")].T
        own, own_bias = user_factors[users], user_bias[users]
        keep = np.float32(1 - rate * self._penalty)
        with np.errstate(over="ignore", invalid="ignore"):  # divergence is reported at the end
            for position in range(counts[0]):
                live = np.count_nonzero(counts > position)  # the longest runs come first, and these have not ended
                at = firsts[:live] + position
                items, user = self._runs.items[at], own[:live]
                item, other_bias = item_factors[items], item_bias[items]
                pull = rate * (self._values[at] - own_bias[:live] - other_bias - np.einsum("ij,ij->i", user, item))
                item_factors[items] = keep * item + pull[:, None] * user
                own[:live] = keep * user + pull[:, None] * item
                item_bias[items] = keep * other_bias + pull
                own_bias[:live] = keep * own_bias[:live] + pull
        user_factors[users], user_bias[users] = own, own_bias

    def result(self) -> Model:
        return self._model

    def start_from(self, arrays: list[Any]) -> None:
        for own, saved in zip(self._model.arrays, arrays, strict=True):
            own[...] = saved


class GpuTrainer:
    def __init__(self, model: Model, runs: Runs, penalty: float) -> None:
        import cupy

        row_floats = model.user_factors.shape[1]
        row = row_floats // 4  # the kernel reads four floats at a time
        lanes = min(32, 2 ** math.ceil(math.log2(row)))
        module = kernels.compile_module(__package__, "sgd.cu", ROW=row, LANES=lanes, PARTS=math.ceil(row / lanes))
        self._kernel = module.get_function("train")
        sm_count = kernels.multiprocessor_count()
        most_runs = sm_count * BYTES_PER_LAUNCH_AND_SM // (RUN_LENGTH * 2 * (4 * row_floats + 32))
        self._groups = min(runs.most_at_once, sm_count * THREADS_PER_SM // lanes, most_runs)
        self._blocks = math.ceil(self._groups * lanes / THREADS)
        self.runs_per_launch = self._groups * min(MOST_RUNS_IN_A_ROW, most_runs // self._groups)
        self.runs_per_step = self.runs_per_launch * LAUNCHES_PER_STEP
        self._model, self._penalty = model, np.float32(penalty)
        self._table = cupy.asarray(runs.table)
        self._ratings = (
            cupy.asarray(_with_readers_marked(runs.items, self._groups)),
            cupy.asarray(_standardised(model, runs)),
        )
        self._arrays = tuple(map(cupy.asarray, model.arrays))

    def train(self, start: int, rate: float) -> None:
        end = min(start + self.runs_per_step, len(self._table))
        for first in range(start, end, self.runs_per_launch):
            span = np.int32(first), np.int32(min(first + self.runs_per_launch, end)), np.int32(self._groups)
            arguments = self._table, *span, *self._ratings, *self._arrays, np.float32(rate), self._penalty
            self._kernel((self._blocks,), (THREADS,), arguments)

    def result(self) -> Model:
        for on_host, on_gpu in zip(self._model.arrays, self._arrays, strict=True):
            on_gpu.get(out=on_host)
        return self._model

    def start_from(self, arrays: list[Any]) -> None:
        for on_gpu, saved in zip(self._arrays, arrays, strict=True):
            on_gpu.set(saved)


class Training:
    """The steps of all epochs, and the state of the task. It counts in runs, since a step's size is the device's."""

    def __init__(self, trainer: CpuTrainer | GpuTrainer, run_count: int, epochs: int) -> None:
        self._trainer, self._run_count, self._epochs = trainer, run_count, epochs
        self._epoch = self._start = 0

    def __length_hint__(self) -> int:
        return self._epochs * math.ceil(self._run_count / self._trainer.runs_per_step)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        while self._epoch < self._epochs:
            step = self._epoch, self._start
            self._start += self._trainer.runs_per_step
            if self._start >= self._run_count:
                self._epoch += 1
                self._start = 0
            yield step

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "start": self._start, "arrays": list(self._trainer.result().arrays)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._start = state["epoch"], state["start"]
        self._trainer.start_from(state["arrays"])
