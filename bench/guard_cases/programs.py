"""The task and the trainers of guard.py. A trainer answers each line of its input with a line of JSON."""

import ctypes
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

G = 2**30
JUMP_GRAIN_BYTES = 2**25
BUBBLE_S = 0.03
EMPTY_KERNEL = b".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry empty() { ret; }\n"
LAUNCHES = 400  # fewer than the GPU's queue holds, so that only the host is timed
LAUNCH_LOOP = f"""
#include <time.h>
double launch_ns(int (*launch)(), void *kernel) {{
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < {LAUNCHES}; i++) launch(kernel, 1, 1, 1, 32, 1, 1, 0, 0L, 0L, 0L);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / {LAUNCHES};
}}
"""

driver = ctypes.CDLL("libcuda.so.1")


def make_context() -> None:
    driver.cuInit(0)
    context = ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxSetCurrent(context)


def task(size_bytes: str) -> None:
    """It has work queued at the gate, as a task has between bubbles."""
    make_context()
    memory = ctypes.c_uint64()
    error = driver.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(int(size_bytes) - G // 2))
    if not error:
        error = driver.cuMemsetD8Async(memory, 1, ctypes.c_size_t(G), None)
    print(f"CUDA error {error}" if error else "holding", flush=True)
    time.sleep(600)


def free_bytes() -> int:
    make_context()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return free.value


def launch_cost() -> dict[str, float]:
    """Through the guard's wrapper and straight to the driver, in turns."""
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        subprocess.run(
            ["cc", "-std=gnu11", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library.name],
            input=LAUNCH_LOOP,
            text=True,
            check=True,
        )
        launch_ns = ctypes.CDLL(library.name).launch_ns
    launch_ns.restype = ctypes.c_double
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    driver.cuModuleLoadData(ctypes.byref(module), EMPTY_KERNEL)
    driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"empty")
    # glibc's own dlsym, which the guard's does not stand in front of.
    own_dlsym = ctypes.CDLL("libc.so.6").dlsym
    own_dlsym.restype = ctypes.c_void_p
    guarded = ctypes.cast(driver.cuLaunchKernel, ctypes.c_void_p).value
    plain = own_dlsym(ctypes.c_void_p(driver._handle), b"cuLaunchKernel")
    if guarded == plain:
        raise RuntimeError("the guard is not loaded")
    times_ns: dict[Any, list[float]] = {guarded: [], plain: []}
    for turn in range(400):
        for function in (guarded, plain) if turn % 2 else (plain, guarded):
            times_ns[function].append(launch_ns(ctypes.c_void_p(function), kernel))
            driver.cuCtxSynchronize()
    guarded_ns, plain_ns = statistics.median(times_ns[guarded]), statistics.median(times_ns[plain])
    return {"plain_ns": plain_ns, "added_ns": guarded_ns - plain_ns}


class Torch:
    def __init__(self) -> None:
        import torch

        self._torch = torch
        self.errors = (torch.OutOfMemoryError,)

    def take(self, size_bytes: int) -> Any:
        return self._torch.ones(size_bytes, dtype=self._torch.uint8, device="cuda")

    def step(self, held: list[Any]) -> float:
        torch = self._torch
        torch.manual_seed(0)
        weight = torch.randn(256, 256, device="cuda", requires_grad=True)
        for _ in range(10):
            loss = (weight @ weight).tanh().square().mean() * sum(each[-1].float() for each in held or [self.take(1)])
            weight = weight - 0.1 * torch.autograd.grad(loss, weight)[0]
        return loss.item()

    def release(self) -> None:
        self._torch.cuda.synchronize()
        self._torch.cuda.empty_cache()
        self._torch.cuda.reset_peak_memory_stats()


class Jax:
    def __init__(self) -> None:
        import jax

        self._jax = jax
        self.errors = (jax.errors.JaxRuntimeError, ValueError)
        self._ones = jax.jit(lambda rows: jax.numpy.ones((rows, 2**20), "uint8"), static_argnums=0)

    def take(self, size_bytes: int) -> Any:
        return self._ones(size_bytes >> 20).block_until_ready()

    def step(self, held: list[Any]) -> float:
        jax = self._jax
        weight = jax.random.normal(jax.random.key(0), (256, 256))
        factor = sum(float(each[-1, -1]) for each in held)
        for _ in range(3):
            loss, gradient = jax.value_and_grad(lambda w: (jax.numpy.tanh(w @ w) ** 2).mean() * factor)(weight)
            weight -= 0.1 * gradient
        return float(loss)

    def release(self) -> None:
        pass


class Hooks:
    """What `freeride.step()` and `freeride.bubble()` do, with a way to seem to have ended."""

    def come(self, gpu: str) -> None:
        from freeride.hooks.lender import Lender
        from freeride.system.paths import Paths

        self._lender, self._iterations = Lender(Paths.from_environment(), gpu), itertools.count()
        self._lender.acquire()

    def iterate(self) -> None:
        from freeride.hooks.lender import Ticket

        self._lender.mark_iteration(next(self._iterations))
        self._lender.begin(ticket := Ticket(), "wait")
        time.sleep(BUBBLE_S)
        self._lender.end(ticket)

    def leave(self) -> None:
        from freeride.hooks.timeline import former_pages

        self._lender.release()
        former_pages.popitem()[1].resign()


@functools.cache
def jump_bytes() -> int:
    """Fixed the first time, when no task is there."""
    return (free_bytes() - G) // JUMP_GRAIN_BYTES * JUMP_GRAIN_BYTES


def jump(trainer: Any, in_pieces: str, given_bytes: str | None = None) -> dict[str, Any]:
    """A trainer that starts beside tasks cannot see how much is free without them, so it is told."""
    total_bytes = int(given_bytes or jump_bytes())
    whole_gib, rest_bytes = divmod(total_bytes, G)
    sizes = [G] * (whole_gib - 1) + [G + rest_bytes] if int(in_pieces) else [total_bytes]
    start_s = time.perf_counter()
    held = [trainer.take(size_bytes) for size_bytes in sizes]
    seconds = time.perf_counter() - start_s
    found = {"seconds": seconds, "loss": trainer.step(held).hex(), "left_free_bytes": free_bytes()}
    held.clear()
    trainer.release()
    return found


def is_refused(trainer: Any) -> bool:
    try:
        trainer.take(jump_bytes() + 2 * G)
    except trainer.errors as error:
        return "memory" in str(error).lower() or "RESOURCE_EXHAUSTED" in str(error)
    return False


def timed(trainer: Any) -> float:
    start_s = time.perf_counter()
    trainer.step([])
    return time.perf_counter() - start_s


def serve(trainer: Any) -> None:
    hooks = Hooks()
    orders = {
        "ready": lambda: True,
        "come": hooks.come,
        "iterate": hooks.iterate,
        "leave": hooks.leave,
        "step": lambda: trainer.step([]),
        "jump-bytes": jump_bytes,
        "jump": functools.partial(jump, trainer),
        "too-large": lambda: is_refused(trainer),
        # Autograd's and the driver's threads start later, and inherit it.
        "use-the-last-core": lambda: os.sched_setaffinity(0, [max(os.sched_getaffinity(0))]),
        "time": lambda: timed(trainer),
        "launch-cost": launch_cost,
    }
    for line in sys.stdin:
        order, *arguments = line.split()
        print(json.dumps(orders[order](*arguments)), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "task":
        task(sys.argv[2])
    else:
        serve({"torch": Torch, "jax": Jax}[sys.argv[1]]())
