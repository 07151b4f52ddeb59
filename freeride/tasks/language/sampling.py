"""Sampling in which each row of a batch has its own settings and seed.

The highest score after Gumbel noise is added is a sample from the softmax. So the model always decodes greedily, and a
row's noise is a slice of one fixed table, chosen by its seed and its position. No other row or earlier step affects it.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from freeride.tasks.language.sequences import Sampling

NOISE_SLICES = 2**22  # a float32 holds each of their numbers exactly


class Needs(NamedTuple):
    """The work that some row of a batch calls for. A row that does not need a stage passes through it unchanged."""

    is_random: bool
    largest_top_k: int
    has_top_p: bool

    @classmethod
    def of(cls, samplings: list[Sampling]) -> "Needs":
        random = [sampling for sampling in samplings if sampling.is_random]
        largest_top_k = max((sampling.top_k for sampling in random), default=0)
        return cls(bool(random), largest_top_k, any(sampling.top_p < 1 for sampling in random))


class Stage(NamedTuple):
    """`value` gives a row's number from its settings and position. `apply` can be captured in a CUDA graph."""

    value: Callable[[Sampling, int], float]
    apply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def stages(needs: Needs, vocabulary: int, device: torch.device) -> list[Stage]:
    if not needs.is_random:
        return []
    chosen = [Stage(lambda sampling, _: sampling.temperature if sampling.is_random else 1, torch.div)]
    if needs.largest_top_k:
        chosen.append(Stage(lambda sampling, _: sampling.top_k, functools.partial(_keep_top_k, needs.largest_top_k)))
    if needs.has_top_p:
        chosen.append(Stage(lambda sampling, _: sampling.top_p, _keep_top_p))
    return [*chosen, Stage(_noise_slice, functools.partial(_add_noise, _noise_table(vocabulary).to(device)))]


def _keep_top_k(largest: int, scores: torch.Tensor, top_k: torch.Tensor) -> torch.Tensor:
    best = scores.topk(min(largest, scores.shape[1])).values
    lowest = best.gather(1, top_k.clamp(1, best.shape[1]).long() - 1)
    return scores.masked_fill((scores < lowest) & (top_k > 0), -torch.inf)


def _keep_top_p(scores: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    ordered = scores.sort(descending=True).values
    last = (ordered.softmax(1).cumsum(1) < top_p).sum(1, keepdim=True)
    lowest = ordered.gather(1, last.clamp(max=scores.shape[1] - 1))
    return scores.masked_fill((scores < lowest) & (top_p < 1), -torch.inf)


@functools.cache
def _noise_table(vocabulary: int) -> torch.Tensor:
    """It ends in zeros, for greedy rows. NumPy promises that RandomState's numbers never change."""
    noise = np.random.RandomState(0).gumbel(size=NOISE_SLICES + vocabulary)
    return torch.from_numpy(np.concatenate([noise, np.zeros(vocabulary)], dtype=np.float32))


def _noise_slice(sampling: Sampling, position: int) -> float:
    if not sampling.is_random:
        return -1
    digest = hashlib.blake2b(f"{sampling.seed} {position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) % NOISE_SLICES


def _add_noise(table: torch.Tensor, scores: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    tokens = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    start = torch.where(start < 0, len(table) - len(tokens), start.int())
    return scores + table[start + tokens]


def adjust_single_tokens(scores: torch.Tensor, samplings: list[Sampling], new_tokens: torch.Tensor) -> torch.Tensor:
    """OpenAI's biases, and its penalties, which count the answer's tokens and not the prompt's."""
    counts = torch.zeros_like(scores).scatter_add_(1, new_tokens, scores.new_ones(new_tokens.shape))
    presence = scores.new_tensor([[sampling.presence_penalty] for sampling in samplings])
    frequency = scores.new_tensor([[sampling.frequency_penalty] for sampling in samplings])
    scores = scores - presence * (counts > 0) - frequency * counts
    biases = [(row, *entry) for row, sampling in enumerate(samplings) for entry in sampling.logit_bias.items()]
    if biases:
        rows, tokens, amounts = zip(*biases, strict=True)
        scores[list(rows), list(tokens)] += scores.new_tensor(amounts)
    return scores
