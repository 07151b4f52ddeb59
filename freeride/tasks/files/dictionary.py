"""Finds the distinct texts among many, as Arrow's dictionary_encode() does, in about half its time.

With a million distinct texts, nearly every look-up in one hash table misses the processor's cache. So the texts are
first dealt into groups, such that equal texts share a group, and Arrow encodes each group with a small table.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

TEXT = pa.large_binary()
_GROUPS = 32


class Encoder:
    def __init__(self) -> None:
        self.count = 0
        self.size_bytes = 0
        # For each group, one entry from each call of add(): its texts, and their positions among all texts.
        self._texts: list[list[pa.Array]] = [[] for _ in range(_GROUPS)]
        self._positions: list[list[NDArray[np.int64]]] = [[] for _ in range(_GROUPS)]

    def add(self, *columns: pa.Array) -> None:
        """Adds the texts of equally long columns, row by row. No text may be empty."""
        texts = pa.concat_arrays(columns).cast(TEXT)
        row_by_row = np.arange(len(texts)).reshape(len(columns), -1).ravel(order="F")
        groups = _byte_sums(texts)[row_by_row] % _GROUPS
        by_group = np.argsort(groups, kind="stable")
        grouped_texts = texts.take(row_by_row[by_group])
        positions = self.count + by_group
        start = 0
        for group, size in enumerate(np.bincount(groups, minlength=_GROUPS)):
            self._texts[group].append(grouped_texts[start : start + size])
            self._positions[group].append(positions[start : start + size])
            start += size
        self.count += len(texts)
        self.size_bytes += texts.nbytes

    def encode(self) -> tuple[pa.Array, NDArray[np.int32]]:
        """Returns the distinct texts in the order of their first appearance, and the index among them of each text."""
        encoded = [pa.concat_arrays(texts).dictionary_encode() for texts in self._texts]
        indices = np.empty(self.count, np.int32)  # at first, into the groups' dictionaries laid end to end
        first_positions = []
        earlier_count = 0
        for group, parts in zip(encoded, self._positions, strict=True):
            positions, in_group = np.concatenate(parts), np.asarray(group.indices)
            indices[positions] = earlier_count + in_group
            earlier_count += len(group.dictionary)
            # Arrow gives a new text the next index, so the highest index so far rises at each first appearance.
            is_first = np.diff(np.maximum.accumulate(in_group), prepend=-1) > 0
            first_positions.append(positions[is_first])

        by_appearance = np.argsort(np.concatenate(first_positions))
        new_index = np.empty(len(by_appearance), np.int32)
        new_index[by_appearance] = np.arange(len(by_appearance))
        distinct = pa.concat_arrays([group.dictionary for group in encoded])
        return distinct.take(by_appearance), new_index[indices]


def _byte_sums(texts: pa.Array) -> NDArray[np.uint8]:
    if len(texts) == 0:
        return np.empty(0, np.uint8)
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return np.add.reduceat(np.frombuffer(data, np.uint8)[: bounds[-1]], bounds[:-1], dtype=np.uint8)
