"""The simulator's forecast of net gain for three published training layouts. None of them has been run.

docs/benchmarks.md has the sources and the assumptions.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import common

from freeride.agents.options import Options
from freeride.schedule.model import Job
from freeride.schedule.schedules import one_f_one_b
from freeride.schedule.simulator import simulate

MEASURED = Path(__file__).parent / "results/paper/cnns.json"
# All three recompute activations, so a backward pass is a forward pass and two gradients.
BACKWARD_IN_FORWARDS = 3.0


@dataclass(frozen=True)
class Layout:
    name: str
    gpus: int
    tensor_ways: int
    stages: int
    batch: int
    micro_batch: int

    @property
    def micro_batches(self) -> int:
        replicas = self.gpus // (self.tensor_ways * self.stages)
        return self.batch // (replicas * self.micro_batch)


LAYOUTS = [
    Layout("BLOOM 176B", gpus=384, tensor_ways=4, stages=12, batch=2048, micro_batch=2),
    Layout("MT-NLG 530B", gpus=3360, tensor_ways=8, stages=35, batch=1920, micro_batch=1),
    Layout("Megatron-LM 1T", gpus=3072, tensor_ways=8, stages=64, batch=3072, micro_batch=1),
]


def forecast(layout: Layout, harvest: float, slowdown: float) -> dict[str, Any]:
    stages = layout.stages
    forward, backward = (1.0,) * stages, (BACKWARD_IN_FORWARDS,) * stages
    job = Job(layout.micro_batches, forward, backward, (0.0,) * stages, (0.0,) * (stages - 1))
    bubble_share = simulate(job, one_f_one_b(job)).bubble_share
    net_gain = bubble_share * harvest - slowdown
    return {
        "layout": layout.name,
        "gpus": layout.gpus,
        "stages": layout.stages,
        "micro_batches": layout.micro_batches,
        "bubble_share": bubble_share,
        "net_gain": net_gain,
        "gpus_won": net_gain * layout.gpus,
    }


def main() -> None:
    least_measured = min(row["harvest"] for row in json.loads(MEASURED.read_text())["rows"])
    parser = common.parser(__doc__)
    parser.add_argument(
        "--harvest", type=float, default=least_measured, help="by default the least of the CNNs' on the rig"
    )
    parser.add_argument("--slowdown", type=float, default=Options().max_slowdown, help="by default the whole budget")
    options = parser.parse_args()
    if not (0 <= options.harvest <= 1 and 0 <= options.slowdown <= 1):
        parser.error("--harvest and --slowdown are fractions, from 0 to 1")
    rows = [forecast(layout, options.harvest, options.slowdown) for layout in LAYOUTS]
    if options.json:
        common.print_json({"simulated": True, "harvest": options.harvest, "slowdown": options.slowdown, "rows": rows})
        return
    print(f"Simulated, with a harvest of {options.harvest:.1%} and a slowdown of {options.slowdown:.1%}.\n")
    columns = {
        "Layout": "{layout}",
        "GPUs": "{gpus:,}",
        "Stages": "{stages}",
        "Micro-batches": "{micro_batches}",
        "Bubble share": "{bubble_share:.1%}",
        "Net gain": "{net_gain:.1%}",
        "In GPUs": "{gpus_won:.0f}",
    }
    common.print_markdown(list(columns), [[cell.format(**row) for cell in columns.values()] for row in rows])


if __name__ == "__main__":
    common.run(main)
