"""An epoch over 100M skewed ratings, beside mini-batch SGD in plain PyTorch with the same settings."""

import copy
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np
import torch
from harness import inputs

from freeride.tasks.files.graphs import Ids, Ratings
from freeride.tasks.sgd.model import Model
from freeride.tasks.sgd.runs import Runs
from freeride.tasks.sgd.trainers import GpuTrainer, learning_rate_at
from kernel_cases import timing

CASES = ("100M ratings",)
TRAIN, TEST = 10**8, 2 * 10**5
RANKS = (20, 128)
EPOCHS, RATE, PENALTY = 5, 0.02, 0.02
PEER_BATCHES = (2**18, 2**20)
SAME_RMSE = 1.01


def prepare(_case: str) -> tuple[Ratings, list[Any], Runs, list[Model], float]:
    columns = [column.get() for column in inputs.skewed_ratings(TRAIN + TEST, cupy)]
    ids = [Ids(np.arange(column.max() + 1), []) for column in columns[:2]]
    data = Ratings(*(column[:TRAIN] for column in columns), *ids)
    start_s = time.perf_counter()
    runs = Runs.build(data, 0)
    prepare_s = time.perf_counter() - start_s
    return data, [column[TRAIN:] for column in columns], runs, [Model.start(data, rank, 0) for rank in RANKS], prepare_s


def _peer(data: Ratings, model: Model, batch: int) -> float:
    """Trains `model`, and returns the ms of an epoch. A row's step is capped, or the popular ones would diverge."""
    users, items, values = (torch.from_numpy(array).cuda() for array in (data.users, data.items, data.values))
    values = (values - model.mean) / model.deviation
    views = [array[:, : model.rank] if array.ndim == 2 else array for array in model.arrays]
    tensors = [torch.from_numpy(view).cuda().contiguous() for view in views]
    p, q, user_bias, item_bias = tensors
    user_cap, item_cap = ((0.3 * TRAIN / batch / ids.bincount())[ids].float() for ids in (users, items))

    def train() -> None:
        for epoch in range(EPOCHS):
            rate = learning_rate_at(RATE, epoch, EPOCHS)
            parts = (array.split(batch) for array in (users, items, values, user_cap, item_cap))
            for u, i, value, u_cap, i_cap in zip(*parts, strict=True):
                pu, qi = p.index_select(0, u), q.index_select(0, i)
                bu, bi = user_bias.index_select(0, u), item_bias.index_select(0, i)
                error = value - bu - bi - (pu * qi).sum(1)
                u_rate, i_rate = u_cap.clamp(max=rate), i_cap.clamp(max=rate)
                p.index_add_(0, u, (qi * (u_rate * error)[:, None]).addcmul_(pu, u_rate[:, None], value=-PENALTY))
                q.index_add_(0, i, pu.mul_((i_rate * error)[:, None]).addcmul_(qi, i_rate[:, None], value=-PENALTY))
                user_bias.index_add_(0, u, u_rate * (error - PENALTY * bu))
                item_bias.index_add_(0, i, i_rate * (error - PENALTY * bi))

    epoch_ms = timing.elapsed_ms(train) / EPOCHS
    for view, tensor in zip(views, tensors, strict=True):
        view[...] = tensor.cpu().numpy()
    return epoch_ms


def _ours(runs: Runs, model: Model) -> float:
    trainer = GpuTrainer(model, runs, PENALTY)
    rates = [learning_rate_at(RATE, epoch, EPOCHS) for epoch in range(EPOCHS)]
    starts = range(0, len(runs.table), trainer.runs_per_step)

    def train() -> None:
        for rate in rates:
            for start in starts:
                trainer.train(start, rate)

    epoch_ms = timing.elapsed_ms(train) / EPOCHS
    trainer.result()
    return epoch_ms


def _first_step(runs: Runs, model: Model) -> Callable[[], object]:
    return functools.partial(GpuTrainer(model, runs, PENALTY).train, 0, RATE)


def measure(case: str, prepared: tuple[Ratings, list[Any], Runs, list[Model], float]) -> Iterator[dict[str, Any]]:
    data, test, runs, starts, prepare_s = prepared
    for start in starts:
        model = copy.deepcopy(start)
        ours_ms = _ours(runs, model)
        rmse = model.rmse(*test)
        assert rmse < 0.9 * start.rmse(*test), f"it has not learned: RMSE {rmse}"
        peers = []
        for batch in PEER_BATCHES:
            model = copy.deepcopy(start)
            epoch_ms = _peer(data, model, batch)
            peers.append((epoch_ms, model.rmse(*test)))
        best_rmse = np.nanmin([peer_rmse for _, peer_rmse in peers])
        good_enough_rmse = SAME_RMSE * max(best_rmse, rmse)
        peer_ms, peer_rmse = min((epoch_ms, its_rmse) for epoch_ms, its_rmse in peers if its_rmse <= good_enough_rmse)
        yield {
            "case": f"sgd, {case}, rank {start.rank}",
            "ours_ms": ours_ms,
            "peer_ms": peer_ms,
            "rmse": rmse,
            "peer_rmse": peer_rmse,
            "floor_ms": timing.floor_ms(8 * TRAIN + 2 * sum(array.nbytes for array in start.arrays)),
            "longest_launch_us": timing.longest_launch_us(functools.partial(_first_step, runs, start)),
            "prepare_s": prepare_s,
        }
