"""Whole tasks on the free device beside plain alternatives, and how fast a large edge list loads.

Example: python bench/throughput.py resize generate
"""

import contextlib
import functools
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from harness import common, inputs

from freeride.system import devices
from freeride.tasks.resize import nvjpeg
from freeride.tasks.resize.converters import QUALITY
from freeride.worker.pacing import Pacer
from freeride.worker.runner import run_task

BACKEND = "cuda" if devices.visible_gpus() else "cpu"
NEW_TOKENS = 32


def _seconds(work: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        work()
    return time.perf_counter() - start_s


def _task_seconds(target: str, *arguments: object) -> float:
    return _seconds(lambda: run_task(target, list(map(str, arguments)), BACKEND, Pacer(lambda *_: None)))


def _pillow_resize(source: Path) -> None:
    from PIL import Image

    with Image.open(source) as image:
        image.resize((960, 540), Image.Resampling.BILINEAR).save(source.parent.parent / source.name, quality=90)


def resize(directory: Path) -> dict[str, Any]:
    """4K JPEG to 960 x 540, beside a process of Pillow on every core. Imports and compiling do not count."""
    count = (48 if BACKEND == "cuda" else 12) * common.hardware()["cores"]
    for name, size in (("few", 1), ("many", count)):
        inputs.photos(directory / name, size, 3840, 2160)
    options = "--out", directory / "out", "--size=960x540", "--filter=bilinear"
    _task_seconds("resize", directory / "few", *options)
    report = {"files_per_s": count / _task_seconds("resize", directory / "many", *options)}
    if BACKEND == "cuda" and nvjpeg.Codec.find(QUALITY):
        with mock.patch.object(nvjpeg.Codec, "find", return_value=None):
            report["without_nvjpeg_files_per_s"] = count / _task_seconds("resize", directory / "many", *options)
    sources = list((directory / "many").iterdir())
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        list(pool.map(_pillow_resize, sources[: count // 6]))
        peer_s = _seconds(lambda: list(pool.map(_pillow_resize, sources)))
    return report | {"pillow_files_per_s": count / peer_s}


def generate(directory: Path) -> dict[str, Any]:
    """Prompts of 8 to 200 tokens, beside transformers on batches in file order, with as large a cache.

    Both times include loading.
    """
    import transformers

    count, batch, shape = (2048, 256, (12, 768)) if BACKEND == "cuda" else (64, 16, (2, 128))
    model, prompts = directory / "model", directory / "prompts.jsonl"
    inputs.language_model(model, *shape)
    inputs.prompts(prompts, count, 8, 200)
    texts = [json.loads(line)["prompt"] for line in prompts.read_text().splitlines()]

    def plain(texts: list[str]) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left", pad_token="<end>")
        network = transformers.AutoModelForCausalLM.from_pretrained(model).to(BACKEND)
        for start in range(0, len(texts), batch):
            given = tokenizer(texts[start : start + batch], padding=True, return_tensors="pt").to(BACKEND)
            tokenizer.batch_decode(
                network.generate(**given, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=256)
            )

    plain(texts[:batch])
    options = (
        f"--max-new-tokens={NEW_TOKENS}",
        f"--batch-tokens={batch * (200 + NEW_TOKENS)}",
        "--out",
        directory / "out.jsonl",
    )
    ours_s = _task_seconds("generate", prompts, "--model", model, *options)
    peer_s = _seconds(lambda: plain(texts))
    return {"tokens_per_s": count * NEW_TOKENS / ours_s, "transformers_tokens_per_s": count * NEW_TOKENS / peer_s}


def edge_list(directory: Path) -> dict[str, Any]:
    """100M edges as text, read in a process of its own for its peak memory."""
    edges, block, random = 10**8, 10**6, np.random.default_rng(0)
    path = directory / "edges.txt"
    with path.open("wb") as file:
        for _ in range(edges // block):
            file.write(inputs.digit_lines(list(random.integers(10**6, 10**7, (2, block), np.int32)), [7, 7]))
    program = "import sys, pathlib, freeride.tasks.files.graphs as g; g.read_graph(pathlib.Path(sys.argv[1]))"
    seconds = _seconds(lambda: subprocess.run([sys.executable, "-c", program, path], check=True))
    return {
        "seconds": seconds,
        "peak_over_arrays": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / (8 * edges),
    }


def named_vertices(directory: Path) -> dict[str, Any]:
    """The same 4M edges between a million vertices, with numbers and with names for ids. The target ratio is 3."""
    from freeride.tasks.files.graphs import read_graph

    edges = np.random.default_rng(0).integers(10**6, 2 * 10**6, (2, 4 * 10**6), np.int32)
    numbered = inputs.digit_lines(list(edges), [7, 7])
    numbers, names = directory / "numbers.txt", directory / "names.txt"
    numbers.write_bytes(numbered)
    names.write_bytes(re.sub(rb"\b1", b"user_", numbered))
    rounds = [[_seconds(functools.partial(read_graph, path)) for path in (numbers, names)] for _ in range(3)]
    numbers_s, names_s = np.mean(rounds, axis=0).tolist()
    return {"numbers_s": numbers_s, "names_s": names_s, "names_over_numbers": names_s / numbers_s}


CASES = {"edge-list": edge_list, "named-vertices": named_vertices, "resize": resize, "generate": generate}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    options = parser.parse_args()
    chosen = [name for name in CASES if name in options.cases]  # edge-list first: its peak is that of any child so far
    report = {}
    for name in chosen:
        with tempfile.TemporaryDirectory() as directory:
            report[name] = CASES[name](Path(directory))
        common.say(f"{name}: " + ", ".join(f"{key} {value:,.2f}" for key, value in report[name].items()))
    if options.json:
        common.print_json({"backend": BACKEND, **report})


if __name__ == "__main__":
    common.run(main)
