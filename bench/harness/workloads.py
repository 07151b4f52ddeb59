"""The side work that the benchmarks run."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freeride.demo.side_work import ENDLESS, StepCounter, StepFile, Submitted, Uncontrolled
from harness import BENCH, inputs

EXAMPLES = BENCH.parent / "examples"
CNNS = ("resnet18", "resnet50", "vgg19")
NAMES = ("pagerank", "sgd", "resize", *CNNS, "generate", "resnet50-script", "finetune-script")


def count_printed_steps(output: Callable[[], str]) -> int:
    numbers = re.findall(r"^step (\d+) ", output()[-2000:], re.MULTILINE)
    return int(numbers[-1]) if numbers else 0


class SubmittedCommand(Submitted):
    """The agent sees no steps in a command, so `count` finds them."""

    def __init__(self, command: list[str], count: StepCounter, **options: Any) -> None:
        super().__init__(command, **options)
        self._count = count

    def steps(self) -> int:
        super().steps()  # raises if it has ended, or was started again
        return self._count(lambda: self._client.logs(self.id))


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
        arguments, count = self._as_program(device)
        return Uncontrolled(device, arguments, count, **environment)

    def submit(self, device: str, *, imperative: bool, gate: bool) -> Submitted:
        if not imperative and not self.is_script:
            return Submitted(*self.words, device=device, gate=gate)
        arguments, count = self._as_program(device)
        return SubmittedCommand([sys.executable, *arguments], count, device=device, gate=gate)


def prepare(name: str, directory: Path, *, on_gpu: bool) -> Workload:
    """Sizes on a CPU are small, and only show that everything runs."""

    def made(maker: str, file_name: str, *arguments: object) -> str:
        # In a process of its own, so that this one never holds a CUDA context.
        path = directory / f"{name}-{file_name}"
        command = [sys.executable, "-P", inputs.__file__, maker, path, json.dumps(arguments)]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return str(path)

    out = ["--out", str(directory / f"{name}-out")]
    array_module = "cupy" if on_gpu else "numpy"
    if name in CNNS:
        size = ["--batch", "64"] if on_gpu else ["--batch", "2", "--size", "32"]
        return Workload(["image-train", "--model", name, "--steps", ENDLESS, *size])
    if name == "resnet50-script":
        return Workload([str(EXAMPLES / "resnet50_script.py"), "--steps", ENDLESS, "--batch", "64"], is_script=True)
    if name == "pagerank":
        graph = made("rmat", "graph.npy", 22 if on_gpu else 15, array_module)
        return Workload(["pagerank", graph, *out, "--iterations", ENDLESS])
    if name == "sgd":
        ratings = made("graph_ratings", "ratings.txt", 20 if on_gpu else 13, array_module)
        return Workload(["sgd", ratings, *out, "--epochs", "1000000000"])
    if name == "resize":
        photos = made("photos", "photos", 30_000 if on_gpu else 4000, 640, 426)
        return Workload(["resize", photos, *out, "--size=2048x2048", "--filter=lanczos"])
    layers, width = (12, 768) if on_gpu else (1, 64)
    model = ["--model", made("language_model", "model", layers, width)]
    if name == "generate":
        batches = ["--max-new-tokens=8", f"--batch={256 if on_gpu else 4}"]
        return Workload(["generate", made("prompts", "prompts.jsonl", 400_000, 48, 48), *model, *out, *batches])
    size = [] if on_gpu else ["--batch=1", "--length=32"]
    return Workload([str(EXAMPLES / "finetune_script.py"), *model, *out, "--steps=1000000", *size], is_script=True)
