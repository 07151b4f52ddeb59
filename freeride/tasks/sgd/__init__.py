"""The `sgd` task."""

from pathlib import Path
from typing import Any

import numpy as np

import freeride
from freeride.tasks import kernels
from freeride.tasks.files import checks
from freeride.tasks.files.graphs import read_ratings
from freeride.tasks.files.output import atomic_path
from freeride.tasks.files.pairs import MAX_FILE_BYTES
from freeride.tasks.sgd.model import Model
from freeride.tasks.sgd.runs import Runs
from freeride.tasks.sgd.trainers import CpuTrainer, GpuTrainer, Training, learning_rate_at

MAX_RANK = 512
FORMAT_VERSION = 1


def check(
    ratings: Path,
    out: Path,
    test: Path | None,
    rank: int,
    epochs: int,
    learning_rate: float,
    penalty: float,
    **_: object,
) -> None:
    for path in filter(None, (ratings, test)):
        checks.require_file(path, MAX_FILE_BYTES)
    checks.require_output(out, ratings, test)
    checks.require(1 <= rank <= MAX_RANK, f"--rank must be from 1 to {MAX_RANK}")
    checks.require(1 <= epochs < 2**40, "--epochs must be 1 or more")
    checks.require(0 < learning_rate < 1, "--learning-rate must be above 0 and below 1")
    checks.require(0 <= penalty < 10, "--penalty must be at least 0 and below 10")


@freeride.task
def sgd(
    ctx: freeride.Context,
    ratings: Path,
    *,
    out: Path,
    rank: int = 20,
    epochs: int = 20,
    test: Path | None = None,
    learning_rate: float = 0.02,
    penalty: float = 0.1,
    seed: int = 0,
    names: bool = False,
) -> None:
    """Factorises a file of user, item, rating. It predicts mean + user_bias + item_bias + user_factors . item_factors.

    Example: freeride submit sgd ratings.csv --out model.npz --test held-out.csv
    """
    data = read_ratings(ratings, names=names)
    held_out = None if test is None else read_ratings(test, names=True)  # any id may be new here
    print(f"{len(data.values):,} ratings of {len(data.item_ids):,} items by {len(data.user_ids):,} users")
    model, runs = Model.start(data, rank, seed), Runs.build(data, seed)
    trainer: CpuTrainer | GpuTrainer
    if ctx.device == "cuda":
        kernels.require_cupy()
        with ctx.setup():
            trainer = GpuTrainer(model, runs, penalty)
    else:
        trainer = CpuTrainer(model, runs, penalty)

    training = Training(trainer, len(runs.table), epochs)
    ctx.state(ratings=checks.Unchanged(ratings), training=training)
    for epoch, start in ctx.steps(training):
        trainer.train(start, learning_rate_at(learning_rate, epoch, epochs))
    model = trainer.result()
    checks.require(model.is_finite(), "the training diverged: use a lower --learning-rate")

    with atomic_path(out) as draft, draft.open("wb") as file:
        ids: dict[str, Any] = {"users": data.user_ids.as_array(), "items": data.item_ids.as_array()}
        np.savez(file, format_version=FORMAT_VERSION, **ids, **model.in_rating_units())
    print(f"wrote {out}")
    if held_out is not None:
        users, items = held_out.user_ids.places_in(data.user_ids), held_out.item_ids.places_in(data.item_ids)
        print(f"test RMSE {model.rmse(users[held_out.users], items[held_out.items], held_out.values):.4f}")
