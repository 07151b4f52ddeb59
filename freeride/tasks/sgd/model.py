"""Biased matrix factorisation. It is trained on standardised ratings, so one learning rate suits any scale."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from freeride.tasks.files.graphs import Ratings

START_DEVIATION = 0.05
ROW_MULTIPLE = 8  # floats in a 32-byte sector; the padding starts at zero and stays there
_CHUNK = 2**16

Floats = NDArray[np.float32]


@dataclass
class Model:
    rank: int
    mean: float
    deviation: float
    user_factors: Floats
    item_factors: Floats
    user_bias: Floats
    item_bias: Floats

    @classmethod
    def start(cls, data: "Ratings", rank: int, seed: int) -> "Model":
        random = np.random.default_rng(seed)
        counts = len(data.user_ids), len(data.item_ids)
        padded_rank = math.ceil(rank / ROW_MULTIPLE) * ROW_MULTIPLE
        users, items = (np.zeros((count, padded_rank), np.float32) for count in counts)
        for factors in (users, items):
            factors[:, :rank] = random.standard_normal((len(factors), rank), np.float32) * START_DEVIATION
        user_bias, item_bias = (np.zeros(count, np.float32) for count in counts)
        mean = float(data.values.mean(dtype=float))
        deviation = float(data.values.std(dtype=float)) or 1.0
        return cls(rank, mean, deviation, users, items, user_bias, item_bias)

    @property
    def arrays(self) -> tuple[Floats, Floats, Floats, Floats]:
        return self.user_factors, self.item_factors, self.user_bias, self.item_bias

    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in self.arrays)

    def in_rating_units(self) -> dict[str, Any]:
        return {
            "mean": self.mean,
            "user_factors": self.user_factors[:, : self.rank] * self.deviation**0.5,
            "item_factors": self.item_factors[:, : self.rank] * self.deviation**0.5,
            "user_bias": self.user_bias * self.deviation,
            "item_bias": self.item_bias * self.deviation,
        }

    def rmse(self, users: NDArray[Any], items: NDArray[Any], values: Floats) -> float:
        """An index of -1 is a user or item that was never seen, and adds nothing to the prediction."""
        squares = 0.0
        for start in range(0, len(values), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            user, item, value = users[chunk], items[chunk], values[chunk]
            taste = np.einsum("ij,ij->i", self.user_factors[user], self.item_factors[item])
            known = self.user_bias[user] * (user >= 0) + self.item_bias[item] * (item >= 0)
            predicted = self.mean + self.deviation * (known + taste * ((user >= 0) & (item >= 0)))
            squares += float(np.square(predicted - value, dtype=float).sum())
        return float(np.sqrt(squares / len(values)))
