import contextlib

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from freeride.bus import messages
from freeride.errors import ProtocolError

pytestmark = pytest.mark.lane("untimed")

STATUS_HEAD = messages.encode(messages.Status(None))[:-1]


@pytest.mark.parametrize(
    "message",
    [
        messages.BubbleOpened("cpu:0", 3, 10**15, 0),
        messages.Check("cpu:1", 2**33, None),
        messages.Wait(["a", "b"], 5),
        messages.Status(None),
    ],
)
def test_round_trip(message):
    assert messages.decode(messages.encode(message)) == message


def test_the_trainers_encoder_gives_the_same_bytes():
    assert messages.bubble_encoder("cpu:0")(3, 4, 5) == messages.encode(messages.BubbleOpened("cpu:0", 3, 4, 5))


@pytest.mark.parametrize(
    ("wire", "complaint"),
    [
        ([2, "Status", None], "different versions"),  # as the first release sends it
        ([messages.VERSION, "Reboot"], "unreadable"),
        ([messages.VERSION, "Cancel"], "unreadable"),
        ([messages.VERSION, "Wait", ["a", 5], 1], "Wait.task_ids"),
        ([messages.VERSION, "BubbleOpened", "cpu:0", True, 0, 0], "BubbleOpened.epoch"),
    ],
)
def test_bad_messages_are_named(wire, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        messages.decode(msgpack.packb(wire))


@given(st.binary(max_size=40) | st.binary(max_size=20).map(lambda tail: STATUS_HEAD + tail))
def test_any_bytes_give_a_message_or_a_protocol_error(data):
    with contextlib.suppress(ProtocolError):
        assert isinstance(messages.decode(data), messages.Message)
