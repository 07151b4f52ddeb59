"""Real schedulers and a real hub on virtual time, with no processes, Ray or store."""

import pickle
import time
from collections.abc import Sequence

from freeride.agents.policy import events, scheduler
from freeride.agents.policy.model import Device, DeviceView, Trainer
from freeride.bus.offers import Capacity, Offer
from freeride.cluster.hub import Hub, Queue
from freeride.store.records import Needs, Record, State

G = 2**30
_QUEUE = Queue(path="/shared", identity="simulated")


class SimulatedNode:
    def __init__(self, name: str, gpus: Sequence[tuple[float, int]]) -> None:
        """Each GPU is a bubble share and its room in bytes."""
        self.name = name
        self.views = {
            f"GPU-{name}-{number}": DeviceView(Trainer.LENDING, room_bytes, True, share)
            for number, (share, room_bytes) in enumerate(gpus)
        }
        self.scheduler = scheduler.Scheduler([Device(each) for each in self.views])
        self.observe(0.0)

    def observe(self, now_s: float) -> list[Record]:
        """Returns the tasks that it starts."""
        commands = self.scheduler.handle(events.Observed(int(now_s * 1e9), 500 * G, self.views))
        return [each.task.record.moved_to(State.STARTING) for each in commands if isinstance(each, events.Start)]

    def offer(self) -> Offer:
        tasks = [task.record.describe() for task in self.scheduler.placed_tasks]
        capacity = Capacity(host_bytes=500 * G, device_bytes=dict.fromkeys(self.views))
        return Offer(paused=False, capacity=capacity, devices=[], tasks=tasks, bids=self.scheduler.bids())


class SimulatedCluster:
    def __init__(self, nodes: list[SimulatedNode]) -> None:
        self.nodes, self.now_s = nodes, 0.0
        self.hub = Hub(lambda: self.now_s)
        self.round_s = 0.0
        self.hub_s: list[float] = []
        self.agent_s: list[float] = []
        self.offer_bytes = 0
        for _ in range(2):  # all join, and learn how long a round is
            self.round()

    def submit(self, records: list[Record]) -> None:
        loaded = events.Loaded([(record, Needs()) for record in records])
        for node in self.nodes:
            node.scheduler.handle(loaded)

    def round(self) -> None:
        """Every node reports once, at even intervals, and hears of the others' starts at the end."""
        started, gap_s = [], self.round_s / len(self.nodes)
        for node in self.nodes:
            self.now_s += gap_s
            began_s = time.process_time()
            sent = pickle.dumps(node.offer())
            sent_s = time.process_time()
            reply = self.hub.report(node.name, node.name, _QUEUE, pickle.loads(sent))
            answered_s = time.process_time()
            until_ns = int((self.now_s + reply["valid_s"]) * 1e9)
            node.scheduler.handle(events.Awarded(frozenset(reply["awards"]), until_ns))
            started += node.observe(self.now_s)
            self.hub_s.append(answered_s - sent_s)
            self.agent_s.append(sent_s - began_s + time.process_time() - answered_s)
            self.round_s, self.offer_bytes = reply["round_s"], max(self.offer_bytes, len(sent))
        self.submit(started)
