"""The timelines in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from freeride.store.history_reader import Device, Run

TRAINER, SIDE_WORK = 1, 2


def _events(run: Run, device: Device) -> Iterator[dict[str, Any]]:
    def span(track: int, category: str, name: str, start_us: int, length_us: int) -> dict[str, Any]:
        return {"ph": "X", "tid": track, "cat": category, "name": name, "ts": start_us, "dur": length_us}

    yield {"ph": "M", "tid": 0, "name": "process_name", "args": {"name": f"{run.node}, {device.label}"}}
    for track, name in ((TRAINER, "trainer"), (SIDE_WORK, "side work")):
        yield {"ph": "M", "tid": track, "name": "thread_name", "args": {"name": name}}
    end_us = 0
    for bubble in device.bubbles:
        # Rounding must not make two spans overlap, or a viewer drops one.
        if bubble.open_us > (start_us := max(end_us, bubble.open_us - bubble.busy_before_us)):
            yield span(TRAINER, "training", "training", start_us, bubble.open_us - start_us)
        yield span(TRAINER, "bubble", "bubble", bubble.open_us, bubble.length_us)
        end_us = bubble.open_us + bubble.length_us
        for number, start_us, length_us in bubble.leases():
            name = device.task_name(number).encode(errors="replace").decode()
            yield span(SIDE_WORK, "side work", name, start_us, length_us)


def render(runs: Sequence[Run]) -> str:
    lanes = [(run, device) for run in runs for device in run.devices if device.bubbles]
    events = [
        # Perfetto takes a thread's id to be unique over all processes.
        event | {"pid": pid, "tid": pid + event["tid"]}
        for pid, lane in zip(count(10, 10), lanes)
        for event in _events(*lane)
    ]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events})
