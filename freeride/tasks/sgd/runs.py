"""The order of training: short runs of one user's ratings, shuffled.

Through a run the user's factors stay in registers, which halves the memory traffic.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from freeride.tasks.files.graphs import Ratings

RUN_LENGTH = 16
_SCRAMBLE = 0x9E3779B1  # odd, so multiplying by it permutes 32-bit numbers and can be undone


@dataclass(frozen=True)
class Runs:
    table: NDArray[np.int32]  # a row a run: user, first rating, count, padding
    items: NDArray[np.int32]
    values: NDArray[np.float32]
    # Runs in flight overwrite each other's updates of an item, so they must be few beside the items.
    most_at_once: int

    @classmethod
    def build(cls, data: "Ratings", seed: int) -> "Runs":
        keys = np.empty((len(data.users), 2), np.uint32)
        np.multiply(np.arange(len(keys), dtype=np.uint32), np.uint32(_SCRAMBLE), out=keys[:, 0])
        keys[:, 1] = data.users
        keys.view("<u8").reshape(-1).sort()  # by user, and in no order within one
        order = keys[:, 0] * np.uint32(pow(_SCRAMBLE, -1, 2**32))
        del keys

        counts = np.bincount(data.users)
        run_counts = -(-counts // RUN_LENGTH)
        user = np.repeat(np.arange(len(counts)), run_counts)
        before = (np.arange(len(user)) - (run_counts.cumsum() - run_counts)[user]) * RUN_LENGTH
        columns = (
            user,
            (counts.cumsum() - counts)[user] + before,
            np.minimum(counts[user] - before, RUN_LENGTH),
            0 * user,
        )
        table = np.column_stack(columns).astype(np.int32)[np.random.default_rng(seed).permutation(len(user))]
        return cls(table, data.items[order], data.values[order], max(8, min(len(counts), len(data.item_ids)) // 4))
