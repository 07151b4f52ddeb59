"""The node's shell: it feeds the scheduler and carries out its commands."""

import asyncio
import contextlib
import dataclasses
import logging
from time import monotonic_ns

from freeride.agents.device import DeviceAgent
from freeride.agents.gpu_watch import GpuWatch
from freeride.agents.lock import AgentLock
from freeride.agents.options import Options
from freeride.agents.other_users import CoreWatch
from freeride.agents.policy import events, run_limits, scheduler
from freeride.agents.policy.memory import headroom_bytes
from freeride.agents.policy.model import Device, DeviceView, Task, Trainer, Unused
from freeride.agents.policy.unused import UnusedClock
from freeride.agents.process import TaskProcess
from freeride.agents.sharing import Sharing
from freeride.agents.store_worker import StoreWorker
from freeride.bus import messages, native, switch
from freeride.errors import FreeRideError, ProtocolError
from freeride.store.queue import Claim, Store, UnknownTask
from freeride.store.records import Memory, Record, State
from freeride.system import devices, host_memory

POLL_INTERVAL_S = 0.25
SILENCE_INTERVAL_S = 0.02
LOAN_INTERVAL_S = 0.04
SCAN_INTERVAL_S = 1.0
SAVE_PROGRESS_EVERY_S = 30.0

log = logging.getLogger("freeride")


