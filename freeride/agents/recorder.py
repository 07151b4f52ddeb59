"""Gathers the node's counts for the history, for `freeride top` and for the metrics."""

import asyncio
import logging
import os
import secrets
import time
from collections import Counter
from typing import Any

from freeride.agents.node import Node
from freeride.agents.policy.model import Trainer
from freeride.bus import trainer_status
from freeride.store import history_writer
from freeride.system import devices

LOOK_EVERY_S = 1.0
SAVE_EVERY_S = 10.0

log = logging.getLogger("freeride")


class Recorder:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._writer = history_writer.Writer(node.paths.state)
        self._header = {
            "id": f"{int(time.time()):010d}-{secrets.token_hex(6)}",
            "node": os.uname().nodename,
            "started_ns": time.time_ns(),
            "clock_offset_ns": time.time_ns() - time.monotonic_ns(),
        }
        # What was last known of each trainer, which outlasts it.
        self._facts: dict[str, dict[str, Any]] = {device: {} for device in node.agents}
        self._saved: list[dict[str, Any]] = []
        self._save_at_s = 0.0
        # Replaced whole and never changed, so any thread may read them.
        self.run = self._describe()
        self.tasks_by_state: Counter[str] = Counter()
        self.counts_tasks = False

    async def keep_recording(self) -> None:
        try:
            while True:
                await self._look()
                await asyncio.sleep(LOOK_EVERY_S)
        except Exception:  # the tasks and their limits matter more than the counts
            log.exception("nothing more is recorded")

    def close(self) -> None:
        for device, agent in self._node.agents.items():
            agent.ledger.poll(time.monotonic_ns(), node_has_tasks=False)
            if not self._facts[device]:  # its trainer may have come and gone between two looks
                self._learn(device, {})
        self.run = self._describe()
        self._save()
        self._writer.close()

    async def _look(self) -> None:
        node = self._node
        trained = [device for device, agent in node.agents.items() if agent.trainer is not Trainer.ABSENT]
        for device, (now_ns, energy_mj, told) in (await asyncio.to_thread(self._read, trained)).items():
            node.agents[device].ledger.book_energy(now_ns, energy_mj)
            self._learn(device, told)
        earlier, self.run = self.run, self._describe()
        if self.counts_tasks:
            self.tasks_by_state = Counter(task.record.state.value for task in node.scheduler.tasks.values())
        if self.run["devices"] != earlier["devices"]:
            await asyncio.to_thread(history_writer.write_live, node.paths, self.run)
        if time.monotonic() >= self._save_at_s:
            self._save()

    def _read(self, trained: list[str]) -> dict[str, tuple[int, int | None, dict[str, Any]]]:
        """On another thread: NVML can take long."""
        found = {}
        for device in trained:
            told, energy_mj = trainer_status.read(self._node.paths, device, trainer_status.RECORDED), None
            if devices.core_of(device) is None:
                told["name"] = self._facts[device].get("name") or devices.gpu_name(device)
                energy_mj = devices.gpu_energy_mj(device)
            found[device] = time.monotonic_ns(), energy_mj, told
        return found

    def _learn(self, device: str, told: dict[str, Any]) -> None:
        facts, host_room_bytes = self._facts[device], max(0, self._node.scheduler.host_room_bytes)
        facts |= {name: value for name, value in told.items() if value is not None}
        facts["host_room_bytes"] = min(host_room_bytes, facts.get("host_room_bytes", host_room_bytes))
        if (watch := self._node.watches.get(device)) and watch.trainer_memory.is_learned:
            facts["room_bytes"], facts["trainer_peak_bytes"] = max(0, watch.room_bytes), watch.trainer_memory.peak_bytes
            if watch.loans and watch.loans.lendable_bytes:
                facts["long_wait_room_bytes"] = max(0, watch.room_bytes + watch.loans.lendable_bytes)

    def _describe(self) -> dict[str, Any]:
        described = [
            self._facts[device] | agent.ledger.describe() | {"id": device, "lends": agent.trainer is Trainer.LENDING}
            for device, agent in self._node.agents.items()
        ]
        return self._header | {"updated_ns": time.time_ns(), "devices": described}

    def _save(self) -> None:
        used = [device for device in self.run["devices"] if device["totals"] or device.get("unhooked")]
        if used != self._saved or self._writer.has_failed:
            self._saved, self._save_at_s = used, time.monotonic() + SAVE_EVERY_S
            timelines = {device["id"]: self._node.agents[device["id"]].ledger.timeline() for device in used}
            self._writer.save(self.run | {"devices": used, "timelines": timelines})
