"""Placement over a cluster: real schedulers and the hub, on virtual time."""

import pytest

from bench.placement_cases.simulated_cluster import SimulatedCluster, SimulatedNode
from freeride.agents import store_worker
from freeride.cluster import hub
from freeride.store import queue, runs
from freeride.store.records import Memory, Record, Request, Shard, State

pytestmark = pytest.mark.lane("untimed")

G = 2**30


def task(number, size_bytes=G, **options):
    request = Request("work", ["work"], "/", True, memory_bytes={Memory.GPU: size_bytes}, **options)
    return Record(f"t{number}", request, number)


def places(cluster):
    return {task.id: node.name for node in cluster.nodes for task in node.scheduler.placed_tasks}


def run(cluster, records, seconds):
    cluster.submit(records)
    for _ in range(int(seconds / hub.SHORTEST_ROUND_S)):
        cluster.round()
    return places(cluster)


def test_a_task_goes_to_the_most_bubble_time_among_the_devices_that_it_fits():
    poor, rich, roomy = (("poor", [(0.1, 8 * G)]), ("rich", [(0.4, 8 * G)]), ("roomy", [(0.05, 40 * G)]))
    cluster = SimulatedCluster([SimulatedNode(*node) for node in (poor, rich, roomy)])
    assert run(cluster, [task(1), task(2, 20 * G), task(3, 50 * G)], 4) == {"t1": "rich", "t2": "roomy"}
    assert "can never fit" in cluster.hub.overview()["reasons"]["t3"]


def test_shards_take_every_device_once_and_a_higher_priority_evicts_on_one_node_only():
    cluster = SimulatedCluster([SimulatedNode(name, [(0.4, 8 * G), (0.05, 8 * G)]) for name in "ab"])
    shards = [task(number, 6 * G, shard=Shard("s", number, 6)) for number in range(6)]
    assert sorted(run(cluster, shards, 4)) == ["t0", "t1", "t2", "t3"]
    run(cluster, [task(9, 6 * G, priority=1)], 8)
    assert sum(bool(each.placed.leaving) for node in cluster.nodes for each in node.scheduler.placed_tasks) == 1


def test_nobody_is_evicted_while_another_node_has_room():
    cluster = SimulatedCluster([SimulatedNode("full", [(0.4, 8 * G)]), SimulatedNode("roomy", [(0.1, 40 * G)])])
    assert run(cluster, [task(1, 6 * G)], 4) == {"t1": "full"}
    urgent = [task(number, 6 * G, priority=1) for number in (2, 3)]
    assert run(cluster, urgent, 6) == {"t1": "full", "t2": "roomy", "t3": "roomy"}


def test_a_silent_node_loses_its_award_and_a_node_with_no_hub_places_by_itself():
    poor, rich = SimulatedNode("poor", [(0.1, 8 * G)]), SimulatedNode("rich", [(0.4, 8 * G)])
    cluster = SimulatedCluster([poor, rich])
    assert run(cluster, [task(1)], 1) == {}
    cluster.nodes.remove(rich)
    assert run(cluster, [], hub.SILENCE_S + 5) == {"t1": "poor"}
    assert list(cluster.hub.overview()["nodes"]) == ["poor"]
    cluster.submit([task(2)])
    poor.observe(cluster.now_s + 1)
    assert "t2" not in places(cluster)
    poor.observe(cluster.now_s + 2 * hub.SILENCE_S)
    assert "t2" in places(cluster)


def test_a_node_with_another_queue_is_not_admitted():
    cluster = SimulatedCluster([node := SimulatedNode("a", [(0.1, G)])])
    reply = cluster.hub.report("b", "b", {"path": "/own", "identity": "other"}, node.offer())
    assert (reply["queue"]["identity"] != "other", list(cluster.hub.overview()["nodes"])) == (True, ["a"])


def test_an_agent_that_looks_at_few_of_the_tasks_elsewhere_still_finds_all_of_a_dead_node(paths, monkeypatch):
    monkeypatch.setattr(store_worker, "ALL_LOOKED_AT_UP_TO", 2)
    store = queue.Store(paths.state)
    claims = [store.claim(store.add(task(number).request, {})) for number in range(8)]
    for claim in claims:
        runs.begin(claim, "cpu:0", gated=False)
    survivor = store_worker.StoreWorker(store)
    assert [len(survivor.scan()[0].tasks) for _ in range(2)] == [8, 1]
    for claim in claims:
        claim.close()
    assert [record.state for record, _ in survivor.scan()[0].tasks] == [State.QUEUED] * 8
