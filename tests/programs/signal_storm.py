"""Trains through every hook while a timer's handler saves, raises and forks at random moments: SEED SECONDS.

It prints what it counted, as JSON.
"""

import faulthandler
import functools
import gc
import io
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed

import freeride
from freeride.bus.page import Page
from freeride.hooks.adapters import distributed
from freeride.hooks.lender import lender_for
from freeride.hooks.patches import Patches
from freeride.hooks.watcher import Call, Part, watcher
from freeride.system.paths import Paths

draws, seconds = random.Random(int(sys.argv[1])), float(sys.argv[2])
HOOKS_FOLDER = str(Path(freeride.__file__).parent)
counts = dict.fromkeys(("raised", "caught", "saved", "forked", "children_ended", "rounds"), 0)
is_armed = False


def is_in_freeride(frame):
    """Only there is it ours to cope. Python itself drops an exception that is raised in a finalizer or a fork hook."""
    return frame.f_code.co_filename.startswith(HOOKS_FOLDER) and frame.f_code.co_name != "<lambda>"


def act(frame):
    global is_armed
    if not is_armed or not is_in_freeride(frame):
        return
    is_armed, choice = False, draws.random()
    if choice < 0.5:
        counts["raised"] += 1
        raise draws.choice([RuntimeError, TimeoutError, FileNotFoundError, ValueError, KeyboardInterrupt])(
            "the trainer's"
        )
    if choice < 0.98:
        torch.save(torch.ones(2), io.BytesIO())
        with freeride.bubble():
            freeride.step()
        counts["saved"] += 1
    else:
        counts["forked"] += 1
        if (pid := os.fork()) == 0:
            with freeride.bubble():
                torch.save(torch.ones(2), io.BytesIO())
            os._exit(0)
        counts["children_ended"] += os.waitpid(pid, 0)[1] == 0


def forgets_its_arguments(number, frame):
    del number, frame
    act(sys._getframe(1))


def replaces_itself(*arguments):
    signal.signal(signal.SIGALRM, draws.choice(HANDLERS))
    act(arguments[1])


HANDLERS = [replaces_itself, functools.partial(lambda _, number, frame: replaces_itself(number, frame), None)]


def marked():
    freeride.step()
    with freeride.bubble(), freeride.bubble(expected_s=1):
        pass


def loads():
    next(batches)
    optimizer.step()


def saves():
    torch.save(torch.ones(2), io.BytesIO())


def pipelines():
    """As under NCCL, with no peer that an interrupted call would leave waiting."""
    watcher.begin_batch(lender, "train")
    watcher.computing(lambda: None)()
    watcher.wait(watcher.post(lambda: Call("recv", (Part(size_bytes=4),), gpu=0)), lambda: None)
    with watcher.host_wait("mail"):
        pass
    torch.distributed.all_reduce(torch.ones(1))


faulthandler.dump_traceback_later(seconds + 60, exit=True)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
hooks, patches = freeride.attach(), Patches()
patches.share(distributed.install)
patches.set(watcher, "_is_on_the_main_stream", lambda *_: True)
lender = lender_for(os.environ["FREERIDE_DEVICE"])
batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=1))
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
gc.disable()  # as large trainers do
end_s = time.monotonic() + seconds
signal.signal(signal.SIGALRM, replaces_itself)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.00013)
while time.monotonic() < end_s:
    counts["rounds"] += 1
    if counts["rounds"] % 50 == 0:
        signal.signal(signal.SIGALRM, draws.choice([forgets_its_arguments, replaces_itself]))
    try:
        is_armed = True
        draws.choice([marked, loads, saves, pipelines])()
        is_armed = False
    except BaseException as error:
        is_armed = False
        counts["caught"] += "the trainer's" in f"{error} {error.__context__}"
signal.setitimer(signal.ITIMER_REAL, 0)
time.sleep(0.5)
page = Page(Paths.from_environment().page(lender.device))
counts["is_left_open"], before = page.open_bubble() is not None, page.fields.bubble_count
with freeride.bubble(expected_s=1):
    pass
print(json.dumps(counts | {"failure": lender.failure, "still_lends": page.fields.bubble_count > before}))
