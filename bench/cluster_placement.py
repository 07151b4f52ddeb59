"""What placement costs as a cluster grows. The nodes are simulated; the hub and the schedulers are the real ones.

Each node has eight GPUs of random bubble share and room. One task is submitted in as many shards as there are nodes.
Time is virtual, and the CPU time of each part is measured. Ray, the network and the shared storage are left out.
"""

import random
from typing import Any

from harness import common
from placement_cases.simulated_cluster import G, SimulatedCluster, SimulatedNode

from freeride.store.records import Memory, Record, Request, Shard

GPUS_A_NODE = 8
TASK_BYTES = 10 * G
MOST_ROUNDS = 200


def measure(node_count: int) -> dict[str, Any]:
    draw = random.Random(node_count)
    gpus = [
        [(draw.uniform(0.05, 0.45), draw.randint(2, 30) * G) for _ in range(GPUS_A_NODE)] for _ in range(node_count)
    ]
    cluster = SimulatedCluster([SimulatedNode(f"node{number}", each) for number, each in enumerate(gpus)])
    sizes = {Memory.GPU: TASK_BYTES}
    requests = (
        Request("embed", [], "/", True, memory_bytes=sizes, shard=Shard("s", n, node_count)) for n in range(node_count)
    )
    cluster.submit([Record(f"t{number:014x}", request, number) for number, request in enumerate(requests)])
    began_s, shares = cluster.now_s, []
    cluster.hub_s, cluster.agent_s = [], []
    for _ in range(MOST_ROUNDS):
        cluster.round()
        shares = [
            task.placed.device.view.bubble_share for node in cluster.nodes for task in node.scheduler.placed_tasks
        ]
        if len(shares) >= node_count:
            break
    fitting = sorted((share for node in gpus for share, room_bytes in node if room_bytes >= TASK_BYTES), reverse=True)
    return {
        "nodes": node_count,
        "starts": len(shares),
        "round_s": cluster.round_s,
        "all_placed_s": cluster.now_s - began_s,
        "hub_core_share": sum(cluster.hub_s) / (cluster.now_s - began_s),
        "longest_auction_ms": max(cluster.hub_s) * 1e3,
        "agent_round_ms": sum(cluster.agent_s) / len(cluster.agent_s) * 1e3,
        "offer_bytes": cluster.offer_bytes,
        "share_of_best_bubble_time": sum(shares) / sum(fitting[:node_count]),
    }


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[10, 100, 1000])
    options = parser.parse_args()
    if min(options.nodes) < 1:
        parser.error("a cluster has at least 1 node")
    rows = list(map(measure, options.nodes))
    if options.json:
        common.print_json({"simulated": True, "rows": rows})
        return
    columns = {
        "Simulated nodes": "{nodes:,}",
        "Shards started": "{starts:,}",
        "Round": "{round_s:.1f} s",
        "Until all are placed": "{all_placed_s:.1f} s",
        "Longest auction": "{longest_auction_ms:.1f} ms",
        "Hub, of a core": "{hub_core_share:.1%}",
        "An agent, a round": "{agent_round_ms:.2f} ms",
        "Bubble time, of the best choice": "{share_of_best_bubble_time:.1%}",
    }
    common.print_markdown(list(columns), [[cell.format(**row) for cell in columns.values()] for row in rows])


if __name__ == "__main__":
    common.run(main)
