"""Prometheus metrics. A scrape reads the recorder's last look, on a thread of its own."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from freeride.agents.policy.budget import Estimate
from freeride.agents.recorder import Recorder
from freeride.errors import FreeRideError
from freeride.store.records import State

# Each is a name, its help, the key in a ledger's totals, and that key's unit in the metric's.
_DEVICE_COUNTERS = (
    ("training_seconds", "Time in which a trainer ran", "trained_ns", 1e-9),
    ("iterations", "The trainer's iterations", "iterations", 1),
    ("bubbles", "Waits that the trainer offered", "bubbles", 1),
    ("bubble_seconds", "Time in bubbles", "bubble_ns", 1e-9),
    ("lent_seconds", "Bubble time that side tasks held", "lent_ns", 1e-9),
    ("used_seconds", "Bubble time in which side tasks had work", "used_ns", 1e-9),
    ("untrained_used_seconds", "Time in which side tasks had work on the device with no trainer", "free_used_ns", 1e-9),
    ("side_steps", "Steps of all side tasks", "steps", 1),
)
_TASK_COUNTERS = (
    ("task_lent_seconds", "Bubble time that the task held", "lent_ns", 1e-9),
    ("task_used_seconds", "Bubble time in which the task had work", "used_ns", 1e-9),
    ("task_steps", "The task's steps", "steps", 1),
)
_DEVICE_GAUGES = (
    ("trainer", "1 while a trainer lends the device", "lends"),
    ("room_bytes", "GPU memory that side tasks may have", "room_bytes"),
    ("trainer_peak_bytes", "The trainer's peak GPU memory", "trainer_peak_bytes"),
)
# Each task is a series of its own, so only the newest on each device are given.
NEWEST_TASKS = 16


class _Collector:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def collect(self) -> Iterator[Metric]:
        devices, counts = self._recorder.run["devices"], self._recorder.tasks_by_state
        for name, meaning, key, unit in _DEVICE_COUNTERS:
            rows = [((each["id"],), each["totals"].get(key, 0) * unit) for each in devices]
            yield _family(CounterMetricFamily, name, meaning, ["device"], rows)
        rows = [((each["id"],), mj / 1e3) for each in devices if (mj := each["totals"].get("energy_mj"))]
        yield _family(CounterMetricFamily, "energy_joules", "The whole GPU's, while it trained", ["device"], rows)
        for name, meaning, key in _DEVICE_GAUGES:
            rows = [((each["id"],), each[key]) for each in devices if key in each]
            yield _family(GaugeMetricFamily, name, meaning, ["device"], rows)
        slowdowns = [((each["id"], bound), value) for each in devices for bound, value in _slowdown(each["totals"])]
        meaning = "Measured beside side tasks, with its 95% interval"
        yield _family(GaugeMetricFamily, "slowdown_ratio", meaning, ["device", "bound"], slowdowns)
        tasks = [(each["id"], task) for each in devices for task in each["tasks"][-NEWEST_TASKS:]]
        for name, meaning, key, unit in _TASK_COUNTERS:
            work = [((at, task["id"], _label(task["name"])), task["totals"].get(key, 0) * unit) for at, task in tasks]
            yield _family(CounterMetricFamily, name, meaning, ["device", "task", "name"], work)
        rows = [((state.value,), counts[state.value]) for state in State]
        yield _family(GaugeMetricFamily, "tasks", "Tasks that the agent knows of", ["state"], rows)


def _family(kind: Any, name: str, meaning: str, labels: list[str], rows: list[Any]) -> Metric:
    family = kind(f"freeride_{name}", meaning, labels=labels)
    for values, number in rows:
        family.add_metric(values, float(number))
    return family  # type: ignore[no-any-return]


def _slowdown(totals: dict[str, int]) -> list[tuple[str, float]]:
    if not (alone_ns := totals.get("alone_ns")):
        return []
    estimate = Estimate(totals["extra_ns"] / alone_ns, math.sqrt(totals["variance_ns2"]) / alone_ns)
    return list(zip(("mean", "low", "high"), (estimate.slowdown, *estimate.bounds()), strict=True))


def _label(text: str) -> str:
    """The library escapes quotes and line ends, but not what would steer a terminal or fail to encode."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)


@contextlib.contextmanager
def serving(recorder: Recorder, host: str, port: int) -> Iterator[None]:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Collector(recorder))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise FreeRideError(f"cannot serve metrics at {host}:{port} ({error}): give another --metrics-port") from error
    recorder.counts_tasks = True
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
