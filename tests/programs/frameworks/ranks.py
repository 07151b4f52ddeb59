"""Trains each FRAMEWORK:CASE[:MODE] on four ranks, alone and then hooked, and writes what each rank saw to rankN.json.

The ranks are forked from one process, so that the frameworks are imported once. Ranks 1 and 2 have the devices in
DEVICES, and the others have none that an agent serves.
"""

import faulthandler
import gc
import hashlib
import importlib
import json
import os
import sys
import time
import traceback
from pathlib import Path

import torch

import freeride
from freeride.bus.page import Page
from freeride.hooks.adapters import distributed
from freeride.hooks.lender import Lender
from freeride.hooks.patches import Patches
from freeride.hooks.peers import transport
from freeride.hooks.waits import STEADY_SLICE_NS, Offer, StreamWait
from freeride.hooks.watcher import Watcher, watcher
from freeride.system.paths import Paths

ON_GPU = os.environ["DS_ACCELERATOR"] == "cuda"
TRAIN_EVAL_TRAIN = [True, True, False, True]
LONG_ENOUGH_TO_LEARN = [True] * 8 + TRAIN_EVAL_TRAIN


def as_if_under_nccl(patches):
    """gloo's calls block the host, but are lent and hear notifications as NCCL's are."""
    patches.set(distributed, "gpu_of", lambda *_: 0)
    patches.set(Watcher, "_is_on_the_main_stream", lambda *_: True)
    patches.set(Lender, "takes_turns", Lender.has_tasks)


def spy(patches, seen):
    update, leave = StreamWait.update, StreamWait.leave

    def updated(wait, now_ns):
        command = update(wait, now_ns)
        if isinstance(command, Offer):
            seen["long_slices"] += command.slice_ns >= STEADY_SLICE_NS
            seen["fused"] += len(wait._own) > 1
        return command

    def left(wait, *args, **kwargs):
        seen["heard"] += bool(wait._came_ns())
        return leave(wait, *args, **kwargs)

    patches.set(StreamWait, "update", updated)
    patches.set(StreamWait, "leave", left)


def train(build, batches, device=None):
    attachable, module, run = build()
    hooks = freeride.attach(attachable) if device else None
    page = Page(path) if device and (path := Paths.from_environment().page(device)).exists() else None
    losses, marks = [], []
    for trains in batches:
        losses += [float(loss).hex() for loss in run(trains)]
        marks.append((time.monotonic_ns(), page and page.fields.bubble_total_ns, page and page.fields.bubble_count))
    weights = b"".join(parameter.detach().float().cpu().numpy().tobytes() for parameter in module.parameters())
    found = {"losses": losses, "weights": hashlib.sha256(weights).hexdigest()}
    if hooks:
        found |= {"reason": hooks.reason, "marks": marks}
        hooks.detach()
    return found


def run_case(name, device):
    framework, case, mode = [*name.split(":"), ""][:3]
    build = importlib.import_module(f"{framework}_cases").CASES[case]
    batches = [True] * 4 if case == "timed" else LONG_ENOUGH_TO_LEARN if mode else TRAIN_EVAL_TRAIN
    seen, patches = {"long_slices": 0, "fused": 0, "heard": 0}, Patches()
    alone = None if case == "timed" else train(build, batches)
    spy(patches, seen)
    if mode and not ON_GPU:
        as_if_under_nccl(patches)
    if mode == "lost":
        patches.set(transport.NodeTransport, "send", lambda *_: None)
    if mode == "udp":
        patches.set(transport, "LOOK_UP_S", 0.02)
        patches.set(watcher, "_peers", {})
        os.environ[transport.INTERFACE_VARIABLE] = "lo"
    hooked = train(build, batches, device)
    os.environ.pop(transport.INTERFACE_VARIABLE, None)
    patches.undo()
    return {"alone": alone, "hooked": hooked, **seen}


def be_rank(rank):
    faulthandler.dump_traceback_later(int(os.environ.get("PATIENCE_S", 280)), exit=True)
    device = ["cpu:9999", *os.environ["DEVICES"].split(","), "cpu:9999", "cpu:9999"][rank]
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="4", NCCL_HOSTID=f"rank{rank}")
    if device.startswith("cpu"):
        os.environ["FREERIDE_DEVICE"] = device
    torch.set_num_threads(1)
    if ON_GPU:
        torch.cuda.set_device(0)
    backend = None if ON_GPU else "gloo"  # with none, torch takes NCCL for a GPU's tensors
    torch.distributed.init_process_group(backend, f"file://{Path('rendezvous').resolve()}", rank=rank, world_size=4)
    results = {}
    for name in sys.argv[1:]:
        results[name] = run_case(name, device)
        Path(f"rank{rank}.json").write_text(json.dumps(results))
        if not rank:
            print(f"{name} ended at {time.perf_counter() - START_S:.0f} s", flush=True)


def main():
    if not ON_GPU:  # an import may start CUDA, which no fork survives
        for name in sys.argv[1:]:
            importlib.import_module(f"{name.split(':')[0]}_cases")
    gc.freeze()  # or each collection would copy the pages that the ranks share
    pids = []
    for rank in range(4):
        if (pid := os.fork()) == 0:
            try:
                be_rank(rank)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        pids.append(pid)
    while pids:
        pid, status = os.wait()
        pids.remove(pid)
        if status:
            for pid in pids:
                os.kill(pid, 9)
            sys.exit(1)


START_S = time.perf_counter()
main()
