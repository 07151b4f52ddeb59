"""Side tasks that behave badly, and one whose work can be checked. bench/soak.py and bench/harm.py run them."""

import itertools
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

import freeride


def ledger_lines(items: int) -> list[str]:
    return [f"{number} {number * (number + 1) // 2}" for number in range(items)]


@freeride.task
def ledger(ctx: freeride.Context, out: Path, items: int) -> None:
    """An item that is lost or done twice shows in every later line."""
    books = {"total": 0}
    ctx.state(books=books)
    lines = ctx.output(out)
    for number in ctx.steps(range(items)):
        end_s = time.process_time() + 0.001
        while time.process_time() < end_s:
            pass
        books["total"] += number
        lines.write(f"{number} {books['total']}")


@freeride.task
def hangs(ctx: freeride.Context) -> None:
    for _ in ctx.steps(range(2)):
        time.sleep(10**6)


@freeride.task
def forks(ctx: freeride.Context) -> None:
    """Leaves daemons that spin, and ignore SIGTERM."""
    for _ in ctx.steps(range(3)):
        if os.fork() == 0:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if os.fork():
                os._exit(0)
            while True:
                pass
        os.wait()


@freeride.task
def has_a_child_with_its_own_environment(ctx: freeride.Context, pid_file: str) -> None:
    """The first attempt waits to be killed."""
    for _ in ctx.steps(range(0 if os.path.exists(pid_file) else 10**9)):
        if not os.path.exists(pid_file):
            child = subprocess.Popen(["/bin/sleep", "1000"], env={}, start_new_session=True)
            Path(pid_file).write_text(f"{child.pid}\n")
        time.sleep(0.002)


@freeride.task
def floods(ctx: freeride.Context) -> None:
    for _ in ctx.steps(range(14)):
        print("x" * 2**20)
    print("the end")


@freeride.task
def eats_host_memory(ctx: freeride.Context) -> None:
    eaten = [b"x" * 2**22 for _ in ctx.steps(range(1000))]
    print(len(eaten))


def _kernel(body: str) -> Any:
    import cupy

    return cupy.RawKernel(f'extern "C" __global__ void run(long long given) {{ {body} }}', "run")


def _keep_busy(ctx: freeride.Context, steps: Any) -> None:
    import cupy

    with ctx.setup():
        numbers = cupy.ones(2**25, "float32")
    for _ in ctx.steps(steps):
        for _ in range(8):
            numbers *= 1


@freeride.task
def starts_and_exits(ctx: freeride.Context) -> None:
    import cupy

    _keep_busy(ctx, range(10))
    cupy.cuda.alloc(4 * 2**30)


@freeride.task
def stays_busy(ctx: freeride.Context) -> None:
    _keep_busy(ctx, itertools.count())


@freeride.task
def eats_gpu_memory(ctx: freeride.Context) -> None:
    import cupy

    _keep_busy(ctx, range(10))
    eaten = [cupy.zeros(2**30, "uint8") for _ in ctx.steps(itertools.count())]
    print(len(eaten))


@freeride.task
def runs_a_long_kernel(ctx: freeride.Context) -> None:
    """Two seconds, on every SM."""
    import cupy

    _keep_busy(ctx, range(10))
    kernel = _kernel("for (long long end = clock64() + given; clock64() < end;) {}")
    limits = cupy.cuda.Device().attributes
    for _ in ctx.steps(range(1)):
        kernel((limits["MultiProcessorCount"],), (1024,), (2000 * limits["ClockRate"],))  # the rate is in kHz


@freeride.task
def makes_an_illegal_access(ctx: freeride.Context) -> None:
    _keep_busy(ctx, range(10))
    kernel = _kernel("*(int *)given = 1;")
    for _ in ctx.steps(range(1)):
        kernel((1,), (1,), (16,))
