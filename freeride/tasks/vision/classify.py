"""The `image-classify` task."""

import csv
from pathlib import Path

import freeride
from freeride.tasks.files import batches, checks, images, shares
from freeride.tasks.files.output import spreadsheet_text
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

    index, count = ctx.shard
    paths = []
    if data is not None:
        paths = shares.all_images(data) if count > 1 else images.require_images(data)
    paths = paths[shares.of(ctx, len(paths))]
    if weights is None:
        classifier = Classifier(model, [], 224, networks.build(model, inputs.SYNTHETIC_CLASSES))
    else:
        classifier = Classifier.load(weights, model)
    network = classifier.network.eval().requires_grad_(False)
    size = size or classifier.size
    with ctx.setup():
        network.to(ctx.device)
        normalise = inputs.Normaliser(ctx.device)
    rows = inputs.rows_at_once(classifier.model, batch)

    def scores(pixels: torch.Tensor) -> torch.Tensor:
        return torch.cat([network(piece) for piece in pixels.split(rows)])

    if data is None or weights is None or out is None:
        ctx.state()
        pixels = torch.randn(batch, 3, size, size, device=ctx.device)
        own_steps = range(steps)[shares.of(ctx, steps)]
        for _ in ctx.steps(own_steps):
            scores(pixels)
        print(f"classified {len(own_steps) * batch:,} synthetic images")
        return

    loader = inputs.crop_loader(size, batch)
    remaining = batches.Remaining(loader, paths, batch)
    ctx.state(remaining=remaining)
    shares.keep_unchanged(ctx, "weights", weights)
    output = ctx.output(out, whole=True)
    table = csv.writer(output, lineterminator="\n")
    if index == 0:
        table.writerow(["file", "class", "probability"])
    for loaded in ctx.steps(remaining):
        probabilities, numbers = scores(normalise(loaded)).softmax(1).max(1)
        for (file, _), number, probability in zip(loaded, numbers.tolist(), probabilities.tolist(), strict=True):
            name = spreadsheet_text(str(file.relative_to(data)))
            table.writerow([name, spreadsheet_text(classifier.classes[number]), f"{probability:.4f}"])
    output.close()
    print(f"classified {len(paths) - len(loader.broken):,} images into {out}")
    loader.refuse_if_any_broke()
