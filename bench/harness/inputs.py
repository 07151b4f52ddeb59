"""Makes the benchmarks' input files, with no download: MAKER PATH ARGUMENTS_AS_JSON."""

import importlib
import json
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from freeride.demo.side_work import rmat_edges


def rmat(path: Path, scale: int, array_module: str) -> None:
    arrays = importlib.import_module(array_module)
    arrays.save(str(path), rmat_edges(scale, arrays))


def skewed_ratings(count: int, arrays: Any = np) -> tuple[Any, Any, Any]:
    """Users, items and ratings from a hidden model of rank 4 plus noise. Popularity falls off as a power."""
    random = arrays.random.default_rng(0)
    sizes = max(50, count // 100), max(50, count // 1000)

    def draw_ids(size: int, skew: int) -> Any:
        by_popularity = arrays.asarray(np.random.default_rng(size).permutation(size).astype(np.int32))
        return by_popularity[(random.random(count) ** skew * size).astype(np.int32)]

    users, items = draw_ids(sizes[0], skew=2), draw_ids(sizes[1], skew=3)
    values = 3 + 0.5 * random.standard_normal(count, dtype=np.float32)
    for _ in range(4):
        user_taste, item_taste = (random.standard_normal(size, dtype=np.float32) for size in sizes)
        values += 0.4 * user_taste[users] * item_taste[items]
    return users, items, values


def digit_lines(columns: list[Any], widths: list[int]) -> bytes:
    """Far faster than np.savetxt. Every number must fill its width."""
    text = np.full((len(columns[0]), sum(widths) + len(widths)), ord(" "), np.uint8)
    end = 0
    for column, width in zip(columns, widths, strict=True):
        for place in range(width):
            text[:, end + width - 1 - place] = column // 10**place % 10 + ord("0")
        end += width + 1
    text[:, -1] = ord("\n")
    return text.tobytes()


def ratings(path: Path, count: int) -> None:
    users, items, values = skewed_ratings(count)
    path.write_bytes(digit_lines([users + 10**6, items + 10**6, values.round().clip(1, 5).astype(np.int32)], [7, 7, 1]))


def graph_ratings(path: Path, scale: int, array_module: str) -> None:
    """A rating on each edge of an R-MAT graph."""
    edges = rmat_edges(scale, importlib.import_module(array_module))
    if array_module == "cupy":
        edges = edges.get()
    users, items = edges.T
    path.write_bytes(digit_lines([users + 10**6, items + 10**6, 1 + (users ^ items) % 5], [7, 7, 1]))


def photos(path: Path, count: int, width: int, height: int) -> None:
    """Links to one JPEG with detail at every scale."""
    from PIL import Image

    random, pixels = np.random.default_rng(0), np.zeros((height, width, 3))
    for side, weight in ((8, 0.6), (64, 0.3), (width // 2, 0.1)):
        noise = Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8))
        pixels += weight * np.asarray(noise.resize((width, height)))
    path.mkdir()
    Image.fromarray(pixels.astype(np.uint8)).save(path / "0.jpg", quality=90)
    for number in range(1, count):
        os.link(path / "0.jpg", path / f"{number}.jpg")


def prompts(path: Path, count: int, shortest: int, longest: int) -> None:
    """Passages of Python's language reference, of between `shortest` and `longest` characters."""
    reference = "".join(topics.values()).encode("ascii", "replace").decode()
    text = " ".join(reference.split())
    random = np.random.default_rng(0)
    starts = random.integers(len(text) - longest, size=count)
    lengths = random.integers(shortest, longest + 1, count)
    with path.open("w") as file:
        for number, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
            print(json.dumps({"id": number, "prompt": text[start : start + length]}), file=file)


def language_model(path: Path, layers: int, width: int) -> None:
    """GPT-2 with random weights, and a token for each byte."""
    import tokenizers
    import torch
    import transformers

    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(path)
    torch.manual_seed(0)
    shape = {"n_layer": layers, "n_embd": width, "n_head": width // 64, "vocab_size": len(alphabet)}
    config = transformers.GPT2Config(**shape, bos_token_id=256, eos_token_id=256, initializer_range=0.1)
    transformers.GPT2LMHeadModel(config).save_pretrained(path)


if __name__ == "__main__":
    maker, target, arguments = sys.argv[1:]
    globals()[maker](Path(target), *json.loads(arguments))
