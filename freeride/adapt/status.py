"""What `freeride status` says of a job's links and schedule."""

import time
from typing import Any

from freeride.adapt.policy import Picture, Plan
from freeride.hooks import status
from freeride.schedule.model import peak_in_flight

PUBLISH_EVERY_S = 1.0


def describe(seen: Picture, plan: Plan | None) -> dict[str, Any]:
    slow_links, slow_stages = seen.slow_links, seen.slow_stages
    links: list[dict[str, Any]] = [
        {"stages": [link, link + 1], "ranks": list(ranks), "delay_ms": round(delay_ms, 1), "slow": link in slow_links}
        for link, (delay_ms, ranks) in enumerate(zip(seen.delays_ms, seen.link_ranks, strict=True))
    ]
    remarks = [
        "slow link, rank {} to {}: {:.0f} ms".format(*link["ranks"], link["delay_ms"]) for link in links if link["slow"]
    ]
    remarks += [f"slow stage {stage}" for stage in slow_stages] + ["schedule adapted"] * (plan is not None)
    schedule = {
        "adapted": plan is not None,
        "in_flight": plan and peak_in_flight(plan.schedule),
        "predicted_ms": plan and round(plan.predicted_ms, 1),
        "slow_stages": slow_stages,
    }
    return {"links": links, "schedule": schedule, "remark": "; ".join(remarks) or None}


class StatusPublisher:
    def __init__(self, device: str) -> None:
        self._device = device
        self._published_s = 0.0
        self.facts: dict[str, Any] = {"links": None, "schedule": None, "remark": None}

    def post(self, facts: dict[str, Any]) -> None:
        is_news, self.facts = facts["remark"] != self.facts["remark"], facts
        if is_news or time.monotonic() > self._published_s + PUBLISH_EVERY_S:
            self._published_s = time.monotonic()
            status.publish(self._device, **facts)

    def withdraw(self, failure: str | None) -> None:
        self._published_s = 0.0
        self.post({"links": None, "schedule": None, "remark": failure and f"not adapting: {failure}"})
