"""Where a task may start, and what stands in its way."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from freeride.agents.policy.memory import Pool
from freeride.agents.policy.model import Device, Task, Trainer, Unused
from freeride.store.records import Memory
from freeride.units import format_size

# Each holds a CUDA context, and slows the others.
MOST_TASKS_ON_A_DEVICE = 4


def unused_advice(device: Device) -> str:
    """For a device that is not lent."""
    if device.view.unused is Unused.OFF:
        return "--lend-unused would run it without one"
    return "--lend-unused runs it once no program has used a device for long enough"


def trainer_obstacle(device: Device) -> str | None:
    if device.view.obstacle:
        return f"waiting: {device.view.obstacle}"
    if device.view.trainer is Trainer.SEVERAL:
        return f"waiting: several trainers share {device.id}, so a wait of one is not idle time"
    if not device.view.is_lent:
        return f"waiting for a trainer: {device.id} has no trainer; {unused_advice(device)}"
    return None


def runs_a_sibling(device: Device, task: Task) -> bool:
    """Two tasks of one sharded job or watch would hold the model twice, and get no more time than one."""
    whole_id = task.record.request.whole_id
    return whole_id is not None and any(other.record.request.whole_id == whole_id for other in device.tasks)


@dataclass
class Placement:
    devices: dict[str, Device]
    host_room_bytes: int = 0
    now_ns: int = 0

    def placed_tasks(self) -> list[Task]:
        return [task for device in self.devices.values() for task in device.tasks]

    def pools(self, devices: Collection[Device], without: Collection[Task] = ()) -> list[Pool]:
        pools = [
            Pool(Memory.GPU, device.view.room_bytes, [task for task in device.tasks if task not in without])
            for device in devices
            if device.view.room_bytes is not None
        ]
        return [*pools, Pool(Memory.HOST, self.host_room_bytes, [t for t in self.placed_tasks() if t not in without])]

    def candidates(self, task: Task) -> list[Device]:
        return [device for device in self.devices.values() if task.record.request.device in (None, device.id)]

    def obstacle(self, task: Task, device: Device, without: Collection[Task] = ()) -> str | None:
        if obstacle := trainer_obstacle(device):
            return obstacle
        if not device.view.knows_trainer:
            return f"waiting: learning how much memory the trainer on {device.id} needs"
        pools = self.pools([device], without)
        for pool in pools:
            if (need_bytes := pool.need_bytes(task)) > pool.room_bytes:
                where = device.id if pool.kind is Memory.GPU else "this node"
                return (
                    f"waiting for {pool.kind} memory: it needs {format_size(need_bytes)}, and can never fit in the "
                    f"{format_size(max(0, pool.room_bytes))} that the trainer leaves on {where}"
                )
        if runs_a_sibling(device, task):
            sibling = "another of the shards" if task.record.request.shard else "the task of another path"
            return f"waiting for its turn: {device.id} runs {sibling}"
        others = [other for other in device.tasks if other not in without]
        busy = [other for other in others if not other.placed.is_mostly_idle]
        if higher := next((other for other in busy if other.priority > task.priority), None):
            return f"waiting for its turn: {device.id} runs task {higher.id}, of higher priority"
        if len(others) >= MOST_TASKS_ON_A_DEVICE:
            return f"waiting for its turn: {device.id} runs {len(others)} tasks"
        for pool in pools:
            if unknown := next(filter(pool.is_unknown, pool.tasks), None):
                return f"waiting for its turn: the memory of task {unknown.id} is being measured"
            if (need_bytes := pool.need_bytes(task)) > (spare_bytes := max(0, pool.spare_bytes())):
                return (
                    f"waiting for {pool.kind} memory: it needs {format_size(need_bytes)}, "
                    f"and other tasks leave {format_size(spare_bytes)}"
                )
        if self.now_ns < device.start_debt_until_ns and device.view.unused is not Unused.YES:
            return "waiting: starting tasks any faster would exceed the slowdown budget"
        return None

    def merits(self, task: Task, among: list[Device], pinned_to: Mapping[str | None, int]) -> dict[str, list[float]]:
        """Of those that it fits. The best has the most bubble time for each task that is there or must go there."""

        def merit(device: Device) -> list[float]:
            needs_whole_steps = not (device.is_gpu and task.record.request.gate)
            steps_fit = not needs_whole_steps or task.remembered.step_ns <= device.view.longest_bubble_ns
            rivals = len(device.tasks) + pinned_to[device.id]
            return [steps_fit, device.view.bubble_share / (1 + rivals), -rivals]

        return {device.id: merit(device) for device in among if self.obstacle(task, device) is None}

    def victims(self, task: Task, among: list[Device]) -> list[Task] | None:
        """The fewest tasks of lower priority whose going would let it in. Empty if those now leaving will do."""
        placed = self.placed_tasks()
        leaving = [other for other in placed if other.placed.leaving]
        lower = [other for other in placed if other.priority < task.priority and other not in leaving]
        lower.sort(key=lambda other: (-other.priority, -other.placed.usage.granted_ns))
        found = []
        for device in among if lower or leaving else ():
            if self.obstacle(task, device, leaving + lower) is None:
                victims = list(lower)
                for spared in lower:
                    rest = [other for other in victims if other is not spared]
                    victims = rest if self.obstacle(task, device, leaving + rest) is None else victims
                found.append(victims)
        return min(found, key=len, default=None)
