"""Turns a file's ids into integers, in two steps.

While the file is read, each id becomes a code. A plain integer, which has no sign and no leading zero, is its own code.
Any other id is a name, and the name at place i in the list of names has the code -1 - i. Afterwards the codes that
occur are numbered from 0, in rising order. Checkpoints rely on that order, and so on the order of the names.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freeride.tasks.files import dictionary

_MOST_DIGITS = 18
# Names are hashed in batches, each together with all known names. Batches grow with those, to keep the time linear.
LEAST_BATCH_BYTES = 2**28
_BATCH_OVER_KNOWN_NAMES = 5
_SMALL_TABLE = 2**22


@dataclass(frozen=True)
class Ids:
    """The ids behind the indices from 0."""

    codes: NDArray[np.int64]
    names: list[str]

    def __len__(self) -> int:
        return len(self.codes)

    def texts(self, indices: NDArray[Any] | slice = slice(None)) -> list[str]:
        return [str(code) if code >= 0 else self.names[-1 - code] for code in self.codes[indices].tolist()]


class Coder:
    """Gives the ids their codes. `names` is in the order of first appearance, and holds bytes, as any may occur."""

    def __init__(self) -> None:
        self.names = pa.array([], dictionary.TEXT)
        self._codes = bytearray()  # it grows in place, where joining blocks at the end would take twice the memory
        self._code_type: type = np.int32
        self._batch: dictionary.Encoder | None = None  # the ids that wait for their codes

    def add(self, first: pa.Array, second: pa.Array) -> None:
        """Takes the two columns of ids of a block."""
        if self._batch is None:
            if _are_plain_integers(first).all() and _are_plain_integers(second).all():
                self._keep(np.column_stack([first.cast(pa.int64()), second.cast(pa.int64())]))
                return
            self._batch = dictionary.Encoder()
            self._batch.add(self.names)  # the known names go first, so that they keep their places
        self._batch.add(first, second)
        if self._batch.size_bytes >= max(LEAST_BATCH_BYTES, _BATCH_OVER_KNOWN_NAMES * self.names.nbytes):
            self._code_the_batch()

    def finish(self) -> NDArray[Any]:
        """Returns the two codes of each row."""
        self._code_the_batch()
        return np.frombuffer(self._codes, self._code_type).reshape(-1, 2)

    def _code_the_batch(self) -> None:
        if self._batch is None:
            return
        known_count = len(self.names)
        self.names, places = self._batch.encode()
        self._batch = None
        places = places[known_count:].reshape(-1, 2)
        is_integer = _are_plain_integers(self.names)
        if is_integer.any():  # integers that stand among names are in the list too, but are still their own codes
            codes = -1 - np.arange(len(self.names))
            codes[is_integer] = self.names.filter(is_integer).cast(pa.int64())
            self._keep(codes[places])
        else:
            self._keep(-1 - places)

    def name_texts(self) -> list[str]:
        """Decodes the names as one long text, which is much faster than one by one."""
        if len(self.names) == 0:
            return []
        as_one_list = pa.LargeListArray.from_arrays([0, len(self.names)], self.names)
        joined: bytes = pc.binary_join(as_one_list, pa.scalar(b"\0", dictionary.TEXT))[0].as_py()
        return joined.decode("utf-8", "surrogateescape").split("\0")

    def _keep(self, codes: NDArray[Any]) -> None:
        if self._code_type is np.int32 and codes.max(initial=0) >= 2**31:
            self._codes = bytearray(np.frombuffer(self._codes, np.int32).astype(np.int64).data)
            self._code_type = np.int64
        self._codes += codes.astype(self._code_type, copy=False).ravel().data


def _are_plain_integers(ids: pa.Array) -> NDArray[np.bool_]:
    ids = ids.view(pa.large_string() if ids.type == dictionary.TEXT else pa.string())
    lengths = np.asarray(pc.binary_length(ids))
    has_only_digits = np.asarray(pc.ascii_is_decimal(ids))
    has_leading_zero = np.asarray(pc.starts_with(ids, "0")) & (lengths > 1)
    return np.asarray(has_only_digits & ~has_leading_zero & (lengths <= _MOST_DIGITS))


def number(codes: NDArray[Any], names: list[str]) -> tuple[NDArray[np.int32], Ids]:
    """Returns the index of each code among those that occur, and the ids behind the indices."""
    lowest, highest = int(codes.min(initial=0)), int(codes.max(initial=0))
    if highest - lowest > max(_SMALL_TABLE, codes.size):  # a table with a place for every code would be too large
        distinct = pc.unique(codes.ravel()).sort()
        indices = np.reshape(pc.index_in(codes.ravel(), distinct), codes.shape)
        return indices, Ids(np.array(distinct, np.int64), names)
    # The codes index these tables directly, so the negative ones count from the end.
    occurs = np.zeros(highest - lowest + 1, bool)
    occurs[codes] = True
    possible = np.arange(lowest, highest + 1)
    distinct = possible[occurs[possible]]
    index_of_code = np.zeros(len(occurs), np.int32)
    index_of_code[distinct] = np.arange(len(distinct))
    return index_of_code[codes], Ids(distinct, names)
