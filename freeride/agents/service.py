"""Runs the node's agent until it is told to stop."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
from collections.abc import Iterator

import uvloop

from freeride.agents import launches, lock, membership, mps_sharing, requests, restarter, sharing
from freeride.agents.node import POLL_INTERVAL_S, Node
from freeride.agents.options import Options
from freeride.agents.policy.events import Stopping
from freeride.agents.policy.model import Trainer
from freeride.agents.recorder import Recorder
from freeride.bus import control, events, native
from freeride.errors import FreeRideError
from freeride.store import watches
from freeride.system import devices
from freeride.system.paths import Paths

log = logging.getLogger("freeride")


def run(device_names: list[str] | None, options: Options) -> None:
    restarter.ignore_the_schedulers_signals()
    native.library()
    device_ids = list(dict.fromkeys(map(devices.resolve, device_names))) if device_names else devices.default_devices()
    for device in device_ids:
        devices.require_present(device)
    # On a lent core the agent would outrank the task, and take the start of each bubble to handle its event.
    if other_cores := os.sched_getaffinity(0) - set(map(devices.core_of, device_ids)):
        os.sched_setaffinity(0, other_cores)
    paths = Paths.from_environment()
    launched = launches.Launches(paths) if options.for_launches else None
    while _occupy_and_serve(paths, device_ids, options, launched):
        if launched and not launched.any_is_left():
            return


def _occupy_and_serve(
    paths: Paths, device_ids: list[str], options: Options, launched: launches.Launches | None
) -> bool:
    """Says whether the agent has to start again."""
    with contextlib.ExitStack() as last_of_all, contextlib.ExitStack() as stack:
        home = stack.enter_context(lock.occupy(paths))
        gpus = [device for device in device_ids if devices.core_of(device) is None]
        mode = sharing.Sharing(paths)
        if options.use_mps:
            mode = stack.enter_context(mps_sharing.through_mps(paths, gpus))
        try:
            uvloop.run(_serve(home, device_ids, options, mode, launched, last_of_all))
        except* OSError as errors:
            raise FreeRideError(f"the agent cannot use {paths.live}: {errors.exceptions[0]}") from None
        except* FreeRideError as errors:
            raise errors.exceptions[0] from None
    return home.starts_again


class _Stopped(Exception):
    pass


async def _has_backlog(node: Node) -> bool:
    """A training's last checkpoint is still settling when it ends, so its watch has yet to make the task."""
    if node.scheduler.unfinished_count:
        return True
    store = node.store_worker.store
    with contextlib.suppress(OSError):
        for watch_id in await asyncio.to_thread(store.listed, "watching"):
            with contextlib.suppress(FreeRideError):  # one that cannot go on is not waited for
                if await asyncio.to_thread(watches.has_backlog, store, watch_id):
                    return True
    await node.scan()
    return node.scheduler.unfinished_count > 0


async def _stop_after_the_last_launch(
    node: Node, options: Options, launched: launches.Launches, last_of_all: contextlib.ExitStack
) -> None:
    while not node.scheduler.is_stopping:
        launched.watch()
        await asyncio.sleep(POLL_INTERVAL_S)
        has_trainer = any(agent.trainer is not Trainer.ABSENT for agent in node.agents.values())
        if has_trainer or launched.any_is_left():
            continue
        if (options.lend_unused_ns is not None and await _has_backlog(node)) or node.scheduler.is_stopping:
            continue
        if lock := launched.claim_if_none_is_left():
            last_of_all.enter_context(lock)
            node.handle(Stopping())


@contextlib.contextmanager
def _recording(node: Node, options: Options) -> Iterator[Recorder]:
    with contextlib.closing(Recorder(node)) as recorder, contextlib.ExitStack() as stack:
        if options.metrics_address:
            from freeride.agents import metrics

            stack.enter_context(metrics.serving(recorder, *options.metrics_address))
        yield recorder


async def _serve(
    home: lock.AgentLock,
    device_ids: list[str],
    options: Options,
    mode: sharing.Sharing,
    launched: launches.Launches | None,
    last_of_all: contextlib.ExitStack,
) -> None:
    """The first SIGINT or SIGTERM evicts the tasks, and a second kills them."""
    paths = home.paths

    def stop() -> None:
        home.starts_again = False
        node.handle(Stopping())

    try:
        async with asyncio.TaskGroup() as group:
            node = Node(home, device_ids, options, mode, group)
            for agent in node.agents.values():
                last_of_all.callback(agent.page.resign)  # its trainer then looks for the next page
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop)
            node.handle(await node.store_worker.do(node.store_worker.history))
            await node.scan()
            with (
                _recording(node, options) as recorder,
                contextlib.closing(events.Subscriber(paths.events_endpoint, node.on_event)),
            ):
                group.create_task(recorder.keep_recording())
                group.create_task(control.serve(paths, functools.partial(requests.answer, node)))
                group.create_task(node.keep_polling())
                group.create_task(node.keep_scanning())
                if options.lend_silent_ns:
                    group.create_task(node.keep_looking_for_silence())
                if options.cluster_address:
                    group.create_task(membership.keep(node, options.cluster_address))
                if launched:
                    group.create_task(_stop_after_the_last_launch(node, options, launched, last_of_all))
                log.info("serving %s for %s", ", ".join(device_ids), paths.home)
                while not node.scheduler.is_stopping or node.scheduler.placed_tasks:
                    await node.until_changed()
            raise _Stopped
    except* _Stopped:
        pass
