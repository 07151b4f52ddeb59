"""The `image-classify` task."""

from pathlib import Path

import freeride
from freeride.tasks.files import checks, images
from freeride.tasks.files.output import atomic_csv, spreadsheet_text
from freeride.tasks.vision import inputs


def check(
    data: Path | None, out: Path | None, weights: Path | None, batch: int, size: int | None, steps: int, **_: object
) -> None:
    checks.require(data is None or None not in (out, weights), "--data needs --weights, and --out for the results")
    checks.require(data is not None or out is None, "--out needs --data: synthetic images have no results to keep")
    checks.require(0 < steps < 2**62, "--steps must be 1 or more")
    inputs.check(data, out, weights, batch, size)


@freeride.task
def image_classify(
    ctx: freeride.Context,
    *,
    model: inputs.ModelName = "resnet50",
    data: Path | None = None,
    weights: Path | None = None,
    out: Path | None = None,
    batch: int = 64,
    size: int | None = None,
    steps: int = 100,
) -> None:
    """Classifies every image under --data, and writes file,class,probability. A step is one batch.

    Without --data it runs --steps batches of synthetic images.

    Example: freeride submit image-classify --data photos --weights weights.pt --out classes.csv
    """
    import torch

    from freeride.tasks.vision import networks
    from freeride.tasks.vision.weights import Classifier

    paths = images.require_images(data) if data else []
    if weights is None:
        classifier = Classifier(model, [], 224, networks.build(model, inputs.SYNTHETIC_CLASSES))
    else:
        classifier = Classifier.load(weights, model)
    network, size = classifier.network.eval().requires_grad_(False), size or classifier.size
    with ctx.setup():
        network.to(ctx.device)
        normalise = inputs.Normaliser(ctx.device)
    if data is None or out is None:
        pixels = torch.randn(batch, 3, size, size, device=ctx.device)
        for _ in ctx.steps(range(steps)):
            network(pixels)
        print(f"classified {steps * batch:,} synthetic images")
        return

    loader = inputs.crop_loader(size, batch)
    with atomic_csv(out, ["file", "class", "probability"]) as write_rows:
        for files, crops in ctx.steps(inputs.in_batches(loader.each(paths), batch), total=-(-len(paths) // batch)):
            probabilities, numbers = network(normalise(crops)).softmax(1).max(1)
            names = (spreadsheet_text(str(file.relative_to(data))) for file in files)
            classes = (spreadsheet_text(classifier.classes[number]) for number in numbers.tolist())
            write_rows(zip(names, classes, (f"{value:.4f}" for value in probabilities.tolist()), strict=True))
    print(f"classified {len(paths) - len(loader.broken):,} images into {out}")
    loader.refuse_if_any_broke()
