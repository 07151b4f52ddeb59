"""The tasks whose checkpoints lie in `first_release`. A submitted one has itself evicted in its first attempt."""

import os
import random
import signal
import time
from pathlib import Path

import freeride


def evict_if(is_the_moment):
    if is_the_moment and os.environ.get("FREERIDE_ATTEMPT") == "1":
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(2)


@freeride.task
def sums(ctx, out: Path):
    random.seed(0)
    ctx.state(state={"sums": (sums := [0.0])})
    plain, whole = ctx.output(out / "plain"), ctx.output(out / "whole", whole=True)
    with ctx.output(out / "completed", whole=True) as completed:
        completed.write("before the steps")
    for row in ctx.steps(range(6)):
        print("step", row)
        sums.append(sums[-1] + random.random())
        plain.write(sums[-1]), whole.write(row)
        evict_if(row == 3)


@freeride.task
def epochs(ctx, out: Path):
    ctx.state(model=(model := {"weight": 0}))
    for epoch in range(3):
        for row in ctx.steps(range(3)):
            model["weight"] += 1 + row
            evict_if((epoch, row) == (2, 1))
        out.mkdir(exist_ok=True)
        (out / f"epoch {epoch}").write_text(str(model))


@freeride.task
def fit(ctx, out: Path):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    ctx.state(model=model)
    losses = ctx.output(out / "losses")
    for row in ctx.steps(range(6)):
        print("step", row)
        model.weight.data += 1
        losses.write(round(model(torch.rand(2)).item(), 3))
        evict_if(row == 3)


@freeride.task
def shards(ctx, out: Path):
    index, _ = ctx.shard
    lines = ctx.output(out / "joined")
    for row in ctx.steps(range(6)):
        print("step", row)
        lines.write([index, row])
        evict_if((index, row) == (1, 3))
