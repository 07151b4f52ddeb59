"""The `image-train` task."""

import hashlib
import itertools
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import freeride
from freeride.tasks.files import checks, images
from freeride.tasks.files.batches import Loader, require_unchanged, stamp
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
    classifier.size = size
    network = classifier.network
    pixels, labels = torch.randn(batch, 3, size, size), torch.randint(len(classes), (batch,))  # for use without --data
    with ctx.setup():
        network.to(ctx.device)
        pixels, labels = pixels.to(ctx.device), labels.to(ctx.device)
        normalise = inputs.Normaliser(ctx.device)
    optimizer = torch.optim.Adam(network.parameters(), learning_rate, fused=ctx.device == "cuda")

    number_of = {name: number for number, name in enumerate(classes)}
    loader = inputs.crop_loader(size, batch)
    batches = _Batches(loader, list(labelled), steps, batch, seed)
    rows = inputs.rows_at_once(classifier.model, batch)
    # The batches are restored first. If a class was added, they say so before the network fails to fit.
    ctx.state(batches=batches, network=network, optimizer=optimizer)
    for step, loaded in ctx.steps(batches, total=steps):
        if loaded:
            pixels = normalise(loaded)
            labels = torch.tensor([number_of[labelled[path]] for path, _ in loaded], device=ctx.device)
        losses = []
        for piece, answers in zip(pixels.split(rows), labels.split(rows), strict=True):
            loss = torch.nn.functional.cross_entropy(network(piece), answers, reduction="sum") / batch
            loss.backward()
            losses.append(loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % REPORT_EVERY == 0 or step in (1, steps):
            print(f"step {step} loss {sum(loss.item() for loss in losses):.4f}")
    if out is not None:
        classifier.save(out)
    loader.refuse_if_any_broke()


def _label_by_folder(data: Path) -> dict[Path, str]:
    labelled = {path: path.relative_to(data).parts[0] for path in images.require_images(data)}
    for path in labelled:
        checks.require(path.parent != data, f"{path} has no class: put each image in a subfolder named for its class")
    checks.require(len(set(labelled.values())) > 1, f"{data} needs a subfolder for each of two or more classes")
    return labelled


class _Batches:
    """Numbered steps that keep their own place. With no paths, a step has no images."""

    def __init__(self, loader: Loader[Any], paths: list[Path], steps: int, batch: int, seed: int) -> None:
        self._loader = loader
        self._paths = paths
        self._steps = steps
        self._batch = batch
        self._seed = seed
        self._step = 0
        # The order of training and the classes depend on the names of all images, even of those not used yet.
        self._names_sha256 = hashlib.sha256(b"\0".join(map(os.fsencode, paths))).hexdigest()
        self._stamps = {str(path): stamp(path) for path in paths}
        self._used: set[str] = set()

    def _shuffled_epochs(self) -> Iterator[Path]:
        first_epoch, skipped = divmod(self._step * self._batch, len(self._paths))
        for epoch in itertools.count(first_epoch):
            checks.require(len(self._loader.broken) < len(self._paths), "every image is broken")
            order = random.Random(f"{self._seed} {epoch}").sample(self._paths, len(self._paths))
            yield from order[skipped:]
            skipped = 0

    def __iter__(self) -> Iterator[tuple[int, list[tuple[Path, Any]]]]:
        loaded = self._loader.batches(self._shuffled_epochs(), self._batch)
        while self._step < self._steps:
            batch = next(loaded) if self._paths else []
            self._used.update(str(path) for path, _ in batch)
            self._step += 1
            yield self._step, batch

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "broken": {str(path): cause for path, cause in self._loader.broken.items()},
            "names_sha256": self._names_sha256,
            "stamps": {path: self._stamps[path] for path in self._used},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "stamps" in state:  # the first release stored neither these nor the names
            has_the_same_names = state["names_sha256"] == self._names_sha256
            checks.require(has_the_same_names, "images were added or removed since the checkpoint: submit it anew")
            require_unchanged(state["stamps"], self._stamps)
            self._used = set(state["stamps"])
        self._step = state["step"]
        self._loader.broken.update({Path(path): cause for path, cause in state["broken"].items()})
