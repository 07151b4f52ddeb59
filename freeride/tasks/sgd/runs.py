"""The order of training: short runs of one user's ratings, shuffled.

Through a run the user's factors stay in registers, which halves the memory traffic.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from freeride.tasks.arrays import divide_rounding_up, group_starts, places_in_groups

if TYPE_CHECKING:
    from freeride.tasks.files.graphs import Ratings

RUN_LENGTH = 16
_SCRAMBLE = 0x9E3779B1  # odd, so multiplying by it permutes 32-bit numbers and can be undone
_UNSCRAMBLE = pow(_SCRAMBLE, -1, 2**32)


@dataclass(frozen=True)
class Runs:
    table: NDArray[np.int32]  # for each run: user, first rating, count, padding
    items: NDArray[np.int32]
    values: NDArray[np.float32]
    # Runs in flight overwrite each other's updates of an item, so they must be few beside the items.
    most_at_once: int

    @classmethod
    def build(cls, data: "Ratings", seed: int) -> "Runs":
        # Each rating becomes a 64-bit key, with its user in the high half and its scrambled index in the low half.
        # Sorting the keys groups the ratings by user, in a random-looking order within each user.
        keys = np.empty((len(data.users), 2), np.uint32)
        np.multiply(np.arange(len(keys), dtype=np.uint32), np.uint32(_SCRAMBLE), out=keys[:, 0])
        keys[:, 1] = data.users
        keys.view("<u8").reshape(-1).sort()
        order = keys[:, 0] * np.uint32(_UNSCRAMBLE)
        del keys

        rating_counts = np.bincount(data.users)
        run_counts = divide_rounding_up(rating_counts, RUN_LENGTH)
        users = np.repeat(np.arange(len(rating_counts)), run_counts)
        in_earlier_runs = places_in_groups(run_counts) * RUN_LENGTH
        firsts = group_starts(rating_counts)[users] + in_earlier_runs
        lengths = np.minimum(rating_counts[users] - in_earlier_runs, RUN_LENGTH)
        table = np.column_stack([users, firsts, lengths, np.zeros_like(users)]).astype(np.int32)
        shuffled = np.random.default_rng(seed).permutation(len(table))
        most_at_once = max(8, min(len(rating_counts), len(data.item_ids)) // 4)
        return cls(table[shuffled], data.items[order], data.values[order], most_at_once)
