"""Everything sent over ZeroMQ. On the wire a message is the msgpack array [version, type, fields...]."""

import typing
from collections.abc import Callable
from typing import Any

import msgpack
import msgspec

from freeride.errors import ProtocolError

VERSION = 3
SCHEMA_VERSION = 1  # of the status answer, and of all that is printed as JSON
MAX_MESSAGE_BYTES = 4 * 2**20


class BubbleOpened(msgspec.Struct, frozen=True):
    device: str
    epoch: int
    open_ns: int
    forecast_ns: int  # 0: unknown


class Check(msgspec.Struct, frozen=True):
    """Whether such a task could ever run here. The task itself goes straight to the store."""

    device: str | None
    gpu_memory_bytes: int | None
    host_memory_bytes: int | None


class Reload(msgspec.Struct, frozen=True):
    """These tasks have changed in the store, or else the off switch has."""

    task_ids: list[str]


class Status(msgspec.Struct, frozen=True):
    task_id: str | None


class Wait(msgspec.Struct, frozen=True):
    task_ids: list[str]
    timeout_ms: int


class Cancel(msgspec.Struct, frozen=True):
    task_id: str


class Awards(msgspec.Struct, frozen=True):
    """For so long, start these tasks and no others. The answer is the node's offer to the cluster."""

    task_ids: list[str]
    valid_ms: int


class Answer(msgspec.Struct, frozen=True):
    value: Any


class Refusal(msgspec.Struct, frozen=True):
    reason: str


Request = Check | Reload | Status | Wait | Cancel | Awards
Message = BubbleOpened | Request | Answer | Refusal
_TYPES = {kind.__name__: kind for kind in typing.get_args(Message)}


def encode(message: Message) -> bytes:
    wire = (VERSION, type(message).__name__, *msgspec.structs.astuple(message))
    return bytes(msgpack.packb(wire, unicode_errors="backslashreplace"))


def bubble_encoder(device: str) -> Callable[[int, int, int], bytes]:
    """The same bytes as encode(BubbleOpened(...)), for a fraction of the trainer's time."""
    pack = msgpack.Packer().pack
    return lambda epoch, open_ns, forecast_ns: pack((VERSION, "BubbleOpened", device, epoch, open_ns, forecast_ns))


def decode(data: bytes) -> Message:
    try:
        version, name, *values = msgpack.unpackb(data, strict_map_key=False)
        if version != VERSION:
            raise ProtocolError("the agent and this program use different versions of FreeRide: restart the agent")
        kind = _TYPES[name]
        fields = dict(zip(kind.__struct_fields__, values, strict=True))
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise ProtocolError(f"unreadable message ({type(error).__name__})") from error
    try:
        message: Message = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"unreadable message ({str(error).replace('$', name)})") from error
    return message
