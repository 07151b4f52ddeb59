"""Links that the kernel limits or cuts. Ranks pass 1 MiB under torch's 1F1B, and nothing is injected."""

import random
import statistics
import time
from typing import Any

from harness import common

from link_cases.network import INTERFACES, Network
from link_cases.ranks import Ranks
from link_cases.timing import ALLOWED_TO_ADAPT, HEALTHY, MICRO_BATCHES, OP_MS, WARM_UP

MESSAGE_BYTES = 2**20
LIMITS_MBPS = ((400, 400), (None, 300), (300, None))  # forward and backward
TIMED = 10
CUT_S = 10.0
ITERATIONS_A_CUT = 3
# Which interfaces the delegated transfers may use, and which are cut. The trainer's own transport has the first.
CUTS = {
    "the delegated link": ("link1", ["link1"]),
    "one of two interfaces": ("link1,link0", ["link1"]),
    "the trainer's own transport too": ("link0", ["link0"]),
}

Row = dict[str, Any]


def _build(ranks: Ranks, op_ms: float = OP_MS) -> None:
    ranks.order("build", kind="1f1b", micro_batches=MICRO_BATCHES, op_ms=op_ms, message_bytes=MESSAGE_BYTES)


def _train(ranks: Ranks, count: int) -> list[list[Row]]:
    return ranks.order("train", delays_ms=[HEALTHY] * count)


def _mean_ms(iterations: list[Row]) -> float:
    return round(statistics.fmean(iteration["ms"] for iteration in iterations), 1)


def _losses(by_rank: list[list[Row]]) -> list[float]:
    return [loss for iteration in by_rank[-1] for loss in iteration["losses"]]


def _arm(ranks: Ranks, network: Network, limits_mbps: tuple[int | None, int | None], *, adapt: bool) -> tuple[Row, Any]:
    network.limit(None, None)
    _build(ranks)
    if adapt:
        ranks.order("attach")
    _train(ranks, WARM_UP)
    network.limit(*limits_mbps)
    by_rank = _train(ranks, ALLOWED_TO_ADAPT + TIMED)
    timed = by_rank[0][ALLOWED_TO_ADAPT:]
    return {"ms": _mean_ms(timed), "facts": timed[-1]["facts"]}, (_losses(by_rank), ranks.order("weights_digest"))


def narrow(ranks: Ranks, network: Network) -> list[Row]:
    rows = []
    for limits_mbps in LIMITS_MBPS:
        healthy, expected = _arm(ranks, network, (None, None), adapt=False)
        stock, _ = _arm(ranks, network, limits_mbps, adapt=False)
        adapted, result = _arm(ranks, network, limits_mbps, adapt=True)
        rows.append(
            {
                "limits_mbps": limits_mbps,
                "healthy_ms": healthy["ms"],
                "stock_ms": stock["ms"],
                "adapted_ms": adapted["ms"],
                "over_healthy": adapted["ms"] / healthy["ms"],
                "timed_iterations": TIMED,
                "losses_and_weights_identical": result == expected,
                "facts": adapted["facts"],
            }
        )
        common.say(str(rows[-1]))
    return rows


def cut(ranks: Ranks, network: Network, name: str, count: int) -> Row:
    """Each cut begins at a random point of an iteration. Its cost is the time that the job lost."""
    usable, cut_interfaces = CUTS[name]
    network.limit(*LIMITS_MBPS[0])
    _build(ranks)
    ranks.order("name_interfaces", names=usable)
    ranks.order("attach")
    ranks.order("name_interfaces", names=INTERFACES[0])
    runs = [_train(ranks, WARM_UP + ALLOWED_TO_ADAPT), _train(ranks, TIMED)]
    usual_ms, draw, costs_s = _mean_ms(runs[-1][0]), random.Random(0), []
    for _ in range(count):
        ranks.send("train", delays_ms=[HEALTHY] * ITERATIONS_A_CUT)
        time.sleep(draw.uniform(0, usual_ms / 1000))
        for is_cut, pause_s in ((True, CUT_S), (False, 0)):
            for interface in cut_interfaces:
                network.set_cut(interface, is_cut)
            time.sleep(pause_s)
        runs.append(ranks.replies())
        costs_s.append(round(ITERATIONS_A_CUT * (_mean_ms(runs[-1][0]) - usual_ms) / 1000, 2))
        common.say(f"a cut of {name} cost {costs_s[-1]} s, under plans {[each['plan'] for each in runs[-1][0]]}")
    result = [loss for run in runs for loss in _losses(run)], ranks.order("weights_digest")
    network.limit(None, None)
    _build(ranks, op_ms=0)
    expected = _losses(_train(ranks, sum(len(run[0]) for run in runs))), ranks.order("weights_digest")
    return {
        "cut": name,
        "cut_s": CUT_S,
        "iteration_ms": usual_ms,
        "costs_s": costs_s,
        "unadapted_iterations": sum(not iteration["plan"] for run in runs[1:] for iteration in run[0]),
        "losses_and_weights_identical": result == expected,
    }


def cuts(ranks: Ranks, network: Network, count: int) -> list[Row]:
    """Once the transfers have moved to the second interface they stay there, so that is cut only once."""
    counts = (count, 1, max(1, count // 4))
    rows = []
    for name, times in zip(CUTS, counts, strict=True):
        rows.append(cut(ranks, network, name, times))
        common.say(str(rows[-1]))
    return rows
