from pathlib import Path

import numpy as np
import pytest

from bench.harness import inputs
from freeride import FreeRideError
from freeride.tasks.files.graphs import Ratings, read_ratings
from freeride.tasks.files.ids import Ids
from freeride.tasks.sgd.model import Model
from freeride.tasks.sgd.runs import RUN_LENGTH, Runs
from freeride.tasks.sgd.trainers import CpuTrainer, GpuTrainer
from tests.helpers import BACKENDS, ROOT, run_alone, shared_file

pytestmark = pytest.mark.lane("untimed")


def factorise(rows, capsys, *options, backend="cpu"):
    """Holds out a tenth, and checks the printed RMSE against the saved arrays. Returns it over the mean's RMSE."""
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    test, train = rows[: len(rows) // 10], rows[len(rows) // 10 :]
    test += [("stranger", test[0][1], test[0][2]), (test[0][0], "novelty", test[0][2])]
    for name, part in (("train.txt", train), ("test.txt", test)):
        Path(name).write_text("".join(f"{user} {item} {value}\n" for user, item, value in part))
    run_alone("sgd", "train.txt", "--out", "model.npz", "--test", "test.txt", *options, backend=backend)
    label, printed = capsys.readouterr().out.splitlines()[-1].rsplit(" ", 1)
    assert label == "test RMSE"

    model = dict(np.load("model.npz"))
    users, items = ({str(each): index for index, each in enumerate(model[name])} for name in ("users", "items"))

    def predict(user, item):
        u, i = users.get(str(user)), items.get(str(item))
        biases = (0 if u is None else model["user_bias"][u]) + (0 if i is None else model["item_bias"][i])
        return model["mean"] + biases + (0 if None in (u, i) else model["user_factors"][u] @ model["item_factors"][i])

    truth = np.array([float(value) for *_, value in test])
    from_arrays = np.sqrt(np.mean((truth - [predict(user, item) for user, item, _ in test]) ** 2))
    assert float(printed) == pytest.approx(from_arrays, rel=1e-3)
    return float(printed) / np.sqrt(np.mean((truth - model["mean"]) ** 2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_beats_the_mean_on_filmtrust(backend, capsys):
    rows = [line.split() for line in shared_file("filmtrust-ratings.txt").read_text().splitlines()]
    assert factorise(rows, capsys, backend=backend) < 0.92


@pytest.mark.parametrize("backend", BACKENDS)
def test_finds_hidden_tastes_on_any_scale(backend, capsys):
    users, items, values = inputs.skewed_ratings(20_000)
    rows = list(zip((f"u{user}" for user in users), items * 10**9, values * 20, strict=True))
    assert factorise(rows, capsys, "--epochs", "10", backend=backend) < 0.75


def test_runs_hold_every_rating_once():
    users, items, values = inputs.skewed_ratings(5000)
    runs = Runs.build(Ratings(users, items, values, Ids(np.arange(50), []), Ids(np.arange(50), [])), 0)
    seen = [
        (user, runs.items[at], runs.values[at])
        for user, first, count, _ in runs.table
        for at in range(first, first + count)
    ]
    assert sorted(seen) == sorted(zip(users, items, values, strict=True))
    assert runs.table[:, 2].max() == RUN_LENGTH


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [1, 20, 128, 200])
def test_kernel_matches_the_reference_where_no_rows_clash(rank):
    users = np.repeat(np.arange(400), np.arange(400) % RUN_LENGTH + 1).astype(np.int32)
    items, values = np.arange(len(users), dtype=np.int32), np.random.default_rng(0).random(len(users), np.float32)
    data, results = Ratings(users, items, values, Ids(np.arange(400), []), Ids(items, [])), []
    for kind in (CpuTrainer, GpuTrainer):
        trainer = kind(Model.start(data, rank, 0), Runs.build(data, 0), 0.1)
        for start in [*range(0, 400, trainer.runs_per_step)] * 3:
            trainer.train(start, 0.1)
        results.append(trainer.result().arrays)
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    "content",
    [
        "1::10::3.5::978300760\n2::20::4::978300761\n",
        "userId,movieId,rating,timestamp\n1,10,3.5,9\n2,20,4.0,9\n",
        "Rating;User;Item\n3,5;1;10\n4;2;20\n",
        "%%MatrixMarket matrix coordinate real general\n5 30 2\n1 10 3.5\n2 20 4\n",
        "% bip weighted\n% 2 5 30\n1 10 3.5 9\n2 20 4 9\n",
        ",user_id,anime_id,rating\n0,1,10,3.5\n1,2,20,4\n",
        "anime_id,user_id,rating,timestamp\n10,1,3.5,9\n20,2,4,9\n",
        "user_id,recipe_id,rating,review\n1,10,3.5,good\n2,20,4,fine\n",
        "user,item,timestamp,comment,plays\n1,10,9,good,3.5\n2,20,9,fine,4\n",
        "source,user,item,weight,rating\n7,1,10,9,3.5\n7,2,20,9,4\n",
        "who,what,liking\n1,10,3.5\n2,20,4\n",
        "# item_id,user_id,rating\n10,1,3.5\n20,2,4\n",
        "FilmTrust data\n1 10 3.5\n2 20 4 978300760\n",
    ],
)
def test_every_form_gives_the_same_ratings(content):
    Path("ratings").write_text(content)
    data = read_ratings(Path("ratings"))
    assert (data.user_ids.texts(data.users), data.item_ids.texts(data.items)) == (["1", "2"], ["10", "20"])
    assert data.values.tolist() == [3.5, 4]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("1 2 3\n1 3 nan\n", "line 2: 'nan' is not a rating"),
        ("1 2 3\n1 3\n", "line 2: expected 3 columns"),
        ("1;2;3\n1;3;1,234\n", "line 2: '1,234' is not a rating"),
        ("1;2;3,5\n1;3;1.200\n", "line 2: '1.200' is not a rating"),
        ("1,2,3\n1,3,3,5\n", "line 2: 4 cells for 3 columns"),
        ("ann,Emma,n/a\nbob,Dune,4\ncy,Dune,5\n", "line 1: 'n/a' is not a rating"),
        ("1,Emma,3\n2,Dune,4\nTotal,All,7\n", "line 3: 'Total' stands among numeric ids"),
        ("user,item,timestamp\n1,2,978300760\n", "--columns"),
        ("user,item,price,liked\n1,2,30,1\n", "--columns"),
        ("user_id,review_id,stars,business_id\n1,2,3,4\n", "--columns"),
        (",user_id,anime_id\n0,1,20\n1,1,24\n", "--columns"),
        ("row,who,what,liking\n1,1,2,3\n", "--columns"),
        ("%%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 2\n", "line 3: expected 3 columns"),
    ],
)
def test_a_bad_rating_is_named(content, complaint):
    Path("ratings").write_text(content)
    with pytest.raises(FreeRideError, match=complaint):
        read_ratings(Path("ratings"))


