"""PyTorch programs that know nothing of FreeRide, and repeat bit for bit."""

import itertools
import os
import sys
import time

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch

G = 2**30
WIDTH = 2048
CYCLES_PER_SECOND = 2 * 10**9  # of the GPU's clock, at most


class Model:
    def __init__(self):
        torch.manual_seed(0)
        self.weight = (torch.randn(WIDTH, WIDTH, device="cuda") / WIDTH**0.5).requires_grad_()
        self.inputs, self.loss = torch.randn(WIDTH, WIDTH, device="cuda"), torch.zeros((), device="cuda")
        self.optimizer = torch.optim.SGD([self.weight], 1.0)

    def step(self):
        loss = (self.inputs @ self.weight).tanh().square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss.copy_(loss.detach())

    def captured(self, pause_s=0):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step()
        with torch.cuda.graph(graph, stream=stream):
            self.step()
            time.sleep(pause_s)
        return graph


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


def take(size_bytes):
    return [torch.ones(G, dtype=torch.uint8, device="cuda") for _ in range(int(size_bytes) // G)]


def trainer():
    """Does what each line of its input says, and answers. In between it is silent."""
    model, kept = Model(), []

    def train(scratch_bytes=0):
        scratch = take(scratch_bytes)
        for _ in range(20):
            model.step()
        del scratch
        return model.loss.item().hex()

    def capture():
        """The pause is long enough to pass for a silence."""
        model.captured(pause_s=0.6).replay()
        return model.loss.item().hex()

    def run_ahead(seconds):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(int(seconds) * CYCLES_PER_SECOND)
        return "queued"

    def keep(size_bytes):
        kept.extend(take(size_bytes))
        torch.cuda.synchronize()
        return "kept"

    orders = {"train": train, "capture": capture, "run-ahead": run_ahead, "keep": keep}
    for line in sys.stdin:
        order, *arguments = line.split()
        say(orders[order](*arguments))


def task(kind, gib, last_step=None):
    """Trains until the file `finish` exists, or to `last_step`. Its result depends on all the memory that it holds."""
    model = Model()
    held = [torch.randint(2**20, (G // 32,), device="cuda") for _ in range(4 * int(gib))]
    step = model.captured().replay if kind == "graph" else model.step
    for number in itertools.count(1):
        step()
        held[number % len(held)].add_((model.loss * 2**20).long())
        say("step", number, model.loss.item().hex())
        if number == int(last_step) if last_step else os.path.exists("finish"):
            break
        time.sleep(0 if last_step else 0.005)
    sums = [each.sum().item() for each in (model.weight.detach().view(torch.int32), *held)]
    say("result", number, hash(tuple(sums)))


def add_one(tensor):
    tensor.add_(1)
    torch.cuda.synchronize()


def shares():
    tensor = torch.ones(2**24, device="cuda")
    torch.cuda.synchronize()
    child = torch.multiprocessing.get_context("spawn").Process(target=add_one, args=(tensor,))
    child.start()
    child.join()
    say("mean", tensor.mean().item())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
