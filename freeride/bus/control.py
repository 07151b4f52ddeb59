"""The request channel: one question and one answer over a socket in the private directory."""

import asyncio
import fcntl
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import zmq
import zmq.asyncio

from freeride.bus import messages
from freeride.errors import FreeRideError, NoAgent, ProtocolError
from freeride.system.paths import Paths, require_private

ANSWER_TIMEOUT_S = 10.0
_LIVENESS_CHECK_MS = 200

log = logging.getLogger("freeride")


def agent_is_running(paths: Paths) -> bool:
    try:
        require_private(paths.live)
        with paths.lock.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    except PermissionError as error:
        raise FreeRideError(f"{paths.home} belongs to another user: set FREERIDE_DIR to another place") from error
    return False


def _require_agent(paths: Paths) -> None:
    if not agent_is_running(paths):
        raise NoAgent(f"no agent is running for {paths.home}: start one with `freeride agents`")


def ask(paths: Paths, request: messages.Request, timeout_s: float = ANSWER_TIMEOUT_S) -> Any:
    data = messages.encode(request)
    if len(data) > messages.MAX_MESSAGE_BYTES:
        raise FreeRideError("the request exceeds 4 MiB: name fewer tasks at once")
    _require_agent(paths)
    deadline_s = time.monotonic() + timeout_s
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.connect(paths.control_endpoint)
        socket.send(data)
        while not socket.poll(_LIVENESS_CHECK_MS):
            _require_agent(paths)
            if time.monotonic() > deadline_s:
                raise NoAgent(f"the agent did not answer in {timeout_s:.0f} s: is it stopped?")
        reply = messages.decode(socket.recv())
    if isinstance(reply, messages.Refusal):
        raise FreeRideError(reply.reason)
    if not isinstance(reply, messages.Answer):
        raise ProtocolError(f"the agent answered with {type(reply).__name__}")
    return reply.value


async def serve(paths: Paths, answer: Callable[[messages.Request], Awaitable[Any]]) -> None:
    """Answers requests until cancelled. No request can bring the server down."""

    async def reply_to(peer: bytes, data: bytes) -> None:
        try:
            request = messages.decode(data)
            if not isinstance(request, messages.Request):
                raise ProtocolError(f"{type(request).__name__} is not a request")
            reply = messages.encode(messages.Answer(await answer(request)))
        except FreeRideError as error:
            reply = messages.encode(messages.Refusal(str(error)))
        except Exception as error:
            log.exception("a request failed")
            reply = messages.encode(messages.Refusal(f"the agent failed ({error!r}): see its output"))
        await socket.send_multipart([peer, reply])

    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.MAXMSGSIZE, messages.MAX_MESSAGE_BYTES)
        socket.bind(paths.control_endpoint)
        async with asyncio.TaskGroup() as replies:
            while True:
                frames = await socket.recv_multipart()
                replies.create_task(reply_to(frames[0], frames[-1]))