def test_a_symmetric_matrix_rates_both_ways():
    Path("ratings").write_text("%%MatrixMarket matrix coordinate real skew-symmetric\n2 2 1\n2 1 4\n")
    data = read_ratings(Path("ratings"))
    assert (data.user_ids.texts(data.users), data.values.tolist()) == (["2", "1"], [4, -4])


def train_on(name, *options):
    run_alone("sgd", ROOT / "tests/inputs" / name, "--out", "model.npz", *options)
    model = np.load("model.npz")
    return model["mean"], model["users"].tolist()


def test_an_unknown_name_in_the_header_does_not_shift_the_columns(capsys):
    assert train_on("anime.csv") == (7.5, [1, 2])
    assert "the columns 2 'user_id', 3 'anime_id', 4 'rating'" in capsys.readouterr().out
    with pytest.raises(FreeRideError, match=r"--columns.*'business_id'"):
        train_on("yelp.csv")
    assert train_on("yelp.csv", "--columns", "user_id,business_id,stars") == (3.5, [7, 8])


def test_test_ids_match_the_trainings_when_written_as_floats(capsys):
    np.savetxt("numpy.txt", [[1, 10, 5], [2, 20, 1]])
    printed = set()
    for test in (ROOT / "tests/inputs/test_int.csv", ROOT / "tests/inputs/test_float.csv", "numpy.txt"):
        train_on("train.csv", "--test", test)
        printed.add(capsys.readouterr().out.splitlines()[-1])
    (line,) = printed
    assert float(line.removeprefix("test RMSE ")) < 1.9  # the mean gives 2


@pytest.mark.parametrize(("row", "which"), [("u1,m10,5", "id"), ("001,10,5", "user id"), ("1,10.5,5", "item id")])
def test_a_test_file_whose_ids_are_all_new_is_called_that(row, which, capsys):
    Path("test.csv").write_text(row)
    train_on("train.csv", "--test", "test.csv")
    assert f"no {which} in 'test.csv' was seen in training" in capsys.readouterr().err
