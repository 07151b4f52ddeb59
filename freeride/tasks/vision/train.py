"""The `image-train` task."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import freeride
from freeride.tasks.files import checks, images
from freeride.tasks.vision import inputs

REPORT_EVERY = 50


def check(
    data: Path | None,
    out: Path | None,
    weights: Path | None,
    steps: int,
    batch: int,
    size: int,
    learning_rate: float,
    **_: object,
) -> None:
    checks.require(0 < steps < 2**62, "--steps must be 1 or more")
    checks.require(batch != 1, "--batch must be 2 or more, for batch normalisation")
    checks.require(0 < learning_rate < 100, "--learning-rate must be above 0 and below 100")
    checks.require(data is None or out is not None, "--out is required with --data, or the training would be lost")
    inputs.check(data, out, weights, batch, size)


@freeride.task
def image_train(
    ctx: freeride.Context,
    *,
    model: inputs.ModelName = "resnet50",
    data: Path | None = None,
    out: Path | None = None,
    weights: Path | None = None,
    steps: int = 100,
    batch: int = 64,
    size: int = 224,
    learning_rate: float = 1e-3,
    seed: int = 0,
) -> None:
    """Trains an image classifier with Adam, from --weights if given. A step is one batch.

    --data has a subfolder for each class. Without it the images are synthetic.

    Example: freeride submit image-train --data photos --steps 1000 --out weights.pt
    """
    import torch

    from freeride.tasks.vision import networks
    from freeride.tasks.vision.weights import Classifier

    torch.manual_seed(seed)
    labelled = _label_by_folder(data) if data else {}
    classes = sorted(set(labelled.values())) or list(map(str, range(inputs.SYNTHETIC_CLASSES)))
    if weights is None:
        classifier = Classifier(model, classes, size, networks.build(model, len(classes)))
    else:
        classifier = Classifier.load(weights, model).with_classes(classes)
    network, classifier.size, loader = classifier.network, size, inputs.crop_loader(size, batch)
    pixels, labels = torch.randn(batch, 3, size, size), torch.randint(len(classes), (batch,))
    with ctx.setup():
        network.to(ctx.device)
        pixels, labels, normalise = pixels.to(ctx.device), labels.to(ctx.device), inputs.Normaliser(ctx.device)
    optimizer = torch.optim.Adam(network.parameters(), learning_rate, fused=ctx.device == "cuda")

    number_of = {name: number for number, name in enumerate(classes)}
    batches: Iterator[Any] = itertools.repeat(None)
    if data:
        batches = inputs.in_batches(loader.each(_shuffled_epochs(list(labelled), loader.broken, seed)), batch)
    for step, loaded in ctx.steps(zip(range(1, steps + 1), batches, strict=False), total=steps):
        if loaded:
            pixels = normalise(loaded[1])
            labels = torch.tensor([number_of[labelled[path]] for path in loaded[0]], device=ctx.device)
        loss = torch.nn.functional.cross_entropy(network(pixels), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % REPORT_EVERY == 0 or step in (1, steps):
            print(f"step {step} loss {loss.item():.4f}")
    if out is not None:
        classifier.save(out)
    loader.refuse_if_any_broke()


def _label_by_folder(data: Path) -> dict[Path, str]:
    labelled = {path: path.relative_to(data).parts[0] for path in images.require_images(data)}
    for path in labelled:
        checks.require(path.parent != data, f"{path} has no class: put each image in a subfolder named for its class")
    checks.require(len(set(labelled.values())) > 1, f"{data} needs a subfolder for each of two or more classes")
    return labelled


def _shuffled_epochs(paths: list[Path], broken: dict[Path, str], seed: int) -> Iterator[Path]:
    shuffler = random.Random(seed)
    while True:
        checks.require(len(broken) < len(paths), "every image is broken")
        yield from shuffler.sample(paths, len(paths))
