"""A task that is interrupted anywhere gives what one that is not gives."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bench.harness import inputs
from freeride import FreeRideError
from freeride.demo.side_work import rmat_edges
from freeride.system import durable
from freeride.tasks.language import records
from tests.attempts import attempt_in_this_process as attempt
from tests.helpers import BACKENDS, run_alone, write

pytestmark = [pytest.mark.lane("untimed"), pytest.mark.usefixtures("one_torch_thread")]


def run_interrupted(*task, every, how="evict", backends=("cpu",)):
    attempts = []
    while not attempts or not attempts[-1][0]:
        assert len(attempts) < 50
        attempts.append(attempt(*task, at_step=every, how=how, backend=backends[len(attempts) % len(backends)]))
    assert len(attempts) > 1
    return sum(steps for _, steps in attempts)


TASKS = """
    import itertools, random, freeride

    async def trickle(count):
        for number in range(count):
            yield number

    @freeride.task
    def flat(ctx, out):
        ctx.state(sums=(sums := {"total": 0}), seen=(seen := []))
        log = ctx.output(out)
        log.write("header")
        for number in ctx.steps(range(20)):
            sums["total"] += number
            seen.append(number)
            log.write({"number": number, "total": sums["total"]})
        print(seen, file=log)

    @freeride.task
    def epochs(ctx, out):
        random.seed(0)
        ctx.state(progress=(progress := {"epoch": 0, "rate": 1.0}))
        log, shared = ctx.output(out, whole=True), itertools.count()
        for epoch in range(progress["epoch"], 4):
            for number in ctx.steps(shared):
                log.write(f"{epoch} {number} {progress['rate']} {random.random()}\\n")
                if number % 5 == 4:
                    break
            progress["rate"] /= 2
            progress["epoch"] += 1
            log.write(f"end of epoch {epoch}")

    @freeride.task
    async def nested_and_async(ctx, out):
        log = ctx.output(out)
        async for outer in ctx.steps(trickle(10)):
            async for inner in ctx.steps([0]):
                log.write([outer, inner])

    @freeride.task
    def keeps_no_state(ctx):
        print(sum(ctx.steps(range(10))))

    @freeride.task
    def over_a_file(ctx, out):
        log = ctx.output(out)
        for line in ctx.steps(open("in.txt").read().split()):
            log.write(line)
