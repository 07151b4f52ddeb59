"""Which node starts which task. Agents bid with the devices that a task fits, and the most bubble time wins.

An award is only advice. What keeps a task from running twice is its lock in the store.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from freeride.bus.offers import BY_EVICTION, Bid, Offer


@dataclass
class _Award:
    node: str
    device: str
    confirmed_s: float


class Auction:
    def __init__(self) -> None:
        self._first_seen_s: dict[str, float] = {}
        self._awards: dict[str, _Award] = {}

    def hold(self, offers: Mapping[str, Offer], now_s: float, news_s: float) -> dict[str, list[str]]:
        """The tasks that each node is to start. Within `news_s` every node hears of a change, and bids anew."""
        by_kind: dict[str, list[tuple[str, Bid]]] = {}
        for node, offer in offers.items():
            for bid in offer["bids"]:
                by_kind.setdefault(bid["kind"], []).append((node, bid))
        queues = [(_in_turn(bids), bids) for bids in by_kind.values()]
        self._first_seen_s = {each: self._first_seen_s.get(each, now_s) for ids, _ in queues for each in ids}
        placed = {task["id"]: node for node, offer in offers.items() for task in offer["tasks"]}
        pending = self._renew(offers, placed, now_s, news_s)
        taken = {(award.node, award.device) for award in pending.values()}

        for task_ids, bids in sorted(queues, key=lambda queue: min(bid["turn"] for _, bid in queue[1])):
            open_ids = [each for each in task_ids if each not in self._awards and each not in placed]
            # A task waits until every node has had time to bid for it.
            open_ids = [each for each in open_ids if now_s - self._first_seen_s[each] >= news_s]
            if not open_ids:
                continue
            for node, device, bid in _best_devices_first(bids):
                if (node, device) in taken:
                    continue
                if task_id := next(filter(set(bid["task_ids"]).__contains__, open_ids), None):
                    self._awards[task_id] = pending[task_id] = _Award(node, device, now_s)
                    taken.add((node, device))
                    open_ids.remove(task_id)
                if not open_ids:
                    break

        won: dict[str, list[str]] = {}
        for task_id, award in pending.items():
            won.setdefault(award.node, []).append(task_id)
        return won

    def _renew(
        self, offers: Mapping[str, Offer], placed: Mapping[str, str], now_s: float, news_s: float
    ) -> dict[str, _Award]:
        """Returns the awards still to be taken up. The rest stay a while, as other nodes still bid for them."""
        pending = {}
        for task_id, award in list(self._awards.items()):
            bids = offers[award.node]["bids"] if award.node in offers else []
            if task_id in placed:
                award.confirmed_s = now_s
            elif any(bid["merits"] and task_id in bid["task_ids"] for bid in bids):
                award.confirmed_s, pending[task_id] = now_s, award
            elif now_s - award.confirmed_s > news_s:
                del self._awards[task_id]
        return pending


def _best_devices_first(bids: list[tuple[str, Bid]]) -> list[tuple[str, str, Bid]]:
    """Each with its node and bid. Nobody is evicted while some device has room."""
    devices = [(node, device, bid) for node, bid in bids for device in bid["merits"]]
    with_room = [(node, device, bid) for node, device, bid in devices if device != BY_EVICTION]

    def merit(candidate: tuple[str, str, Bid]) -> list[float]:
        _, device, bid = candidate
        return bid["merits"][device]

    return sorted(with_room or devices, key=merit, reverse=True)


def _in_turn(bids: list[tuple[str, Bid]]) -> list[str]:
    """The ids of all these bids, in the order of the queue. Most nodes list the same ones."""
    task_ids: dict[str, None] = {}
    for listed in dict.fromkeys(tuple(bid["task_ids"]) for _, bid in sorted(bids, key=lambda each: each[1]["turn"])):
        task_ids |= dict.fromkeys(listed)
    return list(task_ids)
