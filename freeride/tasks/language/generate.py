"""The `generate` task."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import freeride
from freeride.tasks.files import checks
from freeride.tasks.language import records
from freeride.tasks.language.records import Record

PREFILL_TOKENS = 4096


def check(
    prompts: Path, out: Path, max_new_tokens: int, temperature: float, batch: int, batch_tokens: int | None, **_: object
) -> None:
    checks.require(max_new_tokens > 0, "--max-new-tokens must be 1 or more")
    checks.require(0 <= temperature <= 100, "--temperature must be from 0, which is greedy, to 100")
    records.check(prompts, out, batch, batch_tokens)
    records.require_usable(prompts, "prompt")


@freeride.task
def generate(
    ctx: freeride.Context,
    prompts: Path,
    *,
    model: str,
    out: Path,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    chat: bool = False,
    batch: int = 1024,
    batch_tokens: int | None = None,
    seed: int = 0,
) -> None:
    """Continues each {"id", "prompt"} line, and writes {"id", "text"} or {"id", "error"}. A step is one batch.

    --chat wraps each prompt in the model's chat template. By default --batch-tokens is what fills 4 GiB of cache.

    Example: freeride submit generate prompts.jsonl --model distilbert/distilgpt2 --out texts.jsonl
    """
    import torch
    import transformers

    from freeride.tasks.language import models

    with models.loading(model):
        two_part = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False).is_encoder_decoder
        loader = transformers.AutoModelForSeq2SeqLM if two_part else transformers.AutoModelForCausalLM
        tokenizer, network = models.load(model, loader, ctx.device)
    checks.require(not chat or bool(tokenizer.chat_template), f"{model} has no chat template: leave out --chat")
    room = models.context_length(network) - (0 if two_part else max_new_tokens)
    checks.require(room > 0, f"--max-new-tokens must be below the model's context, {models.context_length(network)}")
    sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    can_split = not two_part and models.has_plain_cache(network)
    may_pad = models.is_blind_to_padding(network)
    end_ids = network.generation_config.eos_token_id
    ends = set(end_ids) if isinstance(end_ids, list) else {end_ids}
    torch.manual_seed(seed + ctx.shard[0])
    most_tokens = batch_tokens or models.tokens_that_fit_the_cache(network)
    with ctx.setup():
        network.to(ctx.device)

    def plan(window: list[Record]) -> Iterator[list[Record]]:
        texts = [record.text for record in window]
        if chat:
            turns = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        for record, tokens in zip(window, tokenizer(texts, add_special_tokens=not chat).input_ids, strict=True):
            record.tokens = tokens
            if not 0 < len(record.tokens) <= room:
                record.fail(f"the prompt has {len(record.tokens):,} tokens, and there is room for 1 to {room:,}")
        return records.batches(window, batch, most_tokens, max_new_tokens, may_pad=may_pad)

    def run(rows: list[Record]) -> None:
        given = models.padded(rows, "right" if two_part else "left", ctx.device)
        # Prompts go in a few columns at a time, so that no kernel is long.
        columns = max(1, PREFILL_TOKENS // len(rows))
        in_pieces = {"prefill_chunk_size": columns} if can_split and columns < given.input_ids.shape[1] else {}
        made = network.generate(**given, **in_pieces, max_new_tokens=max_new_tokens, pad_token_id=0, **sampling)
        start = 1 if two_part else given.input_ids.shape[1]  # a decoder begins with one token of its own
        for record, tokens in zip(rows, made.tolist(), strict=True):
            new_tokens = _until_the_end(tokens[start:], ends)
            if two_part:
                record.result = {"text": tokenizer.decode(tokens[:start] + new_tokens, skip_special_tokens=True)}
            else:
                record.result = {"text": _continuation(tokenizer, record.tokens, new_tokens)}

    records.process(ctx, prompts, "prompt", out, plan, run)


def _until_the_end(tokens: list[int], ends: set[int]) -> list[int]:
    """A row that ends before the others is filled up with padding."""
    return next((tokens[: place + 1] for place, token in enumerate(tokens) if token in ends), tokens)


def _continuation(tokenizer: Any, prompt: list[int], new_tokens: list[int]) -> str:
    """It is decoded behind its prompt, since some tokenizers drop the space at the start of a text."""
    start, whole, alone = tokenizer.batch_decode([prompt, prompt + new_tokens, new_tokens], skip_special_tokens=True)
    return str(whole[len(start) :] if whole.startswith(start) else alone)
