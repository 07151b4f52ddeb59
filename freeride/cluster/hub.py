"""The one Ray actor, on the head. It holds only what the nodes last told it, so a new one knows all within a round."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import TypedDict

from freeride.bus.offers import Offer
from freeride.cluster.auction import Auction

# Its methods and what they carry are a protocol, so a change to them needs a new name.
NAME = "hub-1"
SHORTEST_ROUND_S = 0.5
# Rounds grow longer with the cluster, since one actor answers every node.
REPORTS_PER_S = 200
SILENCE_S = 10.0
NEWS_KEPT = 2000


class Queue(TypedDict):
    path: str
    identity: str


class Reply(TypedDict):
    queue: Queue  # the cluster's; a node with another is not admitted
    name: str
    awards: list[str]
    changed_ids: list[str]
    round_s: float
    valid_s: float


class Overview(TypedDict):
    queue: Queue | None
    nodes: dict[str, Offer]  # without their bids
    reasons: dict[str, str]  # why the tasks at the front of the queue wait


class Hub:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._auction = Auction()
        self._queue: Queue | None = None
        self._names: dict[str, str] = {}  # by agent_id
        self._offers: dict[str, Offer] = {}
        self._heard_s: dict[str, float] = {}
        self._won: dict[str, list[str]] = {}
        self._next_auction_s = 0.0
        self._news: deque[tuple[float, str]] = deque(maxlen=NEWS_KEPT)

    @property
    def _round_s(self) -> float:
        return max(SHORTEST_ROUND_S, len(self._offers) / REPORTS_PER_S)

    @property
    def _silence_s(self) -> float:
        return SILENCE_S + 2 * self._round_s

    def report(self, agent_id: str, host: str, queue: Queue, offer: Offer) -> Reply:
        now_s = self._clock()
        if is_due := now_s >= self._next_auction_s:
            self._drop_the_silent(now_s)
        if self._queue is None or not self._offers:
            self._queue = queue
        name, changed_ids = host, []
        if queue["identity"] == self._queue["identity"]:
            name = self._names[agent_id] = self._names.get(agent_id) or self._free_name(host)
            since_s = self._heard_s.get(name, now_s)
            changed_ids = [each for _, each in itertools.takewhile(lambda news: news[0] >= since_s, self._news)]
            self._offers[name], self._heard_s[name] = offer, now_s
        if is_due:
            self._won = self._auction.hold(self._offers, now_s, news_s=3 * self._round_s)
            self._next_auction_s = self._clock() + self._round_s / 2
        return Reply(
            queue=self._queue,
            name=name,
            awards=self._won.get(name, []),
            changed_ids=changed_ids,
            round_s=self._round_s,
            valid_s=self._silence_s,
        )

    def leave(self, agent_id: str) -> None:
        if name := self._names.pop(agent_id, None):
            del self._offers[name], self._heard_s[name]

    def announce(self, task_ids: list[str]) -> None:
        """These have changed in the store, which a network file system may hide from the agents for a minute."""
        self._news.extendleft((self._clock(), task_id) for task_id in task_ids)

    def overview(self) -> Overview:
        self._drop_the_silent(self._clock())
        bids = [bid for offer in self._offers.values() for bid in offer["bids"]]
        # Of the bids for one kind of task, one from a node with room explains the wait best, so those come last.
        by_kind = {bid["kind"]: bid for bid in sorted(bids, key=lambda bid: bool(bid["merits"]))}
        reasons = {task_id: bid["reason"] for bid in by_kind.values() for task_id in bid["task_ids"]}
        reasons |= {task_id: f"about to start on {name}" for name, won in self._won.items() for task_id in won}
        nodes = {name: offer | {"bids": []} for name, offer in sorted(self._offers.items())}
        return Overview(queue=self._queue, nodes=nodes, reasons=reasons)

    def _free_name(self, host: str) -> str:
        names = itertools.chain([host], (f"{host}#{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in self._offers)

    def _drop_the_silent(self, now_s: float) -> None:
        for agent_id, name in list(self._names.items()):
            if now_s - self._heard_s[name] > self._silence_s:
                self.leave(agent_id)
