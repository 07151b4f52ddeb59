"""The `image-train` task."""

from pathlib import Path
from typing import Literal

import freeride
from freeride.tasks.files import checks
from freeride.tasks.files.output import atomic_path

SYNTHETIC_CLASSES = 1000
REPORT_EVERY = 50


def check(out: Path | None, steps: int, batch: int, size: int, learning_rate: float, **_: object) -> None:
    checks.require(0 < steps < 2**62, "--steps must be 1 or more")
    checks.require(2 <= batch <= 65536, "--batch must be from 2 to 65536")
    checks.require(32 <= size <= 4096, "--size must be from 32 to 4096 pixels")
    checks.require(0 < learning_rate < 100, "--learning-rate must be above 0 and below 100")
    if out is not None:
        checks.require_output(out)
    checks.require_modules("tasks", "torch")


@freeride.task
def image_train(
    ctx: freeride.Context,
    *,
    model: Literal["resnet18", "resnet50", "vgg19"] = "resnet50",
    out: Path | None = None,
    steps: int = 100,
    batch: int = 64,
    size: int = 224,
    learning_rate: float = 1e-3,
    seed: int = 0,
) -> None:
    """Trains an image classifier with Adam on synthetic images. A step is one batch.

    Example: freeride submit image-train --model resnet50 --steps 1000 --out weights.pt
    """
    import torch

    from freeride.tasks import networks

    torch.manual_seed(seed)
    network = networks.build(model, SYNTHETIC_CLASSES)
    images, labels = torch.randn(batch, 3, size, size), torch.randint(SYNTHETIC_CLASSES, (batch,))
    with ctx.setup():
        network.to(ctx.device)
        images, labels = images.to(ctx.device), labels.to(ctx.device)
    optimizer = torch.optim.Adam(network.parameters(), learning_rate, fused=ctx.device == "cuda")
    for step in ctx.steps(range(1, steps + 1)):
        loss = torch.nn.functional.cross_entropy(network(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % REPORT_EVERY == 0 or step in (1, steps):
            print(f"step {step} loss {loss.item():.4f}")
    if out is not None:
        with atomic_path(out) as draft:
            torch.save(network.cpu().state_dict(), draft)
