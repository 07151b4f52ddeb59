"""The node's tasks: which start, and which have to go."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from freeride.agents.policy import run_limits, swapping
from freeride.agents.policy.backlog import Backlog, turn_of
from freeride.agents.policy.events import (
    Abandon,
    Awarded,
    Begun,
    CancelRequested,
    Command,
    End,
    Event,
    Exited,
    Finish,
    Loaded,
    Observed,
    Start,
    Stopping,
    Vacated,
)
from freeride.agents.policy.model import (
    Cause,
    Device,
    Haste,
    Leaving,
    Run,
    Swap,
    Task,
    Trainer,
    Unused,
)
from freeride.agents.policy.placement import Placement, gpu_pool, trainer_obstacle, unused_advice
from freeride.bus.native import SLOTS
from freeride.bus.offers import BY_EVICTION, Bid
from freeride.bus.switch import Switch
from freeride.store.records import ENDED_TASKS_KEPT, Needs, Record, State, why_it_cannot_start

RETRY_DELAY_NS = (250_000_000, 60_000_000_000)
# What making and ending a CUDA context may cost the trainer. No gate holds it, so starts are rationed.
START_COST_NS = 180_000_000
STARTS_AT_ONCE = 8
# After this long, a task that waits for memory is no longer overtaken by smaller ones, nor waits for others to unpin.
PATIENCE_NS = 600_000_000_000
MOST_TASKS_BID_FOR = 256


class _Candidate(NamedTuple):
    task: Task
    merits: dict[str, list[float]]  # of the devices that it fits
    victims: list[Task] | None  # if it fits none: who could make way
    by_swapping: bool


class Scheduler:
    def __init__(self, devices: list[Device], max_slowdown: float | None = None) -> None:
        self.devices = {device.id: device for device in devices}
        self.tasks: dict[str, Task] = {}
        self.unreadable: dict[str, str] = {}  # what is wrong with each record that was set aside
        self.switch = Switch.ON
        self.is_stopping = False
        self._placement = Placement(self.devices)
        self._start_interval_ns = int(START_COST_NS / max_slowdown) if max_slowdown else 0
        self._backlog = Backlog()
        self._awarded = Awarded(frozenset(), until_ns=0)
        self._delayed: set[Task] = set()
        self._dependents: dict[str, set[Task]] = {}
        self._ended: deque[Task] = deque()
        self._overtaken_since_ns: dict[Task, int] = {}
        self._awaits_unpinning_since_ns: dict[Task, int] = {}

    @property
    def placed_tasks(self) -> list[Task]:
        return self._placement.placed_tasks()

    @property
    def host_room_bytes(self) -> int:
        """What the trainers leave for all side tasks together."""
        return self._placement.host_room_bytes

    @property
    def unfinished_count(self) -> int:
        return len(self.tasks) - len(self._ended)

    def handle(self, event: Event) -> list[Command]:
        match event:
            case Loaded():
                return self._take_in(event)
            case Observed():
                return self._observe(event) + self._place()
            case CancelRequested(task_id):
                task = self.tasks.get(task_id)
                return _send_away(task, Leaving(Cause.CANCEL)) if task and task.run else []
            case Begun(record):
                self.tasks[record.id].record = record
            case Exited(task_id, usage, exit_code, failure):
                task = self.tasks[task_id]
                run_limits.observe(task, usage)
                return [Finish(task, run_limits.outcome(task, exit_code, failure))]
            case Vacated(record):
                return self._vacate(self.tasks[record.id], record)
            case Awarded():
                self._awarded = event
            case Stopping():
                haste = Haste.NOW if self.is_stopping else Haste.GRACE
                self.is_stopping = True
                leaving = Leaving(Cause.EVICTION, "evicted: its agent was stopped", haste)
                return [command for task in self.placed_tasks for command in _send_away(task, leaving)]
        return []

    def reasons(self, tasks: list[Task]) -> list[str | None]:
        """Why each failed, or is not advancing."""
        obstacles: dict[Task, str | None] = {}
        reasons: list[str | None] = []
        for task in tasks:
            record = task.record
            if task.run:
                reasons.append(self._hindrance(task))
            elif record.state is not State.QUEUED:
                reasons.append(record.reason if record.has_ended else None)
            else:
                if (first := self._backlog.first_like(task)) not in obstacles:
                    obstacles[first] = self._obstacle(first)
                reasons.append("; ".join(filter(None, (record.reason, obstacles[first]))) or None)
        return reasons

    def _hindrance(self, task: Task) -> str | None:
        if leaving := task.placed.leaving:
            return "being cancelled" if leaving.cause is Cause.CANCEL else leaving.reason
        if self.switch is not Switch.ON:
            return "paused: `freeride resume` goes on"
        if task.is_swapped:
            swapped = f"swapped out: {task.placed.swap_reason or 'the trainer needed the memory'}"
            return "; ".join(filter(None, (swapped, trainer_obstacle(task.placed.device))))
        return trainer_obstacle(task.placed.device) or task.record.reason

    def _obstacle(self, task: Task) -> str | None:
        if task.waits_for:
            return f"waiting for task {min(task.waits_for)}"
        if self.switch is not Switch.ON:
            return "paused: `freeride resume` goes on"
        if task in self._delayed:
            return "about to be tried again"
        if not (candidates := self._placement.candidates(task)):
            return f"waiting for an agent that serves {task.record.request.device}"
        offered = [device for device in candidates if device.view.is_lent or device.view.trainer is Trainer.SEVERAL]
        if not offered and len(candidates) > 1:
            return f"waiting for a trainer: no device has one; {unused_advice(candidates[0])}"
        roomiest = max(offered or candidates, key=lambda device: device.view.room_bytes or 0)
        return self._placement.obstacle(task, roomiest) or "waiting for its turn"

    def _take_in(self, event: Loaded) -> list[Command]:
        changed = [task for record, needs in event.tasks if (task := self._load(record, needs))]
        commands = [command for task in changed for command in self._file(task)]
        for task_id, problem in event.lost.items():
            self._set_aside(task_id, problem)
        if event.lost:
            waiting = [task for task_id in event.lost for task in self._dependents.get(task_id, ())]
            for task in dict.fromkeys([*changed, *waiting]):
                lost_id = next(filter(event.lost.__contains__, task.record.prerequisites), None)
                if lost_id and task.record.state is State.QUEUED:
                    self._unfile(task)
                    commands.append(Abandon(task, why_it_cannot_start(lost_id, event.lost[lost_id])))
        self._forget_the_oldest()
        return commands

    def _set_aside(self, task_id: str, problem: str | None) -> None:
        if problem is None:
            self.unreadable.pop(task_id, None)
        else:
            self.unreadable[task_id] = problem
        if (task := self.tasks.get(task_id)) and task.run is None:
            self._unfile(task)
            del self.tasks[task_id]

    def _load(self, record: Record, needs: Needs) -> Task | None:
        self.unreadable.pop(record.id, None)
        task = self.tasks.get(record.id)
        if task is None:
            task = self.tasks[record.id] = Task(record, needs)
            return task
        if task.run or task.record == record:
            return None
        self._unfile(task)
        task.record, task.remembered = record, needs
        return task

    def _file(self, task: Task) -> list[Command]:
        if task.record.has_ended:
            self._ended.append(task)
            dependents = list(self._dependents.get(task.id, ()))
            for dependent in dependents:
                self._unfile(dependent)
            return [command for dependent in dependents for command in self._file(dependent)]
        if task.record.state is not State.QUEUED:
            return []  # it runs elsewhere
        earlier = [self.tasks[each].record for each in task.record.prerequisites if each in self.tasks]
        if lost := next((each for each in earlier if each.state in (State.FAILED, State.CANCELLED)), None):
            return [Abandon(task, f"task {lost.id}, which it was to run after, is {lost.state}")]
        task.waits_for = {each.id for each in earlier if not each.has_ended} or None
        for task_id in task.waits_for or ():
            self._dependents.setdefault(task_id, set()).add(task)
        if not task.waits_for:
            is_delayed = task.not_before_ns > self._placement.now_ns
            waiting = self._delayed if is_delayed else self._backlog
            waiting.add(task)
        return []

    def _unfile(self, task: Task) -> None:
        self._backlog.discard(task)
        self._delayed.discard(task)
        self._overtaken_since_ns.pop(task, None)
        for task_id in task.waits_for or ():
            self._dependents[task_id].discard(task)
            if not self._dependents[task_id]:
                del self._dependents[task_id]
        task.waits_for = None
        if task.record.has_ended:
            self._ended.remove(task)

    def _forget_the_oldest(self) -> None:
        while len(self._ended) > ENDED_TASKS_KEPT:
            del self.tasks[self._ended.popleft().id]

    def _vacate(self, task: Task, record: Record) -> list[Command]:
        run, task.run = task.placed, None
        run.device.tasks.remove(task)
        task.record = record
        task.has_failed_to_swap |= run_limits.swap_failure(run) is not None
        if record.measured.memory_bytes:
            task.remembered = record.measured
        if run.leaving is None:
            shortest_ns, longest_ns = RETRY_DELAY_NS
            task.not_before_ns = self._placement.now_ns + min(shortest_ns << min(record.failures, 10), longest_ns)
        commands = self._file(task)
        self._forget_the_oldest()
        return commands

    def _observe(self, event: Observed) -> list[Command]:
        placement, self.switch = self._placement, event.switch
        placement.now_ns, placement.host_room_bytes = event.now_ns, event.host_room_bytes
        for device_id, view in event.views.items():
            self.devices[device_id].view = view
        commands: list[Command] = []
        for task in self.placed_tasks:
            usage = event.usages.get(task.id, task.placed.usage)
            swapping.observe(task, usage, event.now_ns)
            run_limits.observe(task, usage)
            placement.host_room_bytes += usage.host_copy_bytes
        self._share_the_host()
        for task in self.placed_tasks:
            leaving = run_limits.broken_limit(task)
            if self.switch is Switch.EVICTED:
                leaving = leaving or Leaving(Cause.EVICTION, "evicted: by `freeride pause --evict`")
            if leaving:
                commands += _send_away(task, leaving)
            elif run_limits.has_lost_its_trainer(task):
                commands += _clear_the_gpu(task, event.now_ns)
        for device in self.devices.values():
            commands += self._swap(device) if device.swaps else []
        for pool in placement.pools(self.devices.values()):
            for task in pool.victims():
                reason = f"evicted: {pool.kind} memory ran short"
                commands += _send_away(task, Leaving(Cause.EVICTION, reason, Haste.NOW, pool.kind))
        for task in [task for task in self._delayed if task.not_before_ns <= event.now_ns]:
            self._delayed.remove(task)
            self._backlog.add(task)
        return commands

    def _share_the_host(self) -> None:
        """Swaps get no share of what the next queued task needs, so that the tasks unpin it."""
        placement, pool = self._placement, self._placement.host_pool()
        may_unpin = self.switch is Switch.ON and placement.pinned_ahead_bytes() > 0
        heads = self._backlog.heads(set(self.devices)) if may_unpin else []
        task = next((task for task in heads if placement.fits_once_unpinned(task, placement.candidates(task))), None)
        earlier = self._awaits_unpinning_since_ns
        self._awaits_unpinning_since_ns = {task: earlier.get(task, placement.now_ns)} if task else {}
        swapping.share_the_host(self.placed_tasks, pool.spare_bytes() - (pool.need_bytes(task) if task else 0))

    def _waits_for_unpinning(self, task: Task, among: list[Device]) -> bool:
        """A task unpins only in a bubble, and it may never get one."""
        now_ns = self._placement.now_ns
        waited_ns = now_ns - self._awaits_unpinning_since_ns.get(task, now_ns)
        return waited_ns <= PATIENCE_NS and self._placement.fits_once_unpinned(task, among)

    def _swap(self, device: Device) -> list[Command]:
        pool, commands = gpu_pool(device), list[Command]()
        for task in swapping.crowded_out(pool):
            is_lent_more = pool.wanted_bytes(task) <= pool.most_room_of(task)
            reason = "it fits only in the trainer's long waits" if is_lent_more else "the trainer has grown"
            commands += swapping.swap_out(task, reason)
        if self.switch is Switch.PAUSED or not (turn := swapping.next_to_return(device, pool, self._placement.now_ns)):
            return commands
        task, in_the_way = turn
        for other in in_the_way:
            commands += _make_way(other, task, by_swapping=other.can_swap_now)
        return commands if in_the_way else [*commands, swapping.swap_in(task)]

    def wanted_loan_bytes(self, device: Device) -> int:
        """The size of the largest task that only the memory of a long wait would let run there, or 0."""
        pool = gpu_pool(device)
        if not pool.lendable_bytes or self.switch is not Switch.ON:
            return 0
        spare_bytes = pool.spare_bytes() - pool.lent_bytes
        sizes_bytes = [pool.wanted_bytes(task) for task in device.tasks if task.placed.usage.swap is Swap.OUT]
        sizes_bytes += [pool.need_bytes(task) for task in self._backlog.heads({device.id}) if task.is_swappable]
        most_bytes = pool.room_bytes + pool.lendable_bytes
        return max((each for each in sizes_bytes if spare_bytes < each <= most_bytes), default=0)

    def _place(self) -> list[Command]:
        commands: list[Command] = []
        while self.switch is Switch.ON and not self.is_stopping and (step := self._place_one()):
            commands += step
            if not isinstance(step[0], Start):
                break
        for pool in self._placement.pools(self.devices.values()):
            for task, limit_bytes in pool.limits().items():
                run = task.placed
                run.limit_bytes[pool.kind] = limit_bytes
                run.best_room_bytes[pool.kind] = max(run.best_room_bytes.get(pool.kind, 0), pool.most_room_of(task))
        return commands

    def _place_one(self) -> list[Command]:
        awarded = None
        if self._placement.now_ns < self._awarded.until_ns:
            known = (self.tasks.get(task_id) for task_id in self._awarded.task_ids)
            awarded = sorted((task for task in known if task and task in self._backlog), key=turn_of)
        for task, merits, victims, by_swapping in self._candidates(awarded):
            if merits:
                return [self._start(task, self.devices[max(merits, key=merits.__getitem__)])]
            if victims is not None:
                return [command for each in victims for command in _make_way(each, task, by_swapping=by_swapping)]
        return []

    def bids(self) -> list[Bid]:
        """What this node could start now, for the cluster to choose from."""
        candidates = list(self._candidates()) if self.switch is Switch.ON and not self.is_stopping else []
        bids = []
        for task, merits, victims, _ in candidates:
            kind, alike = self._backlog.alike(task, MOST_TASKS_BID_FOR // len(candidates))
            bids.append(
                Bid(
                    kind=kind,
                    turn=list(turn_of(task)[:2]),
                    task_ids=[each.id for each in alike],
                    merits=merits if victims is None else {BY_EVICTION: [-1, -len(victims)]},
                    reason=self._obstacle(task) or "",
                )
            )
        return bids

    def _candidates(self, tasks: list[Task] | None = None) -> Iterator[_Candidate]:
        """For each of these, or else the first of each kind."""
        placement = self._placement
        open_ids = {device.id for device in self.devices.values() if device.view.is_lent}
        if not open_ids:
            return
        for task in self._backlog.heads(open_ids) if tasks is None else tasks:
            among = [device for device in placement.candidates(task) if device.id in open_ids]
            merits = placement.merits(task, among, self._backlog.pinned_to)
            to_swap = victims = None
            if not merits and not self._waits_for_unpinning(task, among):
                to_swap = placement.swap_victims(task, among)
                victims = placement.victims(task, among) if to_swap is None else to_swap
            yield _Candidate(task, merits, victims, to_swap is not None)
            if victims is not None:
                return  # nobody behind it may take their room
            if (
                not merits
                and placement.now_ns - self._overtaken_since_ns.setdefault(task, placement.now_ns) > PATIENCE_NS
            ):
                would_fit = (each for each in among if placement.obstacle(task, each, self.placed_tasks) is None)
                if kept := next(would_fit, None):
                    open_ids.remove(kept.id)

    def _start(self, task: Task, device: Device) -> Start:
        self._unfile(task)
        task.run = Run(device, min(set(range(1, SLOTS + 1)) - {other.placed.owner for other in device.tasks}))
        task.run.swaps = device.swaps and task.is_swappable
        device.tasks.append(task)
        if device.is_gpu and device.view.unused is not Unused.YES:
            earliest_ns = self._placement.now_ns - (STARTS_AT_ONCE - 1) * self._start_interval_ns
            device.start_debt_until_ns = max(device.start_debt_until_ns, earliest_ns) + self._start_interval_ns
        return Start(task)


def _clear_the_gpu(task: Task, now_ns: int) -> list[Command]:
    reason = "its trainer ended, and the next may need more"
    if task.can_swap_now or (task.is_swapped and now_ns < task.placed.waits_for_a_trainer_until_ns):
        return [*swapping.swap_out(task, reason)]
    return _send_away(task, Leaving(Cause.EVICTION, f"evicted: {reason}"))


def _make_way(task: Task, for_task: Task, *, by_swapping: bool) -> list[Command]:
    if by_swapping:
        return [*swapping.swap_out(task, f"it is the turn of task {for_task.id}")]
    return _send_away(task, Leaving(Cause.EVICTION, f"evicted: preempted by task {for_task.id}"))


def _send_away(task: Task, leaving: Leaving) -> list[Command]:
    """The first cause stands, unless a cancel follows. Haste only ever grows."""
    run, earlier = task.placed, task.placed.leaving
    kept = leaving if earlier is None or leaving.cause is Cause.CANCEL else earlier
    haste = max(leaving.haste, earlier.haste if earlier else Haste.GRACE)
    run.leaving = Leaving(kept.cause, kept.reason, haste, kept.short_of)
    return [End(task, haste)] if earlier is None or haste > earlier.haste else []
