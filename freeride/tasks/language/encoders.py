"""From texts to vectors. sentence-transformers runs its own models, and any other model's states are pooled here."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from freeride.tasks.files import checks
from freeride.tasks.language import models
from freeride.tasks.language.records import Record


def load(name: str, pooling: str | None, device: str) -> "PlainEncoder | SentenceEncoder":
    """Their vectors are not normalised, since that is the task's option."""
    kind = SentenceEncoder if _settings(name, "modules.json") else PlainEncoder
    return kind(name, pooling, device)


def _settings(name: str, file_name: str) -> Any:
    path = cached_file(name, file_name, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_bytes()) if path else {}


class PlainEncoder:
    def __init__(self, name: str, pooling: str | None, device: str) -> None:
        self._tokenizer, network = models.load(name, transformers.AutoModel, device)
        self.network = network.get_encoder() if network.config.is_encoder_decoder else network
        # A partial copy of a sentence-transformers model has these settings, but no list of modules.
        published = _settings(name, "1_Pooling/config.json")
        if pooling is None and published.get("pooling_mode_cls_token"):
            pooling = "first"
        elif pooling is None and published.get("pooling_mode_lasttoken"):
            pooling = "last"
        self._pooling = pooling
        stated = _settings(name, "sentence_bert_config.json").get("max_seq_length") or self._tokenizer.model_max_length
        self.most_tokens = min(stated, models.context_length(self.network))

    def tokenize(self, texts: list[str], **options: Any) -> list[list[int]]:
        return list(self._tokenizer(texts, **options).input_ids)

    def encode(self, rows: list[Record]) -> torch.Tensor:
        given = models.padded([record.tokens for record in rows], "right", self.network.device)
        states, lengths = self.network(**given).last_hidden_state.float(), given.attention_mask.sum(1)
        if self._pooling in ("first", "last"):
            vectors = states[torch.arange(len(rows)), (lengths - 1) * (self._pooling == "last")]
        else:
            vectors = (states * given.attention_mask[..., None]).sum(1) / lengths[:, None]
        return torch.as_tensor(vectors)


class SentenceEncoder:
    def __init__(self, name: str, pooling: str | None, device: str) -> None:
        checks.require_modules("llm", "sentence_transformers")
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

        weights = {"dtype": models.weight_type(device)}
        self.network = SentenceTransformer(name, device="cpu", trust_remote_code=False, model_kwargs=weights)
        if isinstance(self.network[-1], Normalize):
            del self.network[-1]
        if pooling:
            poolers = [module for module in self.network.modules() if isinstance(module, Pooling)]
            is_simple = bool(poolers) and all(isinstance(pooler.pooling_mode, str) for pooler in poolers)
            checks.require(is_simple, f"{name} has no single pooling to replace: leave out --pooling")
            for pooler in poolers:
                pooler.pooling_mode = {"first": "cls", "last": "lasttoken", "mean": "mean"}[pooling]
        self._prompt = self.network.prompts.get(self.network.default_prompt_name) or ""
        self._tokenizer, self.most_tokens = None, models.NO_LIMIT
        if (transformer := self.network.transformers_model) is not None:
            self._tokenizer = self.network.tokenizer
            self._tokenizer.padding_side = "right"  # on the left, it would shift the positions of a short text
            self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
            self.most_tokens = min(self.network.max_seq_length, models.context_length(transformer))
            self.network.max_seq_length = self.most_tokens

    def tokenize(self, texts: list[str], **options: Any) -> list[list[int]]:
        """Only for their lengths. A model with no transformer cuts nothing, so a count of words will do."""
        if self._tokenizer is None:
            return [[0] * len(text.split()) for text in texts]
        return list(self._tokenizer([self._prompt + text for text in texts], **options).input_ids)

    def encode(self, rows: list[Record]) -> torch.Tensor:
        texts = [record.text for record in rows]
        vectors = self.network.encode(texts, batch_size=len(texts), show_progress_bar=False, convert_to_tensor=True)
        return torch.as_tensor(vectors).float()
