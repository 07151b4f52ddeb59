"""A small character-level GPT, cut into pipeline stages, and its text."""

from pydoc_data.topics import topics

import torch
from torch import nn

from freeride.demo.plan import Plan

VOCABULARY = 128
HEAD_WIDTH = 64


class Block(nn.Module):
    mask: torch.Tensor

    def __init__(self, width: int, sequence: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.register_buffer("mask", torch.full((sequence, sequence), -torch.inf).triu(1), persistent=False)

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        # Written out, because the fused attention kernels do not repeat bit for bit.
        heads = self.query_key_value(self.attention_norm(state)).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = (query @ key.mT / HEAD_WIDTH**0.5 + self.mask).softmax(-1) @ value
        state = state + self.mix(attended.transpose(1, 2).flatten(2))
        result: torch.Tensor = state + self.mlp(self.mlp_norm(state))
        return result


class Embedding(nn.Module):
    def __init__(self, width: int, sequence: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(sequence, width) / 10)

    def forward(self, characters: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.characters(characters) + self.positions
        return result


class Stage(nn.Sequential):
    def __init__(self, plan: Plan, index: int) -> None:
        torch.manual_seed(index)
        parts: list[nn.Module] = [nn.LayerNorm(plan.link_width)]
        if plan.devices[index] is not None:
            parts = [Block(plan.width, plan.sequence) for _ in range(plan.depth)]
            if plan.link_width != plan.width:
                parts = [nn.Linear(plan.link_width, plan.width), *parts, nn.Linear(plan.width, plan.link_width)]
        if index == 0:
            parts.insert(0, Embedding(plan.link_width, plan.sequence))
        if index == len(plan.devices) - 1:
            parts += [nn.LayerNorm(plan.link_width), nn.Linear(plan.link_width, VOCABULARY)]
        super().__init__(*parts)


def loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Batches:
    """Passages of Python's own language reference, which every installation has. `position` fixes the next."""

    def __init__(self, plan: Plan) -> None:
        text = "\n".join(topics.values()).encode("ascii", "replace")
        self._passages = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, plan.sequence + 1, 1)
        self._rows = plan.rows
        self.position = 0

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> tuple[torch.Tensor, torch.Tensor]:
        self.position += 1
        generator = torch.Generator().manual_seed(self.position)
        picks = torch.randint(len(self._passages), (self._rows,), generator=generator)
        passages = self._passages[picks].long()
        return passages[:, :-1], passages[:, 1:]
