"""A model that writes text, and the choice between static and continuous batches for it."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import transformers

from freeride import FreeRideError
from freeride.tasks.language import models
from freeride.tasks.language.records import Record
from freeride.tasks.language.sequences import Sampling, Sequence, Texts
from freeride.tasks.language.static import StaticBatches

if TYPE_CHECKING:
    from freeride.tasks.language.continuous import ContinuousBatches

# A paged cache can be wrong in silence for a model that was not written for it. Each of these is tested.
PAGED_MODEL_TYPES = (
    "gemma",
    "gemma3_text",
    "gpt2",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
)
# Continuous batches ignore a model's generation settings. These are overruled or applied here, or change no token.
_HANDLED_SETTINGS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens"),
    *("do_sample", "temperature", "top_k", "top_p"),
    *("use_cache", "cache_implementation", "output_attentions", "output_hidden_states"),
    *("transformers_version", "_from_model_config"),
}
_NEUTRAL_SETTINGS = {"repetition_penalty": 1, "num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0}


class Generator:
    """Continuous batches pay where flash attention runs, and on a CPU if the answers differ much in length."""

    def __init__(self, name: str, device: str, *, has_mixed_limits: bool = False) -> None:
        with models.loading(name):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.two_part: bool = config.is_encoder_decoder
            loader = transformers.AutoModelForSeq2SeqLM if self.two_part else transformers.AutoModelForCausalLM
            self.tokenizer, self.network = models.load(name, loader, device)
        self.context_length = models.context_length(self.network)
        self.texts = Texts(self.tokenizer, models.end_tokens(self.network))
        self._device, self._has_mixed_limits = device, has_mixed_limits
        self._continuous: ContinuousBatches | None = None

    def set_up(self, rows: int, tokens: int | None, continuous: bool | None, **generate_options: Any) -> None:
        """Moves the model to its device. With `continuous` as None, batches are continuous where that pays."""
        self.network.to(self._device)
        most_tokens = tokens or models.tokens_that_fit_the_cache(self.network)
        self._static = StaticBatches(self.network, self.texts, rows, most_tokens, generate_options)
        if continuous is False or (continuous is None and self._device == "cpu" and not self._has_mixed_limits):
            return
        if self._device == "cuda" and tokens is None:
            # A paged cache is allocated whole. What is free counts the task's cap, and half is left for the passes.
            free_bytes, _ = torch.cuda.mem_get_info()
            most_tokens = models.tokens_that_fit_the_cache(self.network, min(models.CACHE_BYTES, free_bytes // 2))
        needs_flash = self._device == "cuda" and not continuous
        obstacle = _obstacle_in(self.network) or self._try_continuous(rows, most_tokens, needs_flash=needs_flash)
        if obstacle and continuous:
            raise FreeRideError(f"cannot batch continuously, since {obstacle}: leave out --continuous")
        if self._continuous is None:
            print(f"static batches, since {obstacle}")
        elif self._continuous.has_flash_attention:
            print("continuous batches, with flash attention and CUDA graphs")
        else:
            print("continuous batches of few rows, since there is no flash attention")

    def _try_continuous(self, rows: int, tokens: int, *, needs_flash: bool) -> str | None:
        """Returns what is in the way. The trial is for the parts of transformers that differ between releases."""
        own_attention = self.network.config._attn_implementation
        try:
            from freeride.tasks.language.continuous import ContinuousBatches

            batches = ContinuousBatches(self.network, self.texts, rows, tokens)
            if needs_flash and not batches.has_flash_attention:
                return "there is no flash attention for this GPU and the model's precision"
            list(batches.run([Sequence([0, 0], 2, Sampling(temperature=1, top_k=2, top_p=0.5))]))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.network.set_attn_implementation(own_attention)
            return f"a trial failed with transformers {transformers.__version__} ({error!r})"
        self._continuous = batches
        return None

    def _batches_for(self, record: Record) -> "StaticBatches | ContinuousBatches":
        if self._continuous is None or record.sequences[0].sampling.adjusts_single_tokens:
            return self._static
        return self._continuous

    def plan(self, window: list[Record]) -> Iterator[list[Record]]:
        """The records that run together, which depend on the input alone. A record runs with its first sequence."""
        pending = [record for record in window if record.result is None]
        kinds: list[ContinuousBatches | StaticBatches | None] = [self._continuous, self._static]
        for batches in filter(None, kinds):
            own = [record for record in pending if self._batches_for(record) is batches]
            own.sort(key=lambda record: batches.order(record.sequences[0]))
            owners = {id(record.sequences[0]): record for record in own}
            for group in batches.split(_sequences_of(own)):
                if records := [owners[id(sequence)] for sequence in group if id(sequence) in owners]:
                    yield records

    def run(self, records: list[Record]) -> Iterator[None]:
        """Gives their sequences their new tokens, and yields wherever a step may end."""
        batches = self._batches_for(records[0])
        if self._continuous and batches is self._static:
            self._continuous.release()
        return batches.run(_sequences_of(records))


def _sequences_of(records: list[Record]) -> list[Sequence]:
    return list(itertools.chain.from_iterable(record.sequences for record in records))


def _obstacle_in(network: Any) -> str | None:
    config = network.config
    if config.model_type not in PAGED_MODEL_TYPES:
        return f"a paged cache is not known to suit {config.model_type} models"
    if getattr(config, "quantization_config", None):
        return "the model is quantised"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "the model's rotary positions change with the length of a batch"
    for name, value in network.generation_config.to_diff_dict().items():
        if name not in _HANDLED_SETTINGS and value != _NEUTRAL_SETTINGS.get(name):
            return f"the model's generation settings have {name}"
    return None
