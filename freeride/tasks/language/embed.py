"""The `embed` task."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import freeride
from freeride.tasks.language import records
from freeride.tasks.language.records import Record


def check(texts: Path, out: Path, batch: int, batch_tokens: int, **_: object) -> None:
    records.check(texts, out, batch, batch_tokens)
    records.require_usable(texts, "text")


@freeride.task
def embed(
    ctx: freeride.Context,
    texts: Path,
    *,
    model: str,
    out: Path,
    pooling: Literal["mean", "first", "last"] | None = None,
    normalize: bool = True,
    batch: int = 1024,
    batch_tokens: int = 32768,
) -> None:
    """Embeds each {"id", "text"} line, and writes {"id", "embedding"} or {"id", "error"}. A step is one batch.

    A text beyond the model's length is cut, and its line says "truncated". A sentence-transformers model runs with
    all of its own layers and settings. For any other, --pooling is the mean by default.

    Example: freeride submit embed texts.jsonl --model sentence-transformers/all-MiniLM-L6-v2 --out vectors.jsonl
    """
    import torch

    from freeride.tasks.language import encoders, models

    with models.loading(model):
        encoder = encoders.load(model, pooling, ctx.device)
    with ctx.setup():
        encoder.network.to(ctx.device)
    cut: set[int] = set()

    def plan(window: list[Record]) -> Iterator[list[Record]]:
        cut.clear()
        for record, tokens in zip(window, encoder.tokenize([record.text for record in window]), strict=True):
            record.tokens = tokens
            if len(tokens) > encoder.most_tokens:
                (record.tokens,) = encoder.tokenize([record.text], truncation=True, max_length=encoder.most_tokens)
                cut.add(id(record))
            elif not tokens:
                record.fail("the text has no tokens")
        return records.batches(window, batch, batch_tokens)

    def run(rows: list[Record]) -> None:
        vectors = encoder.encode(rows)
        vectors = torch.nn.functional.normalize(vectors) if normalize else vectors
        rounded = vectors.cpu().double().round(decimals=8)  # float32's digits, and no more
        for record, vector, is_finite in zip(rows, rounded.tolist(), rounded.isfinite().all(1).tolist(), strict=True):
            record.result = {"embedding": vector} | ({"truncated": True} if id(record) in cut else {})
            if not is_finite:
                record.fail("the model gave numbers that are not finite")

    records.process(ctx, texts, "text", out, plan, run)
