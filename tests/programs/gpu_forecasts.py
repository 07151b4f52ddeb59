"""A gated task. It prints what the gate forecasts for each of a few long launches, and what that really takes."""

import functools
import json
import os
from pathlib import Path

import cupy
import torch

from freeride.bus.page import Page

SPINS = 'extern "C" __global__ void spin() { for (long long start = clock64(); clock64() - start < 6000000;) {} }'
lanes = Page(Path(os.environ["FREERIDE_PAGE"])).slot(1).lanes


def forecast_and_real_ms(launch):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    rows.mul_(1)  # so that what ran before tells nothing
    queued_us = sum(lane.queued_us for lane in lanes)
    start.record()
    launch()
    end.record()
    end.synchronize()
    return (sum(lane.queued_us for lane in lanes) - queued_us) / 1000, start.elapsed_time(end)


rows = torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16)
weights = [torch.randn(width, 4096, device="cuda", dtype=torch.bfloat16) for width in (14336, 14336, 14336, 128256)]
launches = [functools.partial(torch.nn.functional.linear, rows, weight) for weight in weights]
launches.append(functools.partial(cupy.RawKernel(SPINS, "spin"), (1,), (1,), ()))
for _ in range(10):
    seen = list(map(forecast_and_real_ms, launches))
print(json.dumps(seen))
