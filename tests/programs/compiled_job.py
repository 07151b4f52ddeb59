"""Two ranks that compile functions with collectives, a loader and an optimizer in them: RANK. Prints what was built."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed import pipelining

import freeride

rank, graphs, found = int(sys.argv[1]), [], {}
dist.init_process_group("gloo", f"file://{Path('rendezvous').resolve()}", rank=rank, world_size=2)
stage = pipelining.PipelineStage(torch.nn.Linear(2, 2), rank, 2, torch.device("cpu"))
schedule = pipelining.ScheduleGPipe(stage, 2)
weight = torch.nn.Parameter(torch.ones(2))
optimizer = torch.optim.SGD([weight], 0.1)
loader = torch.utils.data.DataLoader(torch.arange(64.0).view(32, 2))


def backend(graph, inputs):
    graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
    return graph.forward


def largest(values):
    values = values + rank
    dist.all_reduce(values, op=dist.ReduceOp.MAX)
    return values * 2


def with_a_graph_break(values):
    values = values + rank
    dist.all_reduce(values, async_op=True).wait()
    dist.barrier()
    return values * 2


def whole_step(values):
    weight.grad = next(iter(loader))[0] + values
    optimizer.step()
    torch.save(weight, os.devnull)
    return values + 1


def pipeline_step(values):
    schedule.step(*[values.view(2, 1).expand(2, 2)] * (rank == 0))
    return values + 1


def build():
    for function in (largest, with_a_graph_break, whole_step, pipeline_step):
        torch.compiler.reset()
        graphs.clear()
        counters.clear()
        compiled = torch.compile(function, backend=backend, fullgraph=function is largest)
        for _ in range(3):
            result = compiled(torch.ones(2))
            with torch.no_grad():
                pipeline_step(torch.ones(2))
        yield function.__name__, {"result": result.tolist(), "graphs": list(graphs)}


with torch.no_grad():
    pipeline_step(torch.ones(2))
    found["alone"] = dict(build())
    hooks = freeride.attach(schedule)
    found["hooked"] = dict(build())
print(json.dumps(found | {"reason": hooks.reason}), flush=True)
os._exit(0)
