"""Loads a Hugging Face model by name or from a folder. Code that comes with a model is never run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from freeride import FreeRideError
from freeride.tasks.language.records import Record

_NO_LIMIT = 10**9
CACHE_BYTES = 4 * 2**30
BATCH_TOKENS = (4096, 131072)


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().split("\n")[0]
        raise FreeRideError(f"cannot load the model {name!r}: give a hub name or a folder ({cause})") from error


def load(name: str, loader: Any, device: str) -> tuple[Any, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    model = loader.from_pretrained(name, dtype="auto" if device == "cuda" else torch.float32, trust_remote_code=False)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer, model.eval().requires_grad_(False)


def context_length(model: Any) -> int:
    return int(getattr(model.config, "max_position_embeddings", None) or _NO_LIMIT)


def tokens_that_fit_the_cache(model: Any) -> int:
    """Decoding is bound by the host and by reading the weights, so a batch should be as large as memory allows.

    It goes by the model alone, and not by the memory that is free, so that every run makes the same batches.
    """
    config, (least, most) = model.config.get_text_config(), BATCH_TOKENS
    layers, width, heads = (
        getattr(config, name, 0) for name in ("num_hidden_layers", "hidden_size", "num_attention_heads")
    )
    if not (layers and width and heads):
        return least
    cached_width = (getattr(config, "num_key_value_heads", None) or heads) * width // heads
    return int(min(max(least, CACHE_BYTES // (2 * layers * cached_width * model.dtype.itemsize)), most))


def has_plain_cache(model: Any) -> bool:
    """Attention alone, over a cache that can grow by several tokens at once."""
    config, settings = model.config.get_text_config(), model.generation_config
    kinds = getattr(config, "layer_types", None) or ["full_attention"]
    attends = hasattr(config, "num_attention_heads") and set(kinds) <= {"full_attention", "sliding_attention"}
    has_cache = getattr(model, "_supports_default_dynamic_cache", lambda: False)() and settings.use_cache is not False
    return attends and has_cache and settings.cache_implementation is None and not getattr(model, "_is_stateful", False)


def padded(tokenizer: Any, batch: list[Record], side: str, device: str) -> Any:
    rows = {"input_ids": [record.tokens for record in batch]}
    return tokenizer.pad(rows, padding_side=side, return_attention_mask=True, return_tensors="pt").to(device)
