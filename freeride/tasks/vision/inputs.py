"""Batches of images for a classifier, from files or synthetic."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from freeride.tasks.files import batches, checks, images

if TYPE_CHECKING:
    import torch

ModelName = Literal["resnet18", "resnet50", "vgg19"]
SYNTHETIC_CLASSES = 1000
VGG_ROWS = 32
CROP_SHARE = 0.875
# ImageNet's, which published weights expect.
CHANNEL_MEANS, CHANNEL_DEVIATIONS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def rows_at_once(model: str, batch: int) -> int:
    """VGG's kernels run for over 2 ms on a whole batch. It has no batch normalisation, so a batch can be split."""
    return min(batch, VGG_ROWS) if model == "vgg19" else batch


def check(data: Path | None, out: Path | None, weights: Path | None, batch: int, size: int | None) -> None:
    checks.require(1 <= batch <= 65536, "--batch must be from 1 to 65536")
    checks.require(size is None or 32 <= size <= 4096, "--size must be from 32 to 4096 pixels")
    if data is not None:
        checks.require_folder(data)
    if weights is not None:
        checks.require_file(weights, 2**34)
    if out is not None:
        checks.require_output(out, weights)
    checks.require_modules("tasks", "torch", "PIL")


def crop_loader(size: int, batch: int) -> batches.Loader[NDArray[Any]]:
    """Gives the centre of each image as a square of RGB bytes."""
    from PIL import Image

    def prepare(path: Path) -> NDArray[Any]:
        image = images.without_alpha(images.load(path)).convert("RGB")
        side = min(image.size) * CROP_SHARE
        left, top = (image.width - side) / 2, (image.height - side) / 2
        return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side)))

    return batches.Loader(prepare, ahead=2 * batch)


class Normaliser:
    """Bytes travel to the device, and become floats there."""

    def __init__(self, device: str) -> None:
        import torch

        self._means = torch.tensor(CHANNEL_MEANS, device=device)[:, None, None] * 255
        self._deviations = torch.tensor(CHANNEL_DEVIATIONS, device=device)[:, None, None] * 255

    def __call__(self, batch: list[tuple[Path, NDArray[Any]]]) -> "torch.Tensor":
        import torch

        crops = np.stack([crop for _, crop in batch])
        on_device = torch.from_numpy(crops).to(self._means.device).permute(0, 3, 1, 2).contiguous()
        return (on_device - self._means) / self._deviations