"""


@pytest.mark.parametrize("how", ["evict", "crash"])
@pytest.mark.parametrize("name", ["flat", "epochs", "nested_and_async"])
def test_every_line_is_written_exactly_once(name, how):
    task = f"{write('resumable.py', TASKS)}:{name}"
    run_alone(task, "alone.txt")
    steps = run_interrupted(task, "out.txt", every=7 if how == "crash" else 3, how=how)
    assert Path("out.txt").read_text() == Path("alone.txt").read_text()
    if how == "evict":
        assert steps == 20
    else:
        assert steps > 20
    assert not list(Path().glob(".*partial"))
    assert attempt(task, "out.txt") == (True, 0)


def test_only_committed_lines_show_and_a_whole_file_only_at_the_end():
    write("resumable.py", TASKS)
    attempt("resumable.py:flat", "out.txt", at_step=6, how="crash")
    assert Path("out.txt").read_text().splitlines()[1:] == [
        json.dumps({"number": number, "total": number * (number + 1) // 2}) for number in range(4)
    ]
    os.rename("checkpoint", "other")
    attempt("resumable.py:epochs", "whole.txt", at_step=6)
    assert not Path("whole.txt").exists()


def test_a_task_that_names_no_state_starts_over(capsys):
    assert attempt(f"{write('resumable.py', TASKS)}:keeps_no_state", at_step=5) == (False, 5)
    assert attempt("resumable.py:keeps_no_state") == (True, 10)
    assert capsys.readouterr().out == "45\n"


def test_a_lost_output_starts_over_and_other_items_are_refused():
    task = f"{write('resumable.py', TASKS)}:over_a_file", "out.txt"
    Path("in.txt").write_text("a b c d e")
    attempt(*task, at_step=2)
    Path("in.txt").write_text("a b c d e f")
    with pytest.raises(FreeRideError, match="got 6 items, and 5 before"):
        attempt(*task)
    assert Path("out.txt").read_text() == "a\nb\n"
    os.remove("out.txt")
    assert attempt(*task) == (True, 6)
    assert Path("out.txt").read_text().split() == list("abcdef")


def test_tensors_inside_a_dict_are_refilled_so_that_an_optimizer_keeps_them():
    source = """
        import freeride, torch

        @freeride.task
        def fit(ctx, out):
            torch.manual_seed(0)
            scale, layer = torch.nn.Parameter(torch.ones(2)), torch.nn.Linear(2, 1)
            noise = torch.Generator().manual_seed(1)
            optimizer = torch.optim.SGD([scale, *layer.parameters()], lr=0.1, momentum=0.9)
            ctx.state(parts={"scale": scale, "layers": [layer], "noise": noise}, optimizer=optimizer)
            log = ctx.output(out)
            for epoch in ctx.steps(range(3)):
                loader = torch.utils.data.DataLoader(torch.arange(8.0).view(4, 2), shuffle=True)
                for rows in ctx.steps(loader):
                    optimizer.zero_grad()
                    layer(rows * scale + torch.rand(2, generator=noise)).sin().sum().backward()
                    optimizer.step()
                log.write([scale, layer.weight])
    """
    task = f"{write('fitting.py', source)}:fit"
    run_alone(task, "alone.txt")
    run_interrupted(task, "out.txt", every=3)
    assert Path("out.txt").read_text() == Path("alone.txt").read_text()


def test_a_checkpoint_that_the_disk_refuses_leaves_the_last_one(monkeypatch, capsys):
    task = f"{write('resumable.py', TASKS)}:flat"
    run_alone(task, "alone.txt")
    attempt(task, "out.txt", at_step=4)

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(durable, "write_json", refuse)
        assert attempt(task, "out.txt", at_step=9) == (False, 9)
    assert "a checkpoint failed" in capsys.readouterr().err
    assert attempt(task, "out.txt") == (True, 16)
    assert Path("out.txt").read_text() == Path("alone.txt").read_text()


def test_a_checkpoint_of_a_later_format_is_left_alone():
    Path("checkpoint").mkdir()
    Path("checkpoint/checkpoint.json").write_text('{"format_version": 3}')
    with pytest.raises(FreeRideError, match="newer FreeRide"):
        attempt(f"{write('resumable.py', TASKS)}:flat", "out.txt")


@pytest.mark.parametrize("backend", BACKENDS)
def test_pagerank_resumes_on_any_device_but_not_on_another_graph(backend):
    np.save("graph.npy", rmat_edges(10))
    task = "pagerank", "graph.npy", "--iterations=12", "--out"
    run_alone(*task, "alone.csv")
    assert run_interrupted(*task, "out.csv", every=5, backends=(backend, "cpu")) == 12
    found, expected = (np.loadtxt(name, delimiter=",", skiprows=1) for name in ("out.csv", "alone.csv"))
    np.testing.assert_allclose(found[found[:, 0].argsort()], expected[expected[:, 0].argsort()], rtol=1e-5)
    os.rename("checkpoint", "finished")
    attempt(*task, "out.csv", at_step=3)
    np.save("graph.npy", rmat_edges(10, seed=2))
    with pytest.raises(FreeRideError, match="has changed since the checkpoint"):
        attempt(*task, "out.csv")


@pytest.mark.parametrize("backend", BACKENDS)
def test_sgd_resumes_on_any_device(backend, capsys):
    inputs.ratings(Path("ratings.txt"), 5000)
    task = "sgd", "ratings.txt", "--epochs=12", "--test=ratings.txt", "--out=model.npz"
    run_alone(*task)
    expected = float(capsys.readouterr().out.split()[-1])
    run_interrupted(*task, every=8, backends=(backend, "cpu"))
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(expected, abs=0 if backend == "cpu" else 0.03)


def make_photos():
    for number in range(8):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 40), (30 * number, 0, 0)).save(f"photos/{number % 2}/{number}.png")


def test_resize_resumes_with_its_outputs_inside_its_input(monkeypatch, tmp_path):
    make_photos()
    monkeypatch.setenv("FREERIDE_TASK_DIR", str(tmp_path))
    assert run_interrupted("resize", "photos", "--out=photos/small", "--size=4x4", every=3) == 8
    assert len(list(Path("photos/small").rglob("*.*"))) == 8


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_the_image_models_resume(backend):
    make_photos()
    train = "image-train", "--model=resnet18", "--data=photos", "--steps=4", "--batch=3", "--size=32", "--out"
    run_alone(*train, "alone.pt")
    assert run_interrupted(*train, "resumed.pt", every=3, backends=(backend, "cpu")) == 4
    weights = (torch.load(name)["state_dict"]["fc.weight"] for name in ("resumed.pt", "alone.pt"))
    torch.testing.assert_close(*weights, rtol=0, atol=0 if backend == "cpu" else 0.01)

    os.rename("checkpoint", "finished")
    classify = "image-classify", "--data=photos", "--weights=alone.pt", "--batch=2", "--out"
    run_alone(*classify, "alone.csv")
    assert run_interrupted(*classify, "out.csv", every=3) == 4
    assert Path("out.csv").read_text() == Path("alone.csv").read_text()


@pytest.mark.parametrize(("task", "key"), [("generate", "prompt"), ("embed", "text")])
@pytest.mark.slow
def test_the_language_tasks_resume(task, key, monkeypatch):
    monkeypatch.setattr(records, "WINDOW", 7)
    inputs.language_model(Path("model"), 1, 64)
    lines = [json.dumps({key: "word " * (1 + number * 7 % 11)}) for number in range(19)]
    Path("in.jsonl").write_text("\n".join([*lines[:9], "oops", *lines[9:]]))
    words = (
        task,
        "in.jsonl",
        "--model=model",
        "--batch=2",
        *["--max-new-tokens=3", "--temperature=1"] * (key == "prompt"),
    )
    run_alone(*words, "--out=alone.jsonl")
    assert run_interrupted(*words, "--out=out.jsonl", every=3) == 10
    assert Path("out.jsonl").read_text() == Path("alone.jsonl").read_text()
