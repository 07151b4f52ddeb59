"""Slowdown and harvest beside NCCL, for three frameworks and for programs that know nothing of FreeRide.

docs/benchmarks.md has the method. Without a GPU, two cases run on a core over gloo, and only show that the rig works.

Example: python bench/pipelines.py --cases torch-paper programs --programs scoring jax-training --out report.json
"""

import argparse
import os
from pathlib import Path

from harness import common
from pipeline_cases import side_programs
from pipeline_cases.cases import CASES, SCALES
from pipeline_cases.measurement import Measurement, least_seconds
from pipeline_cases.results import Results
from pipeline_cases.rig import Rig

from freeride.system import devices


def _parse_options(has_gpu: bool) -> argparse.Namespace:
    cases = list(CASES) if has_gpu else ["torch-small", "deepspeed-small"]
    programs = list(side_programs.PROGRAMS) if has_gpu else ["threads"]
    parser = common.parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--programs", nargs="+", choices=programs, default=programs, help="most cases use the first")
    parser.add_argument(
        "--rounds", type=int, choices=range(2, 1000), metavar="N", help="by default 6, or 3 at paper scale"
    )
    parser.add_argument("--with-blocks", action="store_true", help="add each block's times and bubbles to the JSON")
    parser.add_argument("--out", type=Path, metavar="FILE", help="keep the JSON there, written again after each row")
    return parser.parse_args()


def main() -> None:
    gpus = devices.visible_gpus()
    options = _parse_options(bool(gpus))
    device = gpus[0] if gpus else f"cpu:{max(os.sched_getaffinity(0))}"
    cases = {name: CASES[name] for name in options.cases}
    rounds = {name: options.rounds or SCALES[case.scale].rounds for name, case in cases.items()}
    results = Results(options.out, prints_table=not options.json, with_blocks=options.with_blocks)
    with Rig(list(cases.values()), list(dict.fromkeys(options.programs)), device, results) as rig:
        for name, case in cases.items():
            seconds = least_seconds(case, rig.programs_of(case), rounds[name])
            common.say(f"{name} will take at least {seconds:.0f} s, once everything has started")
        rig.start()
        for name, case in cases.items():
            if pipeline := rig.pipeline_of(case):
                with rig.dropping_the_pipeline_if_it_fails(pipeline, name):
                    Measurement(name, case, rig, pipeline).run(rounds[name], results)
        if options.json:
            common.print_json(results.report())
    results.require_no_failure()


if __name__ == "__main__":
    common.run(main)
