"""Checks each CUDA kernel's result, then times it beside its peer and its memory floor. Needs a GPU.

Example: python bench/kernels.py pagerank resize
"""

import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import common

from freeride.errors import FreeRideError
from freeride.system import devices

KERNELS = ("resize", "pagerank", "sgd", "extremes")


def _table_row(row: dict[str, Any]) -> list[str]:
    formats = dict.fromkeys(("ours_ms", "peer_ms", "speedup", "floor_ms"), ".2f")
    formats |= {"longest_launch_us": ".0f", "prepare_s": ".1f"}
    return [row["case"], *(format(row[key], form) if key in row else "" for key, form in formats.items())]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=f"any of {', '.join(KERNELS)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.kernels) - set(KERNELS):
        parser.error(f"unknown kernel {unknown.pop()!r}")
    if not devices.visible_gpus():
        raise FreeRideError("no GPU is visible, and these kernels run on nothing else")

    modules = [importlib.import_module(f"kernel_cases.{name}") for name in options.kernels or KERNELS]
    with ThreadPoolExecutor(8) as pool:  # preparing takes far longer than timing
        pending = [(module, case, pool.submit(module.prepare, case)) for module in modules for case in module.CASES]
    rows = []
    for module, case, prepared in pending:
        for row in module.measure(case, prepared.result()):
            if "peer_ms" in row:
                row["speedup"] = row["peer_ms"] / row["ours_ms"]
            rows.append(row)
            common.say(json.dumps(row))
    if options.json:
        common.print_json({"rows": rows})
        return
    common.print_markdown(
        ["Case", "Ours, ms", "Peer, ms", "Speed-up", "Floor, ms", "Longest launch, µs", "Preparation, s"],
        [_table_row(row) for row in rows],
    )
    print(common.hardware())


if __name__ == "__main__":
    common.run(main)
