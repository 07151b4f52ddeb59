"""The node's shell: it feeds the scheduler and carries out its commands."""

import asyncio
import logging
from typing import Any

import psutil

from freeride.agents import scheduler
from freeride.agents.device import DeviceAgent
from freeride.agents.process import TaskProcess
from freeride.bus import devices, messages
from freeride.bus.paths import Paths
from freeride.errors import ProtocolError

POLL_INTERVAL_S = 0.25

log = logging.getLogger("freeride")


class Node:
    def __init__(self, paths: Paths, device_ids: list[str], group: asyncio.TaskGroup) -> None:
        self.paths = paths
        self.agents = {device: DeviceAgent(paths, device) for device in device_ids}
        self.scheduler = scheduler.Scheduler(
            [scheduler.Device(device, *_gpu_memory(device)) for device in device_ids], psutil.virtual_memory().total
        )
        self._group = group
        self._processes: dict[str, TaskProcess] = {}
        self._task_ended = asyncio.Event()
        self._warned_of_bad_events = False

    def on_event(self, data: bytes) -> None:
        try:
            event = messages.decode(data)
            if not isinstance(event, messages.BubbleOpened) or event.device not in self.agents:
                raise ProtocolError("not a bubble of a device served here")
        except ProtocolError as error:
            if not self._warned_of_bad_events:
                self._warned_of_bad_events = True
                log.warning("ignoring a bad bubble event, and any more like it: %s", error)
            return
        agent = self.agents[event.device]
        agent.on_bubble(event)
        if agent.trainer is scheduler.Trainer.ABSENT:
            self.poll()

    async def keep_polling(self) -> None:
        while True:
            self.poll()
            await asyncio.sleep(POLL_INTERVAL_S)

    def poll(self) -> None:
        may_place = False
        for agent in self.agents.values():
            agent.poll()
            device = self.scheduler.devices[agent.id]
            if device.trainer is not agent.trainer:
                log.info("%s: trainer %s", agent.id, agent.trainer.name.lower())
                self.handle(scheduler.TrainerSeen(agent.id, agent.trainer))
            may_place |= device.task is None and device.trainer is scheduler.Trainer.LENDING
        for process in self._processes.values():
            self.handle(process.progress())
        if may_place and self.scheduler.queue:
            self.handle(self._look_at_memory())

    def _look_at_memory(self) -> scheduler.MemorySeen:
        free_bytes = {device: memory[1] for device in self.agents if (memory := _gpu_memory(device))}
        return scheduler.MemorySeen(psutil.virtual_memory().available, free_bytes)

    def handle(self, event: scheduler.Event) -> None:
        for command in self.scheduler.handle(event):
            task = command.task
            match command:
                case scheduler.Start():
                    assert task.device is not None
                    log.info("task %s starts on %s", task.id, task.device)
                    process = self._processes[task.id] = TaskProcess(task, self.agents[task.device], self.paths)
                    self._group.create_task(self._run(process))
                case scheduler.Terminate():
                    self._processes[task.id].terminate()
                case scheduler.AnnounceEnd():
                    log.info("task %s: %s", task.id, task.state)
                    self._task_ended.set()
                    self._task_ended = asyncio.Event()

    async def _run(self, process: TaskProcess) -> None:
        exited = await process.run()
        self.handle(process.progress())
        del self._processes[exited.task_id]
        self.handle(exited)
        self.poll()

    async def until_ended(self, tasks: list[scheduler.Task]) -> None:
        while not all(task.has_ended for task in tasks):
            await self._task_ended.wait()


def _gpu_memory(device: str) -> tuple[Any, ...]:
    return (devices.core_of(device) is None and devices.gpu_memory(device)) or ()
