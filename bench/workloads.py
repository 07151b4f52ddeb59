"""The side work that bench/harvest.py runs."""

import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from freeride.demo.side_work import ENDLESS, StepCounter, StepFile, Submitted, Uncontrolled

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
NAMES = ("pagerank", "resnet50-script", "resnet50")

_MAKE_GRAPH = """
import importlib, sys, numpy
from freeride.demo.side_work import rmat_edges
arrays = importlib.import_module(sys.argv[3])
arrays.save(sys.argv[1], rmat_edges(int(sys.argv[2]), arrays))
"""


def count_printed_steps(output: Callable[[], str]) -> int:
    return int(["0", *re.findall(r"^step (\d+) ", output()[-2000:], re.MULTILINE)][-1])


@dataclass(frozen=True)
class Workload:
    words: list[str]
    is_script: bool = False

    def _as_program(self, device: str) -> tuple[list[str], StepCounter]:
        if self.is_script:
            return self.words, count_printed_steps
        counter = StepFile()
        return counter.arguments(device, self.words), counter.read

    def start_uncontrolled(self, device: str, **environment: str) -> Uncontrolled:
        return Uncontrolled(device, *self._as_program(device), **environment)

    def submit(self, device: str, *, imperative: bool, gate: bool) -> Submitted:
        if not imperative and not self.is_script:
            return Submitted(*self.words, device=device, gate=gate)
        arguments, count = self._as_program(device)
        return Submitted([sys.executable, *arguments], count=count, device=device, gate=gate)


def prepare(name: str, directory: Path, *, on_gpu: bool) -> Workload:
    if name == "resnet50-script":
        return Workload([str(EXAMPLES / "resnet50_script.py"), "--steps", ENDLESS, "--batch", "64"], is_script=True)
    if name == "resnet50":
        size = ["--batch", "64"] if on_gpu else ["--batch", "2", "--size", "32"]
        return Workload(["image-train", "--model", "resnet50", "--steps", ENDLESS, *size])
    graph = directory / "rmat.npy"
    # In a process of its own, so that this one never holds a CUDA context.
    subprocess.run(
        [sys.executable, "-c", _MAKE_GRAPH, graph, *(["22", "cupy"] if on_gpu else ["15", "numpy"])], check=True
    )
    return Workload(["pagerank", str(graph), "--out", str(directory / "ranks.csv"), "--iterations", ENDLESS])
