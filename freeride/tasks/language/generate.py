"""The `generate` task."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import freeride
from freeride.tasks.files import checks
from freeride.tasks.language import records
from freeride.tasks.language.records import Record
from freeride.tasks.language.sequences import Sampling, Sequence

DEFAULT_TOP_K = 50  # as in transformers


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
    continuous: bool | None = None,
) -> None:
    """Continues each {"id", "prompt"} line, and writes {"id", "text"} or {"id", "error"}.

    --chat wraps each prompt in the model's chat template. By default --batch-tokens is what fills 4 GiB of cache.
    Batches are continuous where a GPU has flash attention for the model, and static elsewhere.

    Example: freeride submit generate prompts.jsonl --model distilbert/distilgpt2 --out texts.jsonl
    """
    import torch

    from freeride.tasks.language.generators import Generator

    generator = Generator(model, ctx.device)
    tokenizer, settings, context_length = (
        generator.tokenizer,
        generator.network.generation_config,
        generator.context_length,
    )
    checks.require(not chat or bool(tokenizer.chat_template), f"{model} has no chat template: leave out --chat")
    room = context_length - (0 if generator.two_part else max_new_tokens)
    checks.require(room > 0, f"--max-new-tokens must be below the model's context, {context_length}")
    top_k = DEFAULT_TOP_K if settings.top_k is None else settings.top_k
    top_p = 1.0 if settings.top_p is None else settings.top_p
    options: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {}
    with ctx.setup():
        generator.set_up(batch, batch_tokens, continuous, **options)
    torch.manual_seed(seed + ctx.shard[0])

    def plan(window: list[Record]) -> Iterator[list[Record]]:
        texts = [record.text for record in window]
        if chat:
            turns = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        for record, tokens in zip(window, tokenizer(texts, add_special_tokens=not chat).input_ids, strict=True):
            sampling = Sampling(temperature, top_k, top_p, seed=f"{seed} {record.line_number}")
            record.sequences = [Sequence(tokens, max_new_tokens, sampling, is_reply=generator.two_part)]
            if not 0 < len(tokens) <= room:
                record.fail(f"the prompt has {len(tokens):,} tokens, and there is room for 1 to {room:,}")
        return generator.plan(window)

    def run(rows: list[Record]) -> Iterator[None]:
        yield from generator.run(rows)
        for record in rows:
            (sequence,) = record.sequences
            record.result = {"text": generator.texts.of(sequence, sequence.new_tokens)}

    records.process(ctx, prompts, "prompt", out, plan, run)
