"""Adds up one device's training, bubbles and side work from its page. It does no I/O."""

import statistics
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from freeride.agents.policy.budget import Budget
from freeride.agents.policy.lending import UNMEASURED_GATE_MARGIN_NS
from freeride.bus import native
from freeride.bus.page import Bubble, Iteration, Page
from freeride.store.records import Record

BUBBLES_KEPT = 1000
TASKS_KEPT = 200
SLICES_KEPT = 240
FIRST_SLICE_NS = 1_000_000_000
WARM_UP_ITERATIONS = 2


class _SlowdownMeter(Budget):
    """The budget's comparison of lent iterations with control iterations, summed over the whole run."""

    def __init__(self, totals: Counter[str]) -> None:
        super().__init__(0.0)
        self._totals = totals

    def _judge(self, blocks: list[Any]) -> None:
        block = blocks[-1]
        self._totals.update(alone_ns=int(block.alone), extra_ns=int(block.extra), variance_ns2=int(block.variance))


@dataclass
class _Run:
    totals: Counter[str]
    number: int  # its task's, in the timeline
    steps: int  # a resumed run counts on from its checkpoint
    leased_ns: int = 0
    used_ns: int = 0
    metered_used_ns: int = 0


class _Lease(NamedTuple):
    run: _Run
    lent_ns: int
    used_ns: int  # the part in which the task had work


