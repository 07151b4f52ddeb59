"""A side task of your own. It fits a line, can be paused anywhere, and resumes from its checkpoint.

freeride submit examples/async_task.py:fit --out losses.txt
"""

from pathlib import Path

import torch

import freeride


@freeride.task
async def fit(ctx: freeride.Context, *, out: Path, epochs: int = 1, steps: int = 1000, batch: int = 256) -> None:
    """Fits a linear model to made-up data, and writes each step's loss. An epoch has --steps steps."""
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    async with ctx.setup():  # what comes before runs at once, and what comes after only in bubbles
        model.to(ctx.device)
    ctx.state(model=model, optimizer=optimizer)
    losses = ctx.output(out)
    async for _ in ctx.steps(range(epochs)):  # with the outer loop in ctx.steps too, a resume skips whole epochs
        async for step in ctx.steps(range(steps)):
            inputs = torch.randn(batch, 16, generator=torch.Generator().manual_seed(step)).to(ctx.device)
            loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.write(loss.item())
        optimizer.param_groups[0]["lr"] /= 2
