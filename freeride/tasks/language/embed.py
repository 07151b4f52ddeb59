"""The `embed` task."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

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

    A text beyond the model's length is cut, and its line says "truncated". --pooling follows the model's
    sentence-transformers settings, or else is the mean.

    Example: freeride submit embed texts.jsonl --model sentence-transformers/all-MiniLM-L6-v2 --out vectors.jsonl
    """
    import torch
    import transformers

    from freeride.tasks.language import models

    with models.loading(model):
        tokenizer, network = models.load(model, transformers.AutoModel, ctx.device)
    network = network.get_encoder() if network.config.is_encoder_decoder else network
    published = _settings(model, "1_Pooling/config.json")
    if pooling is None and published.get("pooling_mode_cls_token"):
        pooling = "first"
    elif pooling is None and published.get("pooling_mode_lasttoken"):
        pooling = "last"
    trained_length = _settings(model, "sentence_bert_config.json").get("max_seq_length") or tokenizer.model_max_length
    longest = min(trained_length, models.context_length(network))
    with ctx.setup():
        network.to(ctx.device)
    cut: set[int] = set()

    def plan(window: list[Record]) -> Iterator[list[Record]]:
        cut.clear()
        for record, tokens in zip(window, tokenizer([record.text for record in window]).input_ids, strict=True):
            record.tokens = tokens
            if len(tokens) > longest:
                record.tokens = tokenizer(record.text, truncation=True, max_length=longest).input_ids
                cut.add(id(record))
            elif not tokens:
                record.fail("the text has no tokens")
        return records.batches(window, batch, batch_tokens, 0)

    def run(rows: list[Record]) -> None:
        given = models.padded(tokenizer, rows, "right", ctx.device)
        states, lengths = network(**given).last_hidden_state.float(), given.attention_mask.sum(1)
        if pooling in ("first", "last"):
            vectors = states[torch.arange(len(rows)), (lengths - 1) * (pooling == "last")]
        else:
            vectors = (states * given.attention_mask[..., None]).sum(1) / lengths[:, None]
        vectors = torch.nn.functional.normalize(vectors) if normalize else vectors
        rounded = vectors.cpu().double().round(decimals=8)  # float32's digits, and no more
        for record, vector, is_finite in zip(rows, rounded.tolist(), rounded.isfinite().all(1).tolist(), strict=True):
            record.result = {"embedding": vector} | ({"truncated": True} if id(record) in cut else {})
            if not is_finite:
                record.fail("the model gave numbers that are not finite")

    records.process(ctx, texts, "text", out, plan, run)


def _settings(model: str, file_name: str) -> dict[str, Any]:
    from transformers.utils import cached_file

    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(Path(cached_file(model, file_name) or "").read_text()))
    return {}
