"""Where a task may start, and what stands in its way."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from freeride.agents.policy.memory import Pool, headroom_bytes
from freeride.agents.policy.model import Device, Swap, Task, Trainer, Unused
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


def gpu_pool(device: Device, without: Collection[Task] = (), swapped: Collection[Task] = ()) -> Pool:
    view, tasks = device.view, [task for task in device.tasks if task not in without]
    is_safe = view.is_guarded or view.trainer is Trainer.ABSENT
    return Pool(
        Memory.GPU,
        view.room_bytes or 0,
        tasks,
        view.lendable_bytes,
        view.lent_bytes,
        can_wait_for_swaps=is_safe,
        as_if_swapped=swapped,
        headroom_bytes=headroom_bytes(Memory.GPU, device.total_bytes or 0),
    )


def _too_large(task: Task, device: Device, pool: Pool) -> str:
    need = f"waiting for {pool.kind} memory: it needs {format_size(pool.need_bytes(task))}"
    room = format_size(max(0, pool.most_room_of(task)))
    where = device.id if pool.kind is Memory.GPU else "this node"
    if task.may_get_more_room(device, pool.kind):
        return f"{need}, and the trainer leaves {room} on {where}; no wait has freed more so far"
    return f"{need}, and can never fit in the {room} that the trainer leaves on {where}"


@dataclass
class Placement:
    devices: dict[str, Device]
    host_room_bytes: int = 0
    now_ns: int = 0

    def placed_tasks(self) -> list[Task]:
        return [task for device in self.devices.values() for task in device.tasks]

    def pools(
        self, devices: Collection[Device], without: Collection[Task] = (), swapped: Collection[Task] = ()
    ) -> list[Pool]:
        pools = [gpu_pool(device, without, swapped) for device in devices if device.view.room_bytes is not None]
        return [*pools, self.host_pool(without)]

    def host_pool(self, without: Collection[Task] = ()) -> Pool:
        return Pool(Memory.HOST, self.host_room_bytes, [task for task in self.placed_tasks() if task not in without])

    def candidates(self, task: Task) -> list[Device]:
        return [device for device in self.devices.values() if task.record.request.device in (None, device.id)]

    def obstacle(
        self, task: Task, device: Device, without: Collection[Task] = (), swapped: Collection[Task] = ()
    ) -> str | None:
        if obstacle := trainer_obstacle(device):
            return obstacle
        if not device.view.knows_trainer:
            return f"waiting: learning how much memory the trainer on {device.id} needs"
        pools = self.pools([device], without, swapped)
        for pool in pools:
            if (need_bytes := pool.need_bytes(task)) > pool.most_room_of(task):
                return _too_large(task, device, pool)
            if need_bytes > pool.room_of(task):
                return f"waiting for a long wait of the trainer's: only then do {format_size(need_bytes)} fit"
            if need_bytes > pool.room_bytes and need_bytes > pools[-1].spare_bytes():
                return f"waiting for host memory: it needs {format_size(need_bytes)} there while it is swapped out"
        if runs_a_sibling(device, task):
            sibling = "another of the shards" if task.record.request.shard else "the task of another path"
            return f"waiting for its turn: {device.id} runs {sibling}"
        others = [other for other in device.tasks if other not in without]
        busy = [other for other in others if not (other.placed.is_mostly_idle or other.is_swapped)]
        if higher := next((other for other in busy if other.priority > task.priority), None):
            return f"waiting for its turn: {device.id} runs task {higher.id}, of higher priority"
        if len(others) >= MOST_TASKS_ON_A_DEVICE:
            return f"waiting for its turn: {device.id} runs {len(others)} tasks"
        for pool in pools:
            if unknown := next(filter(pool.is_unknown, pool.tasks), None):
                return f"waiting for its turn: the memory of task {unknown.id} is being measured"
            if (need_bytes := pool.need_bytes(task)) > (spare_bytes := max(0, pool.spare_bytes(task))):
                return (
                    f"waiting for {pool.kind} memory: it needs {format_size(need_bytes)}, "
                    f"and other tasks leave {format_size(spare_bytes)}"
                )
        if self.now_ns < device.start_debt_until_ns and device.view.unused is not Unused.YES:
            return "waiting: starting tasks any faster would exceed the slowdown budget"
        return None

    def pinned_ahead_bytes(self) -> int:
        """Host memory that the tasks have pinned and that holds no swap, so they can give it back."""
        usages = (task.placed.usage for task in self.placed_tasks())
        return sum(usage.pinned_bytes for usage in usages if usage.swap is Swap.NONE)

    def fits_once_unpinned(self, task: Task, among: list[Device]) -> bool:
        """False if there is nothing to unpin."""
        if not (pinned_bytes := self.pinned_ahead_bytes()):
            return False
        unpinned = replace(self, host_room_bytes=self.host_room_bytes + pinned_bytes)
        return any(unpinned.obstacle(task, device) is None for device in among)

    def merits(self, task: Task, among: list[Device], pinned_to: Mapping[str | None, int]) -> dict[str, list[float]]:
        """Of those that it fits. The best has the most bubble time for each task that is there or must go there."""

        def merit(device: Device) -> list[float]:
            needs_whole_steps = not (device.is_gpu and task.record.request.gate)
            steps_fit = not needs_whole_steps or task.remembered.step_ns <= device.view.longest_bubble_ns
            rivals = len(device.tasks) + pinned_to[device.id]
            return [steps_fit, device.view.bubble_share / (1 + rivals), -rivals]

        return {device.id: merit(device) for device in among if self.obstacle(task, device) is None}

    def swap_victims(self, task: Task, among: list[Device]) -> list[Task] | None:
        """The fewest tasks whose swapping would let it in. Empty if those now being swapped will do."""
        found = []
        for device in among:
            leaving = [other for other in device.tasks if other.is_swapped]
            willing = [other for other in device.tasks if other.can_swap_now and other.gives_way_to(task)]
            if (leaving or willing) and self.obstacle(task, device, swapped=leaving + willing) is None:
                for spared in sorted(willing, key=lambda other: -other.priority):
                    rest = [other for other in willing if other is not spared]
                    willing = rest if self.obstacle(task, device, swapped=leaving + rest) is None else willing
                found.append(willing)
        return min(found, key=len, default=None)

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
