"""What `freeride status` says of a job's links and schedule."""

import time
from typing import Any

from freeride.adapt.monitor import LEAST_SLOW_MS, Direction, Link
from freeride.adapt.observation import Observation
from freeride.adapt.policy import Plan
from freeride.hooks import status
from freeride.schedule.model import peak_in_flight

PUBLISH_EVERY_S = 1.0
MOST_LINKS_NAMED = 8


def describe(seen: Observation, plan: Plan | None) -> dict[str, Any]:
    slow_links, slow_stages = seen.slow_links, seen.slow_stages
    links, remarks = [], []
    for stage, replicas in enumerate(seen.replica_links):
        link = max(replicas, key=lambda replica: replica.latency_ms)
        links.append(
            {
                "stages": [stage, stage + 1],
                "ranks": [link.upstream, link.downstream],
                "delay_ms": round(link.latency_ms, 1),
                "slow": link in slow_links,
                "delegated": plan is not None and link.upstream in plan.delegated,
            }
        )
        if link in slow_links:
            remarks.append(f"slow link, {_name(link)}: {_speed(link.forward)}, and back {_speed(link.backward)}")
    remarks += [f"slow stage {stage}" for stage in slow_stages]
    if plan:
        remarks += ["schedule adapted", _delegation(seen.links, plan)]
    schedule = {
        "adapted": plan is not None,
        "in_flight": peak_in_flight(plan.schedule) if plan else None,
        "predicted_ms": round(plan.predicted_ms, 1) if plan else None,
        "slow_stages": slow_stages,
    }
    return {"links": links, "schedule": schedule, "remark": "; ".join(remarks) or None}


def _name(link: Link) -> str:
    return f"rank {link.upstream} to {link.downstream}"


def _speed(direction: Direction) -> str:
    text = f"{direction.latency_ms:.0f} ms"
    if direction.message_bytes and direction.transfer_ms > max(LEAST_SLOW_MS, direction.delay_ms):
        text += f" ({8 * direction.message_bytes / direction.transfer_ms / 1000:,.0f} Mbit/s)"
    return text


def _delegation(links: list[Link], plan: Plan) -> str:
    names = [_name(link) for link in links if link.upstream in plan.delegated]
    if len(names) == len(links):
        return "every link is delegated"
    named = " and ".join(names) if len(names) <= MOST_LINKS_NAMED else f"{len(names)} links"
    return f"{named} delegated, the other links on the trainer's own transport"


class StatusPublisher:
    def __init__(self, device: str) -> None:
        self._device = device
        self._published_s = 0.0
        self.facts: dict[str, Any] = {"links": None, "schedule": None, "remark": None}

    def publish(self, facts: dict[str, Any]) -> None:
        is_news = facts["remark"] != self.facts["remark"]
        self.facts = facts
        if is_news or time.monotonic() > self._published_s + PUBLISH_EVERY_S:
            self._published_s = time.monotonic()
            status.publish(self._device, **facts)

    def withdraw(self, failure: str | None) -> None:
        self._published_s = 0.0
        self.publish({"links": None, "schedule": None, "remark": f"not adapting: {failure}" if failure else None})
