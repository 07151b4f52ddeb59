"""The agent of one device: it feeds the lending policy, and writes what that decides into the page."""

import asyncio
from time import monotonic_ns

from freeride.agents import lending
from freeride.agents.scheduler import Trainer
from freeride.bus.devices import core_of
from freeride.bus.messages import BubbleOpened
from freeride.bus.native import NOBODY
from freeride.bus.page import Page, Role
from freeride.bus.paths import Paths

# The page has room for several tasks; the scheduler places one.
OWNER = 1


class DeviceAgent:
    def __init__(self, paths: Paths, device: str) -> None:
        self.id = device
        self.page = Page.create(paths.page(device))
        self.trainer = Trainer.ABSENT
        self._policy = lending.Lending(is_core=core_of(device) is not None)
        self._timer: asyncio.TimerHandle | None = None
        self._drain_count = 0

    def on_bubble(self, event: BubbleOpened) -> None:
        # Late news still teaches the forecasts, and the page refuses a grant for a bubble that is over.
        self._handle(lending.BubbleSeen(event.epoch, event.open_ns, event.forecast_ns, monotonic_ns()))

    def set_task(self, owner: int, gated: bool = False) -> None:
        self._handle(lending.TaskChanged(owner, gated))
        self._look_at_page()

    def poll(self) -> None:
        """Catches up with the page, which also makes up for any lost message."""
        trainer = self._find_trainer()
        if trainer is not self.trainer:
            self.trainer = trainer
            self._handle(lending.TrainerChanged(trainer is Trainer.LENDING))
        if (count := self.page.slot(OWNER).drain_count) != self._drain_count:
            self._drain_count = count
            drains = self.page.last_drains(OWNER, lending.RECENT_DRAINS)
            lengths_ns = (drain.idle_ns - min(drain.lease_end_ns, drain.closed_ns) for drain in drains)
            self._handle(lending.DrainsMeasured(tuple(lengths_ns)))
        if trainer is Trainer.LENDING:
            self._look_at_page()

    def _find_trainer(self) -> Trainer:
        if not self.page.is_claimed_by_another(Role.TRAINER):
            return Trainer.ABSENT
        return Trainer.SEVERAL if self.page.is_claimed_by_another(Role.RIVAL) else Trainer.LENDING

    def _look_at_page(self) -> None:
        if bubble := self.page.open_bubble():
            self._handle(lending.BubbleSeen(bubble.epoch, bubble.open_ns, bubble.forecast_ns, monotonic_ns()))

    def _handle(self, event: lending.Event) -> None:
        page = self.page
        for command in self._policy.handle(event):
            match command:
                case lending.SetHeir(owner):
                    page.fields.heir = owner
                    if (word := page.fields.word) & 0xFFFFFFFF not in (owner, NOBODY):
                        page.revoke(word)
                case lending.SetLead(owner, lead_ns):
                    page.slot(owner).lead_ns = lead_ns
                case lending.SetLongest(forecast_ns):
                    page.fields.longest_ns = forecast_ns
                case lending.Grant(epoch, owner, until_ns):
                    page.grant(epoch, owner, until_ns)
                case lending.LookAgain(at_ns):
                    if self._timer:
                        self._timer.cancel()
                    delay_s = max(0, at_ns - monotonic_ns()) / 1e9 + 0.001  # the loop's clock counts whole ms
                    self._timer = asyncio.get_running_loop().call_later(delay_s, self._look_at_page)
