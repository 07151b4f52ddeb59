"""Static batches: padded rows that start together, through `generate`, which serves every kind of model."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from freeride.tasks.language import models, sampling
from freeride.tasks.language.sequences import Sequence, Texts


class StaticBatches:
    """`options` go to `generate`. Unless they turn on its own sampling, each row is sampled by its settings."""

    def __init__(self, network: Any, texts: Texts, most_rows: int, most_tokens: int, options: dict[str, Any]) -> None:
        self._network, self._texts, self._options = network, texts, {"do_sample": False} | options
        self._most_rows, self._most_tokens = most_rows, most_tokens
        self._two_part = network.config.is_encoder_decoder
        self._context = models.NO_LIMIT if self._two_part else models.context_length(network)
        self._can_split = not self._two_part and models.has_plain_cache(network)
        self._may_pad = models.is_blind_to_padding(network)
        self._may_mix_limits = network.generation_config.forced_eos_token_id is None

    def order(self, sequence: Sequence) -> tuple[int, int]:
        """Longest first, so that too large a batch fails at once."""
        limit, length = sequence.most_new_tokens, len(sequence.prompt)
        return (-limit, -length) if self._may_pad else (-length, -limit)

    def split(self, sequences: list[Sequence]) -> Iterator[list[Sequence]]:
        batch: list[Sequence] = []
        width = limit = 0
        for sequence in sequences:
            width, limit = max(width, len(sequence.prompt)), max(limit, sequence.most_new_tokens)
            if batch and not self._may_join(sequence, batch, width + limit):
                yield batch
                batch, width, limit = [], len(sequence.prompt), sequence.most_new_tokens
            batch.append(sequence)
        if batch:
            yield batch

    def _may_join(self, sequence: Sequence, batch: list[Sequence], columns: int) -> bool:
        """A row that has ended goes on to the batch's last column, so that too must be within the model's context."""
        rows = len(batch) + 1
        return (
            rows <= self._most_rows
            and rows * columns <= self._most_tokens
            and columns <= self._context
            and (self._may_pad or len(sequence.prompt) == len(batch[0].prompt))
            and (self._may_mix_limits or sequence.most_new_tokens == batch[0].most_new_tokens)
        )

    def run(self, sequences: list[Sequence]) -> Iterator[None]:
        """Gives each its new tokens, and yields between two batches."""
        for number, batch in enumerate(self.split(sequences)):
            if number:
                yield
            self._run_batch(batch)

    def _run_batch(self, batch: list[Sequence]) -> None:
        prompts = [sequence.prompt for sequence in batch]
        given = models.padded(prompts, "right" if self._two_part else "left", self._network.device)
        start = 1 if self._two_part else given.input_ids.shape[1]  # a decoder begins with one token of its own
        options = dict(self._options)
        columns = max(1, models.PREFILL_TOKENS // len(batch))
        if self._can_split and columns < given.input_ids.shape[1]:
            options["prefill_chunk_size"] = columns
        samplings = [sequence.sampling for sequence in batch]
        if not options["do_sample"] and any(row.is_random or row.adjusts_single_tokens for row in samplings):
            options["logits_processor"] = transformers.LogitsProcessorList([self._sampler(batch, start)])
        limits = {sequence.most_new_tokens for sequence in batch}
        if len(limits) > 1 or any(sequence.stops for sequence in batch):
            ended = functools.partial(self._have_ended, batch, start)
            options["stopping_criteria"] = transformers.StoppingCriteriaList([ended])
        made = self._network.generate(**given, **options, max_new_tokens=max(limits), pad_token_id=0)
        end_tokens = models.end_tokens(self._network)
        for sequence, tokens in zip(batch, made.tolist(), strict=True):
            if self._two_part:
                sequence.decoder_start = tokens[:start]
            new_tokens = tokens[start : start + sequence.most_new_tokens]
            ends = (place + 1 for place, token in enumerate(new_tokens) if token in end_tokens)
            sequence.new_tokens = new_tokens[: next(ends, None)]  # the rest is padding

    def _sampler(self, batch: list[Sequence], start: int) -> Any:
        samplings = [sequence.sampling for sequence in batch]
        stages = sampling.stages(sampling.Needs.of(samplings), models.vocabulary(self._network), self._network.device)
        adjusts_single_tokens = any(row.adjusts_single_tokens for row in samplings)

        def sample(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if adjusts_single_tokens:
                scores = sampling.adjust_single_tokens(scores, samplings, tokens[:, start:])
            count = tokens.shape[1] - start
            for stage in stages:
                values = [[stage.value(sequence.sampling, len(sequence.prompt) + count)] for sequence in batch]
                scores = stage.apply(scores, scores.new_tensor(values))
            return scores

        return sample

    def _have_ended(self, batch: list[Sequence], start: int, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        count = tokens.shape[1] - start
        for sequence, new_tokens in zip(batch, tokens[:, start:].cpu().numpy(), strict=True):
            if sequence.new_tokens:
                continue
            if count == sequence.most_new_tokens or self._texts.has_passed_a_stop(sequence, new_tokens.tolist()):
                sequence.new_tokens = new_tokens.tolist()
        return torch.tensor([bool(sequence.new_tokens) for sequence in batch], device=tokens.device)
