"""The `sgd` task."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import freeride
from freeride.tasks import kernels
from freeride.tasks.files import checks
from freeride.tasks.files.output import atomic_path
from freeride.tasks.sgd.model import Model
from freeride.tasks.sgd.runs import Runs
from freeride.tasks.sgd.trainers import CpuTrainer, GpuTrainer, Training, learning_rate_at

if TYPE_CHECKING:
    from freeride.tasks.files.ids import Ids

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
    columns: str | None,
    **_: object,
) -> None:
    for path in filter(None, (ratings, test)):
        checks.require_file(path, checks.MAX_TEXT_BYTES)
    checks.require_output(out, ratings, test)
    checks.require(1 <= rank <= MAX_RANK, f"--rank must be from 1 to {MAX_RANK}")
    checks.require(1 <= epochs < 2**40, "--epochs must be 1 or more")
    checks.require(0 < learning_rate < 1, "--learning-rate must be above 0 and below 1")
    checks.require(0 <= penalty < 10, "--penalty must be at least 0 and below 10")
    checks.column_choice(columns, 3)
    checks.require_modules("tasks", "pyarrow", "xopen")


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
    columns: str | None = None,
) -> None:
    """Factorises a file of user, item, rating. It predicts mean + user_bias + item_bias + user_factors . item_factors.

    --columns A,B,C gives the user, the item and the rating in both files, as names from the header or numbers from 1.

    Example: freeride submit sgd ratings.csv --out model.npz --test held-out.csv
    """
    from freeride.tasks.files.graphs import read_ratings
    from freeride.tasks.sgd.held_out import read_held_out

    data = read_ratings(ratings, names=names, columns=columns)
    print(f"{len(data.values):,} ratings of {len(data.item_ids):,} items by {len(data.user_ids):,} users")
    model = Model.start(data, rank, seed)
    runs = Runs.build(data, seed)
    print(f"mean rating {model.mean:.6g}")
    held_out = None if test is None else read_held_out(test, columns, data)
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
        ids: dict[str, Any] = {"users": _as_array(data.user_ids), "items": _as_array(data.item_ids)}
        np.savez(file, format_version=FORMAT_VERSION, **ids, **model.in_rating_units())
    print(f"wrote {out}")
    if held_out is not None:
        print(f"test RMSE {model.rmse(held_out.users, held_out.items, held_out.values):.4f}")


def _as_array(ids: "Ids") -> NDArray[Any]:
    """Returns integers if every id is one, and else strings. The codes of names are negative, so they come first."""
    return ids.codes if ids.codes[0] >= 0 else np.array(ids.texts())
