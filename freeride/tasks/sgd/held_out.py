"""The ratings of --test, with their ids matched to the training's."""

import re
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from freeride.tasks.files.graphs import Ratings, read_ratings
from freeride.tasks.files.ids import Ids

_FLOAT = re.compile(r"-?\d+(\.\d+|(\.\d+)?[eE]\+?\d\d?)", re.ASCII)


def read_held_out(path: Path, columns: str | None, training: Ratings) -> Ratings:
    """A user or item that the training never saw has the index -1."""
    held_out = read_ratings(path, names=True, columns=columns)  # any id may be new here
    users = _places(held_out.user_ids, training.user_ids)[held_out.users]
    items = _places(held_out.item_ids, training.item_ids)[held_out.items]
    print(f"of {len(users):,} test ratings, {(users < 0).sum():,} have a new user and {(items < 0).sum():,} a new item")
    unmatched = [name for name, places in (("user", users), ("item", items)) if (places < 0).all()]
    if unmatched:
        which = "id" if len(unmatched) == 2 else f"{unmatched[0]} id"
        print(f"warning: no {which} in {path.name!r} was seen in training: check how ids are written", file=sys.stderr)
    return Ratings(users, items, held_out.values, training.user_ids, training.item_ids)


def _places(ids: Ids, known: Ids) -> NDArray[np.int32]:
    """Finds each id among the known ones: as it is written if possible, and else as the integer that it may be."""
    known_texts = known.texts()
    places = {_as_integer(text): index for index, text in enumerate(known_texts)}
    places.update((text, index) for index, text in enumerate(known_texts))
    return np.array([places.get(text, places.get(_as_integer(text), -1)) for text in ids.texts()], np.int32)


def _as_integer(text: str) -> str:
    """pandas and NumPy write the id 7 as 7.0 or 7.0e+00 once its column holds floats."""
    if _FLOAT.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text
