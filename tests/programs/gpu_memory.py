"""A trainer, and tasks, that use GPU memory."""

import itertools
import json
import os
import select
import sys
import time

import freeride

G = 2**30


def trainer(gpu):
    """Takes as many more bytes as each line of its input says, and ends with its input."""
    import cupy

    held = [cupy.ones(G, "uint8")]
    while True:
        freeride.step()
        assert held[0].max() == 1
        with freeride.bubble(gpu):
            has_line = select.select([sys.stdin], [], [], 0.03)[0]
        if has_line:
            if not (line := sys.stdin.readline()):
                return
            held.append(cupy.empty(int(line), "uint8"))
            print("grown", flush=True)


def fill(kind):
    """Twice, to show that what is freed can be had again."""
    if kind == "cupy":
        import cupy

        take, release = lambda: cupy.ones(G, "uint8"), cupy.get_default_memory_pool().free_all_blocks
        read, refusal = cupy.cuda.runtime.memGetInfo, cupy.cuda.memory.OutOfMemoryError
    else:
        import torch

        take, release = lambda: torch.ones(G, dtype=torch.uint8, device="cuda"), torch.cuda.empty_cache
        read, refusal = torch.cuda.mem_get_info, torch.OutOfMemoryError
    counts = []
    for _ in range(2):
        held = []
        try:
            while len(held) < 10:
                held.append(take())
        except refusal:
            counts.append(len(held))
        held.clear()
        release()
    print(json.dumps({"total_gib": read()[1] / G, "gib_taken": counts}))


def holds(gib):
    import cupy

    held = cupy.ones(int(gib) * G, "uint8")
    print("holding", flush=True)
    while True:
        held[: G // 4] += 1


@freeride.task
def counts(ctx, out, gib: int):
    import cupy

    with ctx.setup():
        held, state = cupy.empty(gib * G, "uint8"), {"count": cupy.zeros(1, int)}
    ctx.state(state=state)
    lines = ctx.output(out)
    for _ in ctx.steps(itertools.count()):
        held[:1000] = 1
        state["count"] += 1
        lines.write(int(state["count"][0]))
        time.sleep(0.002)
        if os.path.exists("enough"):
            break


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
