"""A device's entry in `status`."""

from typing import Any

from freeride.agents.node import Node
from freeride.agents.policy.model import Device, Trainer
from freeride.bus import trainer_status
from freeride.bus.iterations import PPM


def describe(node: Node, device: Device) -> dict[str, Any]:
    agent, watch = node.agents[device.id], node.watches.get(device.id)
    fields, budget = agent.page.fields, agent.budget
    estimate = budget.estimate if budget else None
    low, high = estimate.bounds() if estimate else (None, None)
    has_iterations = bool(fields.marks_iterations) or agent.silences.has_programs
    if budget is None:
        verdict = "no budget: --max-slowdown is off"
    elif not has_iterations:
        verdict = "no budget: no iterations are marked (see freeride.step)"
    else:
        verdict = budget.verdict()
    knows_memory = watch is not None and watch.trainer_memory.is_learned
    has_trainer = device.view.trainer in (Trainer.LENDING, Trainer.SEVERAL)
    described = trainer_status.read(node.paths, device.id)
    described["remark"] = "; ".join(filter(None, (device.view.obstacle, described["remark"]))) or None
    return described | {
        "id": device.id,
        "trainer": has_trainer,
        "bubbles": fields.bubble_count,
        "bubble_s": fields.bubble_total_ns / 1e9,
        "budget": verdict,
        "max_slowdown": budget.max_slowdown if budget and has_iterations else None,
        "slowdown": estimate.slowdown if estimate else None,
        "slowdown_low": low,
        "slowdown_high": high,
        "lent_share": budget.lent_ppm / PPM if budget and has_iterations else 1.0,
        "trainer_peak_bytes": watch.trainer_memory.peak_bytes if watch and knows_memory else None,
        "room_bytes": max(0, watch.room_bytes) if watch and knows_memory else None,
        "sharing": node.sharing.describe(agent),
        "guarded": has_trainer and agent.is_guarded,
    }
