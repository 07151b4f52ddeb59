"""What the hooks cost, and how soon a task starts and stops, beside bare ZeroMQ and futex hops in the same run.

Every sample has 10 ms of compute before it and a 20 ms bubble around it, so caches are as cold as in training.

Example: python bench/latency.py --json
"""

import argparse
import contextlib
import ctypes
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any

import numpy as np
import psutil
from harness import common
from latency_cases import peers

import freeride
from freeride.agents.temporary import private_directory, running_agent
from freeride.bus import events, messages, native
from freeride.demo.side_work import Submitted
from freeride.hooks.lender import Ticket, lender_for
from freeride.system.processes import Child, cpu_seconds

COMPUTE_S = 0.010
BUBBLE_S = 0.020
WARM_UP_BUBBLES = 15
IDLE_WATCH_S = 5.0

_MEMORY = np.ones(2**19)


def compute() -> None:
    end_s = time.perf_counter() + COMPUTE_S
    while time.perf_counter() < end_s:
        np.multiply(_MEMORY, 1.0, out=_MEMORY)


class Rig(contextlib.ExitStack):
    """This process is the trainer, on the core that it lends. Each method takes one sample of one or more figures."""

    def __init__(self, core: int, other_devices: Sequence[str] = ()) -> None:
        super().__init__()
        self.samples_ns: dict[str, list[int]] = defaultdict(list)
        self._core = f"cpu:{core}"
        self._directory = self.enter_context(private_directory())
        self.agent = self.enter_context(running_agent([self._core, *other_devices]))
        self.board_path = self._directory / "board"
        self.board_path.write_bytes(bytes(ctypes.sizeof(peers.Board)))
        self._board = peers.open_board(self.board_path)
        endpoint = f"ipc://{self._directory}/raw"
        self.enter_context(Child([peers.__file__, "subscriber", self.board_path, endpoint]))
        sleeper = self.enter_context(Child([peers.__file__, "sleeper", self.board_path]))
        os.sched_setaffinity(sleeper.process.pid, {core})  # where a task would be
        os.sched_setaffinity(0, {core})
        self._socket = self.enter_context(events.connect_publisher(endpoint))
        self._payload = messages.encode(messages.BubbleOpened(self._core, 1, monotonic_ns(), 20_000_000))
        while not (self._board.received_ns and self._board.woken_ns):
            self.raw_hops()

    def raw_publish(self) -> None:
        compute()
        start_ns = monotonic_ns()
        self._socket.send(self._payload)
        first_ns = monotonic_ns() - start_ns
        time.sleep(BUBBLE_S)
        self.samples_ns["raw_zmq"].append(self._board.received_ns - start_ns)
        start_ns = monotonic_ns()
        self._socket.send(self._payload)
        self.samples_ns["raw_publish"].append(first_ns + monotonic_ns() - start_ns)

    def raw_futex(self) -> None:
        ring, doorbell = native.library().fr_doorbell_ring, ctypes.addressof(self._board)
        compute()
        start_ns = monotonic_ns()
        ring(doorbell)
        time.sleep(BUBBLE_S)
        self.samples_ns["raw_futex"].append(self._board.woken_ns - start_ns)

    def raw_hops(self) -> None:
        self.raw_publish()
        self.raw_futex()

    def _bubble(self) -> tuple[int, int]:
        """When the hook was entered, and the time spent in it."""
        compute()
        start_ns = monotonic_ns()
        with freeride.bubble(self._core):
            opened_ns = monotonic_ns()
            time.sleep(BUBBLE_S)
            closing_ns = monotonic_ns()
        return start_ns, opened_ns - start_ns + monotonic_ns() - closing_ns

    def iterative(self) -> None:
        start_ns, hook_ns = self._bubble()
        self.samples_ns["hook"].append(hook_ns)
        if self._board.resumed_ns > start_ns:
            self.samples_ns["resume_iterative"].append(self._board.resumed_ns - start_ns)

    def imperative(self, process: psutil.Process) -> None:
        start_ns, _ = self._bubble()
        if self._board.resumed_ns > start_ns:
            self.samples_ns["resume_imperative"].append(self._board.resumed_ns - start_ns)
        # Normally the lease has ended by itself. This wait, new to the forecasts, ends long before it should.
        compute()
        lender, ticket = lender_for(self._core), Ticket()
        lender.begin(ticket, object(), int(10 * BUBBLE_S * 1e9))
        time.sleep(BUBBLE_S)
        closing_ns = monotonic_ns()
        lender.end(ticket)
        while process.status() != psutil.STATUS_STOPPED:
            time.sleep(1e-5)
        self.samples_ns["pause_imperative"].append(monotonic_ns() - closing_ns)

    def start_task(self, *, imperative: bool) -> Submitted:
        command = [sys.executable, peers.__file__, "spinner", self.board_path]
        words = [command] if imperative else [f"{peers.__file__}:stepper", self.board_path]
        task = Submitted(*words, device=self._core, priority=1)
        self._board.resumed_ns = 0
        while not self._board.resumed_ns:
            self._bubble()
            task.steps()  # raises if it has failed
        return task

    def repeat(self, count: int, *takers: Callable[[], None]) -> None:
        kept = {name: len(samples) for name, samples in self.samples_ns.items()}
        for number in range(WARM_UP_BUBBLES + count):
            if number == WARM_UP_BUBBLES:
                for name, samples in self.samples_ns.items():
                    del samples[kept.get(name, 0) :]
            for take in takers:
                take()


