"""List scheduling: a free stage starts the most urgent op that is ready."""

import heapq

from freeride.schedule.model import Job, Op, Schedule

_TIE_MS = 1e-9


def greedy(job: Job, priority: str = "BFW") -> Schedule:
    """It cannot deadlock: the oldest micro-batch in flight can always go on."""
    stages, count, caps = job.stages, job.micro_batches, job.caps
    duration_ms = {"F": job.forward_ms, "B": job.backward_ms, "W": job.weight_ms}
    latency_ms = {kind: job.latency_ms(kind) for kind in "FB"}
    busy_ms = {kind: job.busy_ms(kind) for kind in "FB"}
    link_free_ms = {kind: [0.0] * stages for kind in "FB"}
    input_ms: list[dict[str, list[float]]] = [{kind: [] for kind in "FBW"} for _ in range(stages)]
    input_ms[0]["F"] = [0.0] * count
    started = [dict.fromkeys("FBW", 0) for _ in range(stages)]
    free_ms = [0.0] * stages
    ops = {kind: [Op(kind, index) for index in range(count)] for kind in "FBW"}
    schedule: Schedule = [[] for _ in range(stages)]
    events = [(0.0, 0)]
    while events:
        now_ms, stage = heapq.heappop(events)
        if now_ms < free_ms[stage]:
            continue
        inputs, counts = input_ms[stage], started[stage]
        for kind in priority:
            index = counts[kind]
            is_ready = index < len(inputs[kind]) and inputs[kind][index] <= now_ms + _TIE_MS
            if is_ready and (kind != "F" or index - counts["W"] < caps[stage]):
                break
        else:
            continue
        counts[kind] += 1
        schedule[stage].append(ops[kind][index])
        free_ms[stage] = end_ms = now_ms + duration_ms[kind][stage]
        heapq.heappush(events, (end_ms, stage))
        if kind == "B":
            inputs["W"].append(end_ms)
        elif kind == "F" and stage == stages - 1:
            inputs["B"].append(end_ms)
        receiver = stage + 1 if kind == "F" else stage - 1
        if kind != "W" and 0 <= receiver < stages:
            link = min(stage, receiver)
            departure_ms = max(end_ms, link_free_ms[kind][link])
            link_free_ms[kind][link] = departure_ms + busy_ms[kind][link]
            arrival_ms = departure_ms + latency_ms[kind][link]
            input_ms[receiver][kind].append(arrival_ms)
            if arrival_ms > free_ms[receiver] or free_ms[receiver] <= now_ms:  # or the end of its op will wake it
                heapq.heappush(events, (arrival_ms, receiver))
    return schedule