class Ledger:
    def __init__(self, page: Page) -> None:
        self.totals: Counter[str] = Counter()
        self._page = page
        self._meter = _SlowdownMeter(self.totals)
        self._warm_up: dict[str, int] = {}
        self._tasks: dict[str, tuple[int, str, Counter[str]]] = {}
        self._runs: dict[int, _Run] = {}
        self._bubbles: deque[tuple[int, ...]] = deque(maxlen=BUBBLES_KEPT)
        self._silences_ns: deque[int] = deque(maxlen=BUBBLES_KEPT)
        self._slices: dict[int, Counter[str]] = {}
        self._slice_ns = FIRST_SLICE_NS
        self._task_count = self._bubble_count = self._iteration_count = self._iterations_of_trainer = 0
        self._notes: list[tuple[int, list[_Lease]]] = []
        self._noted_count = self._void_epoch = self._trained_at_last_bubble_ns = 0
        self._through_ns = 0  # the last sign of training; 0 while there is none
        self._energy: tuple[int, int] | None = None
        self._node_has_tasks = False

    def begin_run(self, owner: int, record: Record) -> None:
        self._task_count += 1
        task = self._tasks.pop(record.id, None) or (self._task_count, record.request.name, Counter())
        self._tasks[record.id] = task
        self._runs[owner] = _Run(task[2], task[0], record.steps, metered_used_ns=task[2]["used_ns"])
        if len(self._tasks) > TASKS_KEPT:
            running = {run.number for run in self._runs.values()}
            del self._tasks[next(each for each, kept in self._tasks.items() if kept[0] not in running)]

    def end_run(self, owner: int) -> None:
        self.book_bubbles()
        self._book_steps()
        del self._runs[owner]

    def break_off(self) -> None:
        """The time until the next sign of training is none, and a bubble that is open now is no trainer's wait."""
        self._bubble_count = self._noted_count = self._page.fields.bubble_count
        self._void_epoch, self._notes = self._page.epoch, []
        self._through_ns, self._trained_at_last_bubble_ns = 0, self.totals["trained_ns"]

    def forget_the_trainer(self) -> None:
        self.break_off()
        self._meter.forget_iterations()
        self._iterations_of_trainer = 0

    def note_leases(self) -> None:
        """For the start of each bubble, so it leaves the sums for later.

        The supervisors count the time in leases. It is put down to the bubbles that closed since the last note.
        """
        if (end := self._page.fields.bubble_count) != self._noted_count:
            self._noted_count = end
            self._notes.append((end, self._take_leases()))
            if end - self._bubble_count >= native.BUBBLE_RING // 2:
                self._book_notes()

    def book_bubbles(self) -> None:
        self.note_leases()
        self._book_notes()

    def _book_notes(self) -> None:
        first, found = self._bubble_count, self._page.bubbles_since(self._bubble_count)
        if len(found) >= native.BUBBLE_RING - 1:
            self.break_off()  # the ring has dropped some, so this stretch is left out
        for end, leases in self._notes:
            closed, self._bubble_count = found[self._bubble_count - first : end - first], end
            bubbles = [each for each in closed if each.epoch != self._void_epoch and each.close_ns > each.open_ns]
            bubbles_ns = sum(each.close_ns - each.open_ns for each in bubbles)
            whole_ns = max(bubbles_ns, sum(lease.lent_ns for lease in leases))
            for bubble in bubbles:
                length_ns = bubble.close_ns - bubble.open_ns
                parts = [
                    _Lease(run, lent_ns * length_ns // whole_ns, used_ns * length_ns // whole_ns)
                    for run, lent_ns, used_ns in leases
                ]
                self._book(bubble, parts)
        self._notes = []

    def book_free_time(self) -> None:
        """The leases since the last note were of a device with no trainer."""
        for run, lent_ns, used_ns in self._take_leases():
            for sums in (self.totals, run.totals):
                sums.update(free_lent_ns=lent_ns, free_used_ns=used_ns)

    def _take_leases(self) -> list[_Lease]:
        leases = []
        for owner, run in self._runs.items():
            slot = self._page.slot(owner)
            if lent_ns := slot.leased_ns - run.leased_ns:
                # A supervisor books time used a little late, so what does not fit is left for the next lease.
                used_ns = min(lent_ns, slot.used_ns - run.used_ns)
                leases.append(_Lease(run, lent_ns, used_ns))
                run.leased_ns += lent_ns
                run.used_ns += used_ns
        return leases

    def _book(self, bubble: Bubble, leases: list[_Lease]) -> None:
        length_ns, totals, drawn = bubble.close_ns - bubble.open_ns, self.totals, []
        self._through_ns = self._through_ns or bubble.open_ns
        part = self._train_until(bubble.close_ns)
        totals["bubbles"] += 1
        totals["usable_ns"] += max(0, length_ns - UNMEASURED_GATE_MARGIN_NS)
        if bubble.is_silence:
            totals.update(silences=1, silent_ns=length_ns)
            self._silences_ns.append(length_ns)
        for sums in (totals, part):
            sums["bubble_ns"] += length_ns
        for run, lent_ns, used_ns in leases:
            for sums in (totals, part, run.totals):
                sums.update(lent_ns=lent_ns, used_ns=used_ns)
            if used_ns:
                drawn += [run.number, used_ns // 1000]
        busy_ns = max(0, totals["trained_ns"] - self._trained_at_last_bubble_ns - length_ns)
        self._trained_at_last_bubble_ns = totals["trained_ns"]
        self._bubbles.append((bubble.open_ns // 1000, length_ns // 1000, busy_ns // 1000, *drawn))

    def _train_until(self, at_ns: int) -> Counter[str]:
        """Returns the slice of the run in which that lies."""
        spent_ns = max(0, at_ns - (self._through_ns or at_ns))
        self._through_ns = max(self._through_ns, at_ns)
        self.totals["trained_ns"] += spent_ns
        self.totals["shared_ns"] += spent_ns * self._node_has_tasks
        while (index := self.totals["trained_ns"] // self._slice_ns) >= SLICES_KEPT:
            finer, self._slices, self._slice_ns = self._slices, {}, 2 * self._slice_ns
            for earlier, part in finer.items():
                self._slices.setdefault(earlier // 2, Counter()).update(part)
        if index not in self._slices:
            self._slices[index] = Counter()
        self._slices[index]["trained_ns"] += spent_ns
        return self._slices[index]

    def poll(self, now_ns: int, node_has_tasks: bool) -> None:
        self.book_bubbles()
        self._book_steps()
        fields = self._page.fields
        first, self._iteration_count = self._iteration_count, fields.iteration_count
        if fields.paused:
            self.break_off()  # the hooks do nothing, so bubbles go unseen
        elif iterations := self._page.iterations_between(first, self._iteration_count):
            bubble = self._page.open_bubble()
            self._train_until(min(now_ns, bubble.open_ns) if bubble else now_ns)
            for iteration in iterations:
                self._book_iteration(iteration)
        self._node_has_tasks = node_has_tasks

    def _book_iteration(self, iteration: Iteration) -> None:
        self.totals["iterations"] += 1
        self._iterations_of_trainer += 1
        if self.totals["iterations"] == WARM_UP_ITERATIONS:
            self._warm_up = dict(self.totals)
            self._silences_ns.clear()
        # A task on any stage slows them all. With no budget, there are no controls to compare with.
        if self._node_has_tasks and self._page.fields.lent_ppm and self._iterations_of_trainer > WARM_UP_ITERATIONS:
            self._meter.add(iteration)

    def _book_steps(self) -> None:
        for owner, run in self._runs.items():
            if (new_steps := self._page.slot(owner).steps - run.steps) > 0:
                run.steps += new_steps
                run.totals["steps"] += new_steps
                self.totals["steps"] += new_steps

    def book_energy(self, now_ns: int, counter_mj: int | None) -> None:
        """The whole GPU's while it trains. Its tasks share that by the time that each has used."""
        earlier, self._energy = self._energy, (now_ns, counter_mj) if counter_mj and self._through_ns else None
        if earlier is None or self._energy is None or self._energy[1] < earlier[1]:
            return
        spent_ns, spent_mj = now_ns - earlier[0], self._energy[1] - earlier[1]
        self.totals.update(energy_mj=spent_mj, energy_ns=spent_ns)
        if not self._runs:
            self.totals.update(alone_energy_mj=spent_mj, alone_energy_ns=spent_ns)
        weights = [(run, 1 + run.totals["used_ns"] - run.metered_used_ns) for run in self._runs.values()]
        whole = sum(weight for _, weight in weights)
        for run, weight in weights:
            run.metered_used_ns = run.totals["used_ns"]
            run.totals.update(energy_mj=spent_mj * weight // whole, energy_ns=spent_ns * weight // whole)

    def describe(self) -> dict[str, Any]:
        tasks = [
            {"id": task_id, "number": number, "name": name, "totals": dict(totals)}
            for task_id, (number, name, totals) in self._tasks.items()
        ]
        described = {"totals": dict(self.totals), "warm_up": self._warm_up, "tasks": tasks}
        if lengths_ns := self._silences_ns:
            described["silences"] = {"median_ns": statistics.median_high(lengths_ns), "longest_ns": max(lengths_ns)}
        return described

    def timeline(self) -> dict[str, Any]:
        """A bubble is its start, its length, the training before it, then pairs of a task's number and time used."""
        slices = [[part["trained_ns"], part["bubble_ns"], part["used_ns"]] for part in self._slices.values()]
        return {"bubbles_us": list(self._bubbles), "slices_ns": slices}