def idle_agent(pid: int) -> dict[str, float]:
    before_s = cpu_seconds(pid)
    time.sleep(IDLE_WATCH_S)
    core_share = (cpu_seconds(pid) - before_s) / IDLE_WATCH_S
    return {"core_share": round(core_share, 5), "rss_mb": round(psutil.Process(pid).memory_info().rss / 1e6, 1)}


def measure(count: int) -> dict[str, Any]:
    with Rig(max(os.sched_getaffinity(0))) as rig:
        rig.samples_ns.clear()
        with contextlib.closing(rig.start_task(imperative=False)):
            rig.repeat(count, rig.iterative, rig.raw_hops)  # in turn, so that noise falls on both alike
        with contextlib.closing(rig.start_task(imperative=True)) as task:
            process = psutil.Process(task.status()["pid"])
            rig.repeat(count // 2, lambda: rig.imperative(process))
        report: dict[str, Any] = {name: common.percentiles_us(samples) for name, samples in rig.samples_ns.items()}
        report["idle_agent"] = idle_agent(rig.agent.process.pid)
    p50 = {name: figures.get("p50_us") for name, figures in report.items()}
    report["hook_ratio"] = round(p50["hook"] / p50["raw_publish"], 2)
    report["resume_ratio"] = round(p50["resume_iterative"] / (p50["raw_zmq"] + p50["raw_futex"]), 2)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, choices=range(4, 100_000), metavar="N", default=200)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    options = parser.parse_args()
    hardware = common.hardware()  # before this process is pinned
    report = measure(options.samples)
    if options.json:
        common.print_json({"hardware": hardware, **report})
        return
    timed = {name: figures for name, figures in report.items() if isinstance(figures, dict) and "p50_us" in figures}
    rows = [[name, f"{figures['p50_us']:.0f}", f"{figures['p99_us']:.0f}"] for name, figures in timed.items()]
    common.print_markdown(["", "p50, µs", "p99, µs"], rows)
    print(f"\nhook / raw_publish: {report['hook_ratio']} (target: at most 1.5)")
    print(f"resume_iterative / (raw_zmq + raw_futex): {report['resume_ratio']} (target: at most 1.5)")
    print(f"idle agent: {report['idle_agent']['core_share']:.2%} of a core, {report['idle_agent']['rss_mb']} MB")
    print(hardware)


if __name__ == "__main__":
    common.run(main)
