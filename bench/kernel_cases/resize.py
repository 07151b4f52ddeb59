"""32 frames of 4K to 960 x 540, beside torchvision's antialiased resize of the same bytes."""

import functools
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import InterpolationMode, functional

from freeride.tasks.resize.resamplers import GpuResampler
from kernel_cases import timing

CASES = ("bilinear", "bicubic")
COUNT, HEIGHT, WIDTH = 32, 2160, 3840
SIZE = 960, 540


def prepare(_case: str) -> None:
    """Nothing is prepared on the host."""


def measure(case: str, _prepared: None) -> Iterator[dict[str, Any]]:
    frames = torch.randint(256, (COUNT, HEIGHT, WIDTH, 3), dtype=torch.uint8, device="cuda")
    batch = cupy.from_dlpack(frames).reshape(COUNT, HEIGHT, -1)

    def build() -> Any:
        return functools.partial(GpuResampler(SIZE, case).resize_batch, batch, WIDTH, 3)

    ours = build()
    for index in (0, -1):
        expected = Image.fromarray(frames[index].cpu().numpy()).resize(SIZE, Image.Resampling[case.upper()])
        np.testing.assert_allclose(
            ours()[index].get().reshape(SIZE[1], -1, 3).astype(int), np.asarray(expected), atol=2
        )
    peer = functools.partial(functional.resize, size=SIZE[::-1], interpolation=InterpolationMode(case), antialias=True)
    layouts = frames.permute(0, 3, 1, 2), frames.permute(0, 3, 1, 2).contiguous()
    yield {
        "case": f"resize, {case}",
        "ours_ms": timing.median_ms(ours),
        "peer_ms": min(timing.median_ms(functools.partial(peer, layout), 2) for layout in layouts),
        "floor_ms": timing.floor_ms(batch.nbytes + ours().nbytes),
        "longest_launch_us": timing.longest_launch_us(build),
        "prepare_s": 0.0,
    }
