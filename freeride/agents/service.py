"""Runs the node's agent until it is told to stop."""

import asyncio
import contextlib
import functools
import logging
import signal

import uvloop

from freeride.agents import requests, residence
from freeride.agents.node import Node
from freeride.bus import control, devices, events, native
from freeride.bus.paths import Paths
from freeride.errors import FreeRideError

log = logging.getLogger("freeride")


def run(device_names: list[str] | None) -> None:
    native.library()
    device_ids = list(dict.fromkeys(map(devices.resolve, device_names))) if device_names else devices.default_devices()
    for device in device_ids:
        devices.require_present(device)
    paths = Paths.from_environment()
    with residence.occupy(paths):
        uvloop.run(_serve_until_signalled(paths, device_ids))


async def _serve_until_signalled(paths: Paths, device_ids: list[str]) -> None:
    serving = asyncio.create_task(_serve(paths, device_ids))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await serving
    except* OSError as errors:
        raise FreeRideError(f"the agent cannot use {paths.live}: {errors.exceptions[0]}") from None


async def _serve(paths: Paths, device_ids: list[str]) -> None:
    async with asyncio.TaskGroup() as group:
        node = Node(paths, device_ids, group)
        with contextlib.closing(events.Subscriber(paths.events_endpoint, node.on_event)):
            group.create_task(control.serve(paths, functools.partial(requests.answer, node)))
            log.info("serving %s for %s", ", ".join(device_ids), paths.home)
            await node.keep_polling()
