"""What work in a wait costs the computation behind it, probably through the GPU's power limit, without FreeRide.

One stream rests, copies or multiplies for 200 ms, and then does 400 ms of matrix products, which are timed.

Example: python bench/power_limit.py --rounds 8
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from harness import common

from freeride.demo.comparison import mean_and_margin
from freeride.errors import FreeRideError

WAIT_S, COMPUTATION_S = 0.2, 0.4
WIDTH = 4096


def _seconds(launch: Callable[[], object], count: int) -> float:
    start_s = time.perf_counter()
    for _ in range(count):
        launch()
    torch.cuda.synchronize()
    return time.perf_counter() - start_s


def _lasting(seconds: float, launch: Callable[[], object]) -> Callable[[], float]:
    """A fixed number of launches, which takes about that long."""
    _seconds(launch, 5)
    count = round(seconds / _seconds(launch, 100) * 100)
    return lambda: _seconds(launch, count)


def _compare(dtype: torch.dtype, waits: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    matrix = torch.rand(WIDTH, WIDTH, device="cuda", dtype=dtype)
    compute = _lasting(COMPUTATION_S, lambda: matrix @ matrix)
    computations_s = defaultdict(list)
    for number in range(rounds):
        for name in reversed(waits) if number % 2 else waits:
            waits[name]()
            computations_s[name].append(compute())
    rested_s = computations_s.pop("rest")
    figures = {"after_rest_ms": statistics.fmean(rested_s) * 1000}
    for name, lengths_s in computations_s.items():
        more_s, margin_s = mean_and_margin([each - rested for each, rested in zip(lengths_s, rested_s, strict=True)])
        figures |= {f"more_after_{name}_ms": more_s * 1000, f"margin_after_{name}_ms": margin_s * 1000}
    return figures


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), metavar="N", default=4)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise FreeRideError("no GPU is visible")
    matrix = torch.randn(WIDTH, WIDTH, device="cuda", dtype=torch.bfloat16)
    copied = torch.empty(2, 2**28, dtype=torch.uint8, device="cuda")
    waits: dict[str, Callable[[], object]] = {
        "rest": lambda: time.sleep(WAIT_S),
        "copies": _lasting(WAIT_S, lambda: copied[0].copy_(copied[1])),
        "products": _lasting(WAIT_S, lambda: matrix @ matrix),
    }
    report = {name: _compare(getattr(torch, name), waits, options.rounds) for name in ("float32", "bfloat16")}
    if options.json:
        common.print_json(report)
    else:
        rows = [[name, *(f"{value:.1f}" for value in figures.values())] for name, figures in report.items()]
        common.print_markdown(["Computation", *report["float32"]], rows)


if __name__ == "__main__":
    common.run(main)