class Node:
    def __init__(
        self, agent_lock: AgentLock, device_ids: list[str], options: Options, sharing: Sharing, group: asyncio.TaskGroup
    ) -> None:
        self.paths = paths = agent_lock.paths
        self._agent_lock = agent_lock
        self.sharing = sharing
        self.store_worker = StoreWorker(Store(paths.state))
        self.host = host_memory.Gauge()
        gpus = [device for device in device_ids if devices.core_of(device) is None]
        self.agents = {
            device: DeviceAgent(paths, device, options.max_slowdown, options.lend_silent_ns if device in gpus else None)
            for device in device_ids
        }
        self.watches = {gpu: GpuWatch(self.agents[gpu], options, sharing, paths) for gpu in gpus}
        self._unused_clocks: dict[str, UnusedClock] = {}
        self._core_watches: dict[str, CoreWatch] = {}
        if options.lend_unused_ns is not None:
            self._unused_clocks = {each: UnusedClock(options.lend_unused_ns, monotonic_ns()) for each in device_ids}
            cores = {device: core for device in device_ids if (core := devices.core_of(device)) is not None}
            self._core_watches = {device: CoreWatch(core) for device, core in cores.items()}
        totals = {gpu: watch.total_bytes for gpu, watch in self.watches.items()}
        self.scheduler = scheduler.Scheduler(
            [Device(each, totals.get(each), swaps=options.lend_memory and each in gpus) for each in device_ids],
            options.max_slowdown,
        )
        self._host_reserve_bytes = 0 if gpus else options.reserve_bytes
        self._group = group
        self._processes: dict[str, TaskProcess] = {}
        self._claims: dict[str, Claim] = {}
        self._changed = asyncio.Event()
        self._warned: set[str] = set()

    def _warn_once(self, topic: str, error: object) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s: %s", topic, error)

    def on_event(self, data: bytes) -> None:
        try:
            event = messages.decode(data)
            if not isinstance(event, messages.BubbleOpened) or event.device not in self.agents:
                raise ProtocolError("not a bubble of a device served here")
        except ProtocolError as error:
            self._warn_once("ignoring a bad bubble event, and any more like it", error)
            return
        agent = self.agents[event.device]
        if (bubble := agent.page.bubble_of(event.epoch)) is None:
            return  # the page holds the truth
        agent.on_bubble(bubble)
        if agent.trainer in (Trainer.ABSENT, Trainer.DETACHED):
            self.poll()

    async def keep_polling(self) -> None:
        while True:
            for gpu, watch in self.watches.items():
                tasks = self.scheduler.devices[gpu].tasks
                if tasks or self.agents[gpu].trainer is not Trainer.ABSENT or gpu in self._unused_clocks:
                    await self._read_the_gpu(watch, [self._processes[task.id] for task in tasks])
            for core, core_watch in self._core_watches.items():
                core_watch.look(has_tasks=bool(self.scheduler.devices[core].tasks))
            self.poll()
            await self._rest()

    async def _rest(self) -> None:
        """Until the next poll, which a loan of memory may bring forward."""
        loans = [watch.loans for watch in self.watches.values() if watch.loans]
        parts = round(POLL_INTERVAL_S / LOAN_INTERVAL_S) if loans else 1
        for _ in range(parts):
            await asyncio.sleep(POLL_INTERVAL_S / parts)
            if any(each.is_due(monotonic_ns()) for each in loans):
                return

    async def _read_the_gpu(self, watch: GpuWatch, processes: list[TaskProcess]) -> None:
        reading = await asyncio.to_thread(watch.read, processes)
        # If one has ended meanwhile, its memory would pass for the trainer's, and its slot may be another task's.
        if set(processes) <= set(self._processes.values()):
            watch.learn(reading)

    async def keep_looking_for_silence(self) -> None:
        while self.watches:
            for gpu in self.watches:
                self.agents[gpu].look_for_silence()
            await asyncio.sleep(SILENCE_INTERVAL_S)

    async def keep_scanning(self) -> None:
        while True:
            await asyncio.sleep(SCAN_INTERVAL_S)
            for process in self._processes.values():
                process.wake_supervisor()
            await self.scan()

    async def scan(self) -> None:
        try:
            loaded, cancelled = await self.store_worker.do(self.store_worker.scan)
        except OSError as error:
            self._warn_once("cannot read the queue", error)
            return
        self.handle(loaded)
        for task_id in cancelled:
            self.handle(events.CancelRequested(task_id))

    def _stop_if_cut_off(self) -> None:
        if not self._agent_lock.is_lost and self._agent_lock.check(self.agents):
            log.warning("%s was removed, so the tasks are evicted and the agent starts again", self.paths.live)
            for agent in self.agents.values():
                agent.is_cut_off = True
            if self.scheduler.switch is not switch.Switch.ON:  # its file may have gone too
                with contextlib.suppress(OSError, FreeRideError):
                    switch.turn(self.paths, self.scheduler.switch)
            if not self.scheduler.is_stopping:
                self._agent_lock.starts_again = True
                self.handle(events.Stopping())

    def poll(self) -> None:
        self._stop_if_cut_off()
        usages = {task_id: process.usage() for task_id, process in self._processes.items()}
        host = self.host.read()
        host_room_bytes = host.available_bytes + sum(usage.used_bytes[Memory.HOST] for usage in usages.values())
        host_room_bytes -= headroom_bytes(Memory.HOST, host.total_bytes) + self._host_reserve_bytes
        views = {device: self._view(agent) for device, agent in self.agents.items()}
        self.handle(events.Observed(monotonic_ns(), host_room_bytes, views, usages, switch.read_live(self.paths)))

    def _view(self, agent: DeviceAgent) -> DeviceView:
        earlier, watch = agent.trainer, self.watches.get(agent.id)
        agent.poll(node_has_tasks=bool(self._processes))
        if agent.trainer is not earlier:
            log.info("%s: trainer %s", agent.id, agent.trainer.name.lower())
            if watch and Trainer.ABSENT in (earlier, agent.trainer):
                watch.forget_the_trainer()
        unused = self._judge_unused(agent)
        agent.set_unused(unused is Unused.YES)
        view = DeviceView(agent.trainer, None, True, agent.bubble_share, agent.page.fields.longest_ns, unused=unused)
        if unused is Unused.YES:
            view = dataclasses.replace(view, bubble_share=1.0, longest_bubble_ns=native.FOREVER)
        if watch is None:
            return view
        if unused is Unused.YES and self.scheduler.devices[agent.id].view.unused is not Unused.YES:
            watch.forget_the_trainer()  # and the memory of whoever else has used the GPU
        watch.note_the_guards_requests()
        if watch.obstacle:
            self._warn_once(f"{agent.id} is not lent", watch.obstacle)
        knows_trainer = watch.trainer_memory.is_learned or unused is Unused.YES
        view = dataclasses.replace(
            view, room_bytes=watch.room_bytes, knows_trainer=knows_trainer, obstacle=watch.obstacle
        )
        if not watch.loans or not agent.is_guarded:
            return view
        wanted_bytes = self.scheduler.wanted_loan_bytes(self.scheduler.devices[agent.id]) if knows_trainer else 0
        watch.loans.look(monotonic_ns(), watch.unused, wanted_bytes)
        return dataclasses.replace(
            view, is_guarded=True, lendable_bytes=watch.loans.lendable_bytes, lent_bytes=watch.loans.lent_bytes
        )

    def _judge_unused(self, agent: DeviceAgent) -> Unused:
        if (clock := self._unused_clocks.get(agent.id)) is None:
            return Unused.OFF
        watch = self.watches.get(agent.id) or self._core_watches[agent.id]
        return clock.observe(monotonic_ns(), agent.trainer is not Trainer.ABSENT, watch.others)

    def handle(self, event: events.Event) -> None:
        for command in self.scheduler.handle(event):
            task = command.task
            match command:
                case events.Start():
                    agent = self.agents[task.placed.device.id]
                    self._processes[task.id] = TaskProcess(task, agent, self.paths, self.sharing)
                    agent.ledger.begin_run(task.placed.owner, task.record)
                    self._group.create_task(self._run(task))
                case events.End(haste=haste):
                    self._processes[task.id].end(haste)
                case events.SwapOut():
                    self.agents[task.placed.device.id].swap_out(task.placed.owner)
                case events.SwapIn():
                    self.agents[task.placed.device.id].swap_in(task.placed.owner)
                case events.Finish(record=record):
                    self._group.create_task(self._finish(task, self._claims.pop(task.id), record))
                case events.Abandon(reason=reason):
                    self._group.create_task(self._abandon(task, reason))
        paused = self.scheduler.switch is not switch.Switch.ON
        for process in self._processes.values():
            process.apply(paused=paused)
        for device in self.scheduler.devices.values():
            self.agents[device.id].page.fields.paused = paused and not any(t.placed.leaving for t in device.tasks)
        if not isinstance(event, events.Observed):
            self._changed.set()
            self._changed = asyncio.Event()

    async def _abandon(self, task: Task, reason: str) -> None:
        while task.record.state is State.QUEUED and task.run is None and not self.scheduler.is_stopping:
            with contextlib.suppress(OSError, FreeRideError):
                self.handle(await self.store_worker.do(self.store_worker.abandon, task.id, reason))
                return
            await asyncio.sleep(SCAN_INTERVAL_S)

    async def _run(self, task: Task) -> None:
        claim = await self._begin(task)
        if isinstance(claim, Record):
            self._vacate(task, claim)
            return
        self._claims[task.id] = claim
        self.handle(events.Begun(claim.record))
        log.info("task %s starts on %s", task.id, claim.record.device)
        self.handle(await self._until_exit(task, claim))

    async def _finish(self, task: Task, claim: Claim, record: Record) -> None:
        log.info("task %s: %s%s", task.id, record.state, f" ({record.reason!r})" if record.reason else "")
        is_stored = await self._try_to_finish(claim, record)
        self._vacate(task, record)
        while not is_stored:  # the claim stays held meanwhile, so nobody runs the task again
            await asyncio.sleep(SCAN_INTERVAL_S)
            is_stored = await self._try_to_finish(claim, record)

    async def _begin(self, task: Task) -> Claim | Record:
        device = task.placed.device
        try:
            return await self.store_worker.do(
                self.store_worker.begin, task.id, device.id, device.is_gpu and task.record.request.gate
            )
        except UnknownTask:
            return task.record.moved_to(State.CANCELLED, reason="its folder was removed")
        except (OSError, FreeRideError) as error:
            return dataclasses.replace(task.record, reason=f"cannot store its start: {error}")

    async def _until_exit(self, task: Task, claim: Claim) -> events.Exited:
        process = self._processes[task.id]
        saving = asyncio.create_task(self._keep_saving(task, claim))
        try:
            exit_code, failure = await process.run(claim)
        except (OSError, ValueError, FreeRideError) as error:
            exit_code, failure = run_limits.COULD_NOT_START, f"could not start: {error}"
        finally:
            saving.cancel()
        self._stop_if_cut_off()  # a task that could not find its page has not failed
        return events.Exited(task.id, process.usage(), exit_code, failure)

    async def _keep_saving(self, task: Task, claim: Claim) -> None:
        while True:
            await asyncio.sleep(SAVE_PROGRESS_EVERY_S)
            with contextlib.suppress(OSError):
                await self.store_worker.do(claim.save, run_limits.progress(task))

    async def _try_to_finish(self, claim: Claim, record: Record) -> bool:
        try:
            await self.store_worker.do(self.store_worker.finish, claim, record)
        except OSError as error:
            self._warn_once("cannot write to the queue, and will keep trying", error)
            return not await self.store_worker.do(claim.directory.exists)
        return True

    def _vacate(self, task: Task, record: Record) -> None:
        self.agents[task.placed.device.id].ledger.end_run(task.placed.owner)
        del self._processes[record.id]
        self.handle(events.Vacated(record))
        self.poll()

    async def until_changed(self) -> None:
        await self._changed.wait()
