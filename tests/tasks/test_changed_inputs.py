"""A task must not resume, or go on in another shard, over an input that has changed."""

import hashlib
from pathlib import Path

import pytest

from freeride import FreeRideError
from freeride.tasks.files.checks import Unchanged

pytestmark = pytest.mark.lane("untimed")

SIZE_BYTES = 2**23


def state_over(content):
    Path("input").write_bytes(content)
    return Unchanged(Path("input"))


@pytest.mark.parametrize("place", [0, 2**18 + 5, SIZE_BYTES - 1])
def test_one_changed_byte_is_found_anywhere(place):
    content = bytearray(SIZE_BYTES)
    first = state_over(content)
    state_over(content).load_state_dict(first.state_dict())
    content[place] = 1
    with pytest.raises(FreeRideError, match="has changed since the checkpoint"):
        state_over(content).load_state_dict(first.state_dict())
    assert not state_over(content).is_described_by(first.description())


def test_the_first_releases_sampled_checksum_still_counts():
    stored = {"fingerprint": (SIZE_BYTES, hashlib.sha256(bytes(16 * 2**18)).hexdigest())}
    same, other = state_over(bytes(SIZE_BYTES)), state_over(b"1" * SIZE_BYTES)
    same.load_state_dict(stored)
    assert same.is_described_by(repr(stored)) and not other.is_described_by(repr(stored))
    with pytest.raises(FreeRideError, match="has changed"):
        other.load_state_dict(stored)
