"""A scheduler whose shell and tasks are played by the test."""

import dataclasses

from freeride.agents.policy import events
from freeride.agents.policy import scheduler as policy
from freeride.agents.policy.model import Device, DeviceView, Trainer, Usage
from freeride.bus.switch import Switch
from freeride.store.records import Memory, Needs, Record, Request, State

G, S = 2**30, 10**9
GPU, CORE = "GPU-a", "cpu:0"


class Node:
    def __init__(self, devices=(GPU,), max_slowdown=None, swaps=False):
        self.scheduler = policy.Scheduler([Device(device, swaps=swaps) for device in devices], max_slowdown)
        self.views = {each: DeviceView(Trainer.LENDING, None if each == CORE else 40 * G) for each in devices}
        self.now_ns, self.host_room_bytes, self.switch = 10**6 * S, 64 * G, Switch.ON
        self.usages, self.ended = {}, {}

    def handle(self, event):
        for command in self.scheduler.handle(event):
            task = command.task
            if isinstance(command, events.Start):
                self.handle(events.Begun(task.record.moved_to(State.STARTING, attempts=task.record.attempts + 1)))
            elif isinstance(command, events.End):
                self.ended[task.id] = command.haste
            elif isinstance(command, events.Finish):
                self.handle(events.Vacated(command.record))
            elif isinstance(command, events.SwapOut | events.SwapIn):
                self.usages[task.id] = task.run.usage
            elif task.record.state is State.QUEUED:
                self.handle(events.Loaded([(task.record.moved_to(State.FAILED, reason=command.reason), Needs())]))

    def submit(self, name, gpu=None, host=None, remembered=None, iterative=True, **options):
        sizes = {kind: gib * G for kind, gib in ((Memory.GPU, gpu), (Memory.HOST, host)) if gib}
        record = Record(
            name, Request(name, [name], "/", iterative, memory_bytes=sizes, **options), len(self.scheduler.tasks)
        )
        self.handle(events.Loaded([(record, remembered or Needs())]))

    def look(self, seconds=100, **view):
        self.views[GPU] = dataclasses.replace(self.views[GPU], **view)
        self.now_ns += int(seconds * S)
        self.handle(events.Observed(self.now_ns, self.host_room_bytes, self.views, self.usages, self.switch))
        return [task.id for task in self.scheduler.placed_tasks]

    def works(self, name, gib):
        """Until it counts as measured."""
        for steps in (5, 10):
            self.usages[name] = Usage(1, True, steps, granted_ns=steps * S, used_bytes={Memory.GPU: gib * G})
            self.look()

    def exits(self, name, code=0, refused_gib=0):
        task = self.scheduler.tasks[name]
        usage = dataclasses.replace(self.usages.pop(name, Usage()), refused_bytes={Memory.GPU: refused_gib * G})
        self.ended.pop(name, None)
        self.handle(events.Exited(name, usage, code, "it failed" if code else None))
        return task.record.state

    def limit_gib(self, name):
        return self.scheduler.tasks[name].run.limit_bytes[Memory.GPU] / G

    def reason(self, name):
        return self.scheduler.reasons([self.scheduler.tasks[name]])[0]
