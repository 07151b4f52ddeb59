"""The side work that the benchmarks run."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from freeride.demo.side_work import ENDLESS, StepCounter, StepFile, Submitted, Uncontrolled
from harness import BENCH, inputs

EXAMPLES = BENCH.parent / "examples"
CNNS = ("resnet18", "resnet50", "vgg19")
NAMES = ("pagerank", "sgd", "resize", *CNNS, "generate", "resnet50-script", "finetune-script")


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
    """Sizes on a CPU are small, and only show that everything runs."""

    def made(maker: str, file_name: str, *arguments: object) -> str:
        # In a process of its own, so that this one never holds a CUDA context.
        path = directory / f"{name}-{file_name}"
        subprocess.run(
            [sys.executable, "-P", inputs.__file__, maker, path, json.dumps(arguments)], check=True, stdout=sys.stderr
        )
        return str(path)

    out = ["--out", str(directory / f"{name}-out")]
    if name in CNNS:
        size = ["--batch", "64"] if on_gpu else ["--batch", "2", "--size", "32"]
        return Workload(["image-train", "--model", name, "--steps", ENDLESS, *size])
    if name == "resnet50-script":
        return Workload([str(EXAMPLES / "resnet50_script.py"), "--steps", ENDLESS, "--batch", "64"], is_script=True)
    if name == "pagerank":
        graph = made("rmat", "graph.npy", *((22, "cupy") if on_gpu else (15, "numpy")))
        return Workload(["pagerank", graph, *out, "--iterations", ENDLESS])
    if name == "sgd":
        ratings = made("graph_ratings", "ratings.txt", *((20, "cupy") if on_gpu else (13, "numpy")))
        return Workload(["sgd", ratings, *out, "--epochs", "1000000000"])
    if name == "resize":
        return Workload(
            [
                "resize",
                made("photos", "photos", 30_000 if on_gpu else 4000, 640, 426),
                *out,
                "--size=2048x2048",
                "--filter=lanczos",
            ]
        )
    model = ["--model", made("language_model", "model", *((12, 768) if on_gpu else (1, 64)))]
    if name == "generate":
        batches = ["--max-new-tokens=8", f"--batch={256 if on_gpu else 4}"]
        return Workload(["generate", made("prompts", "prompts.jsonl", 400_000, 48, 48), *model, *out, *batches])
    size = [] if on_gpu else ["--batch=1", "--length=32"]
    return Workload([str(EXAMPLES / "finetune_script.py"), *model, *out, "--steps=1000000", *size], is_script=True)
