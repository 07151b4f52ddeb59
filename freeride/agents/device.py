"""The agent of one device: it feeds that device's policies, and writes what they decide into the page."""

import asyncio
from time import monotonic_ns

from freeride.agents.ledger import Ledger
from freeride.agents.policy import lending
from freeride.agents.policy.budget import Budget
from freeride.agents.policy.model import Trainer
from freeride.agents.silences import Silences
from freeride.bus import native
from freeride.bus.page import Bubble, Page, Role
from freeride.system.devices import core_of
from freeride.system.paths import Paths

SUPPLY_WINDOW_NS = 10_000_000_000
USUAL_BUBBLE_SHARE = 0.2


class DeviceAgent:
    def __init__(
        self, paths: Paths, device: str, max_slowdown: float | None, lend_silent_ns: int | None = None
    ) -> None:
        self.id = device
        self.page = Page.create(paths.page(device))
        self.trainer = Trainer.ABSENT
        self.budget = Budget(max_slowdown) if max_slowdown else None
        self.ledger = Ledger(self.page)
        self.silences = Silences(self.page, lend_silent_ns)
        self.bubble_share = 0.0
        self.page.fields.lent_ppm = self.budget.lent_ppm if self.budget else 0
        self._policy = lending.Lending(is_core=core_of(device) is not None)
        self._timer: asyncio.TimerHandle | None = None
        # By owner, as last read.
        self._preemption_counts: dict[int, int] = {}
        self._used_ns: dict[int, int] = {}
        self._iteration_count = self._trainer_pid = self._bubble_total_ns = 0
        self._polled_ns = monotonic_ns()
        self._leaving: set[int] = set()
        self._is_unused = self._has_hooks = False
        self._free_epoch: int | None = None  # while the device is lent with no trainer
        self.is_cut_off = False  # no new trainer can find the page, so the device may be in use however it looks

    def on_bubble(self, bubble: Bubble) -> None:
        # Late news still teaches the forecasts, and the page refuses a grant for a bubble that is over.
        self._book_time()
        fields = self.page.fields
        self._handle(lending.BubbleSeen(*bubble[:3], monotonic_ns(), fields.erratic_after_ns, fields.transfer_ns))
        self.ledger.note_leases()

    def look_for_silence(self) -> None:
        if self.trainer is Trainer.LENDING and not self.is_cut_off and self.silences.look(monotonic_ns()):
            self._look_at_page()

    def add_task(self, owner: int, gated: bool, priority: int) -> None:
        self._preemption_counts[owner] = self._used_ns[owner] = 0
        self._handle(lending.TaskAdded(owner, gated, priority))
        self._look_at_page()

    def remove_task(self, owner: int) -> None:
        del self._preemption_counts[owner], self._used_ns[owner]
        self._leaving.discard(owner)
        self._handle(lending.TaskRemoved(owner))
        self._look_at_page()

    def let_leave(self, owner: int) -> None:
        """Sees to it that the task gets some time in which to save its work, with or without a trainer."""
        self._handle(lending.TaskLeaving(owner))
        if self.trainer is Trainer.ABSENT and core_of(self.id) is None:
            self._leaving.add(owner)  # only a lease lets GPU work through the gate
        elif not self.is_cut_off:
            self._release(owner, self.trainer is not Trainer.LENDING)
        self._look_at_page()

    def _release(self, owner: int, is_released: bool) -> None:
        if self.page.slot(owner).released != is_released:
            self.page.slot(owner).released = is_released
            self.page.ring(owner)

    def swap_out(self, owner: int) -> None:
        if not self.page.swap(owner, native.SWAP_NONE, native.SWAP_LEAVING):
            self.page.swap(owner, native.SWAP_RETURNING, native.SWAP_LEAVING)
        self._look_at_page()

    def swap_in(self, owner: int) -> None:
        self.page.swap(owner, native.SWAP_OUT, native.SWAP_RETURNING)
        self._look_at_page()

    def set_unused(self, is_unused: bool) -> None:
        self._is_unused = is_unused
        self._lend_if_free()

    def _lend_if_free(self) -> None:
        is_swapping = any(self.page.slot(owner).swap == native.SWAP_LEAVING for owner in self._used_ns)
        is_wanted = bool(self._leaving or is_swapping or (self._is_unused and self._used_ns))
        if not is_wanted or self.is_cut_off or self.trainer is not Trainer.ABSENT:
            self._stop_lending_it_free()
            return
        if self.page.epoch != self._free_epoch:
            self._stop_lending_it_free()  # a trainer has come, and may have gone again
            self._free_epoch = self.page.open_if_free()
            if self._free_epoch is None:
                return
            self._handle(lending.DeviceFreed())
        self.page.lend(self._free_epoch, monotonic_ns() + lending.FREE_LEASE_NS)

    def _stop_lending_it_free(self) -> None:
        if self._free_epoch is not None:
            self.page.close_if_free()
            self._free_epoch = None
            self.ledger.book_free_time()
            self._handle(lending.TrainerChanged(self.trainer is Trainer.LENDING))

    def poll(self, *, node_has_tasks: bool = False) -> None:
        """Catches up with the page, which also makes up for any lost message."""
        earlier_pid, self._trainer_pid = self._trainer_pid, self.page.fields.trainer_pid
        is_new_process = earlier_pid not in (0, self._trainer_pid)
        self.silences.find_programs()
        trainer = self._find_trainer(is_new_process)
        if self._free_epoch is not None:
            self.ledger.book_free_time()
        self.ledger.poll(monotonic_ns(), node_has_tasks)
        if trainer is not self.trainer:
            if self.trainer is Trainer.LENDING:
                self.ledger.forget_the_trainer()
            if self.trainer is Trainer.ABSENT:
                self.bubble_share = USUAL_BUBBLE_SHARE  # or all queued tasks would go to the stage that waits first
            self.trainer = trainer
            self._stop_lending_it_free()
            self._handle(lending.TrainerChanged(trainer is Trainer.LENDING))
        for owner, seen in self._preemption_counts.items():
            if (count := self.page.slot(owner).preemption_count) != seen:
                self._preemption_counts[owner] = count
                preemptions = self.page.last_preemptions(owner, lending.RECENT_PREEMPTIONS)
                lengths_ns = (each.idle_ns - min(each.lease_end_ns, each.closed_ns) for each in preemptions)
                self._handle(lending.PreemptionsMeasured(owner, tuple(lengths_ns), bool(self.page.fields.shares_mps)))
        self._book_time()
        self._keep_to_the_budget(is_new_process)
        self._measure_supply()
        if trainer is Trainer.LENDING:
            self._look_at_page()

    def _find_trainer(self, is_new_process: bool) -> Trainer:
        is_held = self.page.is_claimed_by_another
        # In this order, since a trainer that detaches takes the second lock before it drops the first.
        lends, has_rival = is_held(Role.TRAINER), is_held(Role.RIVAL)
        had_hooks, self._has_hooks = self._has_hooks, lends
        if not lends and not has_rival and self.silences.has_programs:
            return Trainer.LENDING
        if not lends:
            return Trainer.DETACHED if has_rival or is_held(Role.FORMER) else Trainer.ABSENT
        if is_new_process and had_hooks and self.trainer is Trainer.LENDING and not is_held(Role.FORMER):
            return Trainer.ABSENT  # it was replaced between two looks
        return Trainer.SEVERAL if has_rival else Trainer.LENDING

    @property
    def is_guarded(self) -> bool:
        return bool(self.page.fields.is_guarded) if self._has_hooks else self.silences.has_programs

    def _book_time(self) -> None:
        if len(self._used_ns) < 2:
            return
        spent_ns = {}
        for owner, earlier_ns in self._used_ns.items():
            self._used_ns[owner] = self.page.slot(owner).used_ns
            spent_ns[owner] = self._used_ns[owner] - earlier_ns
        self._handle(lending.TimeUsed(spent_ns))

    def _keep_to_the_budget(self, is_new_process: bool) -> None:
        fields = self.page.fields
        first, self._iteration_count = self._iteration_count, fields.iteration_count
        if self.budget and is_new_process:
            self.budget.forget_iterations()
        elif self.budget and self._used_ns and not fields.paused:
            for iteration in self.page.iterations_between(first, self._iteration_count):
                self.budget.add(iteration)
            fields.lent_ppm = self.budget.lent_ppm

    def _measure_supply(self) -> None:
        now_ns, total_ns = monotonic_ns(), self.page.fields.bubble_total_ns
        kept = max(0.0, 1 - (now_ns - self._polled_ns) / SUPPLY_WINDOW_NS)
        self.bubble_share = min(1.0, self.bubble_share * kept + (total_ns - self._bubble_total_ns) / SUPPLY_WINDOW_NS)
        self._polled_ns, self._bubble_total_ns = now_ns, total_ns

    def _look_at_page(self) -> None:
        self._lend_if_free()
        if bubble := self.page.open_bubble():
            self.on_bubble(bubble)

    def _handle(self, event: lending.Event) -> None:
        page = self.page
        for command in self._policy.handle(event):
            match command:
                case lending.SetRunQueue(owners):
                    page.fields.run_queue = sum(
                        owner << place * native.OWNER_BITS for place, owner in enumerate(owners)
                    )
                    if (word := page.fields.word) & 0xFFFFFFFF not in owners:
                        page.revoke(word)
                case lending.SetSafetyMargin(owner, margin_ns):
                    page.slot(owner).margin_ns = margin_ns
                case lending.SetLongest(forecast_ns):
                    page.fields.longest_ns = forecast_ns
                case lending.SetUsual(forecast_ns):
                    page.fields.usual_ns = forecast_ns
                case lending.Grant(epoch, until_ns):
                    page.lend(epoch, until_ns)
                case lending.LookAgain(at_ns):
                    if self._timer:
                        self._timer.cancel()
                    delay_s = max(0, at_ns - monotonic_ns()) / 1e9 + 0.001  # the loop's clock counts whole ms
                    self._timer = asyncio.get_running_loop().call_later(delay_s, self._look_at_page)
