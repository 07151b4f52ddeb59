"""The agent of one device: it feeds that device's policies, and writes what they decide into the page."""

import asyncio
from time import monotonic_ns

from freeride.agents.ledger import Ledger
from freeride.agents.policy import lending
from freeride.agents.policy.budget import Budget
from freeride.agents.policy.model import Trainer
from freeride.bus import native
from freeride.bus.page import Bubble, Page, Role
from freeride.system.devices import core_of
from freeride.system.paths import Paths

SUPPLY_WINDOW_NS = 10_000_000_000
USUAL_BUBBLE_SHARE = 0.2
FREE_DEVICE_LEASE_NS = 600_000_000_000


class DeviceAgent:
    def __init__(self, paths: Paths, device: str, max_slowdown: float | None) -> None:
        self.id = device
        self.page = Page.create(paths.page(device))
        self.trainer = Trainer.ABSENT
        self.budget = Budget(max_slowdown) if max_slowdown else None
        self.ledger = Ledger(self.page)
        self.bubble_share = 0.0
        self.page.fields.lent_ppm = self.budget.lent_ppm if self.budget else 0
        self._policy = lending.Lending(is_core=core_of(device) is not None)
        self._timer: asyncio.TimerHandle | None = None
        # By owner, as last read.
        self._preemption_counts: dict[int, int] = {}
        self._granted_ns: dict[int, int] = {}
        self._iteration_count = self._trainer_pid = self._bubble_total_ns = 0
        self._polled_ns = monotonic_ns()
        self._stands_in = False
        self.is_cut_off = False  # no new trainer can find the page, so the device may be in use however it looks

    def on_bubble(self, bubble: Bubble) -> None:
        # Late news still teaches the forecasts, and the page refuses a grant for a bubble that is over.
        self._book_time()
        fields = self.page.fields
        self._handle(lending.BubbleSeen(*bubble[:3], monotonic_ns(), fields.erratic_after_ns, fields.transfer_ns))
        self.ledger.note_leases()

    def add_task(self, owner: int, gated: bool, priority: int) -> None:
        self._preemption_counts[owner] = self._granted_ns[owner] = 0
        self._handle(lending.TaskAdded(owner, gated, priority))
        self._look_at_page()

    def remove_task(self, owner: int) -> None:
        del self._preemption_counts[owner], self._granted_ns[owner]
        self._handle(lending.TaskRemoved(owner))
        if not self._granted_ns:
            self._stand_down()
        self._look_at_page()

    def let_leave(self, owner: int) -> None:
        """Sees to it that the task gets some time in which to save its work, with or without a trainer."""
        self._handle(lending.TaskLeaving(owner))
        if self.is_cut_off:
            self._stand_down()
        elif self.trainer is Trainer.ABSENT and core_of(self.id) is None:
            self._stand_in()
        elif (self.trainer is not Trainer.LENDING) != self.page.slot(owner).released:
            self.page.slot(owner).released = self.trainer is not Trainer.LENDING
            self.page.ring(owner)
        self._look_at_page()

    def _stand_in(self) -> None:
        """Only an open bubble lets GPU work through the gate, so the agent offers the free GPU itself."""
        if not self._stands_in and self.page.claim(Role.TRAINER):
            self._stands_in = True
            self.page.start_afresh()
            self.page.fields.takes_turns = 0
            self._handle(lending.TrainerChanged(lends=True))
            self.page.open(self.page.epoch, FREE_DEVICE_LEASE_NS)
            self.page.announce()
            self.ledger.break_off()

    def _stand_down(self) -> None:
        if self._stands_in:
            self._stands_in = False
            self.page.close()
            self._handle(lending.TrainerChanged(lends=False))
            self.page.give_up(Role.TRAINER)

    def poll(self, *, node_has_tasks: bool = False) -> None:
        """Catches up with the page, which also makes up for any lost message."""
        earlier_pid, self._trainer_pid = self._trainer_pid, self.page.fields.trainer_pid
        is_new_process = earlier_pid not in (0, self._trainer_pid)
        trainer = self._find_trainer(is_new_process)
        self.ledger.poll(monotonic_ns(), node_has_tasks)
        if trainer is not self.trainer:
            if self.trainer is Trainer.LENDING:
                self.ledger.forget_the_trainer()
            self._stand_down()
            if self.trainer is Trainer.ABSENT:
                self.bubble_share = USUAL_BUBBLE_SHARE  # or all queued tasks would go to the stage that waits first
            self.trainer = trainer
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
        if trainer is Trainer.LENDING or self._stands_in:
            self._look_at_page()

    def _find_trainer(self, is_new_process: bool) -> Trainer:
        is_held = self.page.is_claimed_by_another
        # In this order, since a trainer that detaches takes the second lock before it drops the first.
        lends, has_rival = is_held(Role.TRAINER), is_held(Role.RIVAL)
        if not lends:
            return Trainer.DETACHED if has_rival or is_held(Role.FORMER) else Trainer.ABSENT
        if is_new_process and self.trainer is Trainer.LENDING and not is_held(Role.FORMER):
            return Trainer.ABSENT  # it was replaced between two looks
        return Trainer.SEVERAL if has_rival else Trainer.LENDING

    def _book_time(self) -> None:
        if len(self._granted_ns) < 2:
            return
        spent_ns = {}
        for owner, earlier_ns in self._granted_ns.items():
            slot = self.page.slot(owner)
            self._granted_ns[owner] = granted_ns = slot.granted_ns
            spent_ns[owner] = 0 if slot.host == native.HOST_FREE else granted_ns - earlier_ns
        self._handle(lending.TimeUsed(spent_ns))

    def _keep_to_the_budget(self, is_new_process: bool) -> None:
        fields = self.page.fields
        first, self._iteration_count = self._iteration_count, fields.iteration_count
        if self.budget and is_new_process:
            self.budget.forget_iterations()
        elif self.budget and self._granted_ns and not fields.paused:
            for iteration in self.page.iterations_between(first, self._iteration_count):
                self.budget.add(iteration)
            fields.lent_ppm = self.budget.lent_ppm

    def _measure_supply(self) -> None:
        now_ns, total_ns = monotonic_ns(), self.page.fields.bubble_total_ns
        kept = max(0.0, 1 - (now_ns - self._polled_ns) / SUPPLY_WINDOW_NS)
        self.bubble_share = min(1.0, self.bubble_share * kept + (total_ns - self._bubble_total_ns) / SUPPLY_WINDOW_NS)
        self._polled_ns, self._bubble_total_ns = now_ns, total_ns

    def _look_at_page(self) -> None:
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
