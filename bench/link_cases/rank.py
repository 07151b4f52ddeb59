"""One rank, which trains over slow links as it is told: RENDEZVOUS_FILE BACKEND. Orders are JSON lines on stdin."""

import copy
import dataclasses
import gc
import hashlib
import json
import os
import sys
import time
from typing import Any

import psutil
import torch
import torch.distributed

import freeride
from freeride import hooks
from freeride.adapt.start import adaptation_of, start
from freeride.demo import gpt
from freeride.demo.plan import Plan
from freeride.demo.rank import Stopwatch
from freeride.hooks.patches import Patches
from freeride.system.devices import core_of
from link_cases.injection import SlowLinks
from link_cases.ranks import WIDTH
from link_cases.trainers import Batch, DeepSpeedTrainer, SleepingStage, TorchTrainer


class Rank:
    def __init__(self) -> None:
        self.rank, self.ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.device = torch.device("cuda", 0) if os.environ["CUDA_VISIBLE_DEVICES"] else torch.device("cpu")
        self.links = SlowLinks()
        self.trainer: Any = None
        self.hooks: Any = None
        self.adaptation: Any = None

    def build(self, kind: str, micro_batches: int, op_ms: float, real: dict[str, Any] | None = None) -> None:
        """`real` is a demo plan: its one device runs GPT blocks in place of a sleeping stage."""
        torch.manual_seed(0)
        modules: list[Any] = [SleepingStage(op_ms) for _ in range(self.ranks)]
        shape = (4, WIDTH)
        if real:
            plan = Plan(**real)
            shape = (plan.rows, plan.sequence, WIDTH)
            ((stage, device),) = plan.real_stages.items()
            if stage == self.rank:
                middle = dataclasses.replace(plan, devices=[None, device, None])  # with no embedding and no head
                modules[stage] = gpt.Stage(middle, 1).to(self.device)
            if (core := core_of(device)) is not None:
                cores = {core} if stage == self.rank else os.sched_getaffinity(0) - {core} or {core}
                for thread in psutil.Process().threads():
                    os.sched_setaffinity(thread.id, cores)
        if kind == "deepspeed":
            self.use(DeepSpeedTrainer(modules, micro_batches, shape[0]), micro_batches, shape)
        else:
            self.use(TorchTrainer(kind, modules[self.rank], micro_batches, self.device), micro_batches, shape)
        gc.collect()
        gc.freeze()  # a full collection takes over 100 ms, and would fall into one arm by chance

    def use(self, trainer: Any, micro_batches: int, shape: tuple[int, ...]) -> None:
        self.detach()
        self.trainer, self.adaptation, self.iteration = trainer, None, 0
        random = torch.Generator().manual_seed(trainer.pipeline[0])
        self.batches: list[Batch] = [tuple(torch.randn(2, *shape, generator=random)) for _ in range(micro_batches)]

    def attach(self) -> None:
        self.hooks = freeride.attach(self.trainer.engine, adapt=True)
        self.adaptation = adaptation_of(self.trainer.engine)

    def adapt_without_lending(self) -> None:
        self.adaptation = start(self.trainer.engine)

    def detach(self) -> None:
        if self.hooks:
            self.hooks.detach()
        self.hooks = None

    def train(self, delays_ms: list[list[float]], lends: bool = False) -> list[dict[str, Any]]:
        """An iteration for each list of delays."""
        lending = hooks.attach(self.trainer.engine) if lends else None
        iterations = []
        for delays in delays_ms:
            self.links.set_delays(self.trainer.pipeline, delays)
            start_s = time.perf_counter()
            losses = self.trainer.train(self.batches)
            iterations.append(
                {
                    "number": self.iteration,
                    "ms": (time.perf_counter() - start_s) * 1000,
                    "losses": losses,
                    "plan": self.adaptation.plan.number if self.adaptation and self.adaptation.plan else 0,
                    "facts": self.adaptation and self.adaptation.bulletin.facts,
                }
            )
            self.iteration += 1
        if lending:
            lending.detach()
        return iterations

    def idle_s(self, delays_ms: list[list[float]]) -> float:
        """An adapted iteration's time in waits, by the device's own clock."""
        stopwatch, patches = Stopwatch(self._read_device_clock), Patches()
        for holder, name in ((self.adaptation.transfers, "receive"), (torch.distributed, "barrier")):
            patches.set(holder, name, stopwatch.wrap("wait", getattr(holder, name)))
        self.train(delays_ms)
        patches.undo()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return sum(stopwatch.seconds()["wait"]) / len(delays_ms)

    def _read_device_clock(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.trainer.module.state_dict().values():
            digest.update(getattr(tensor, "_local_tensor", tensor).cpu().numpy().tobytes())  # its shard, under FSDP
        return digest.hexdigest()

    def save(self) -> None:
        self._saved = copy.deepcopy((self.trainer.module.state_dict(), self.trainer.optimizer.state_dict()))

    def restore(self) -> None:
        self.trainer.module.load_state_dict(self._saved[0])
        self.trainer.optimizer.load_state_dict(self._saved[1])


def serve(rank_type: type[Rank]) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # DeepSpeed logs to stdout
    torch.set_num_threads(1)
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    torch.distributed.init_process_group(sys.argv[2], f"file://{sys.argv[1]}", **place)
    rank = rank_type()
    for line in sys.stdin:
        os.environ["FREERIDE_DIR"], method, arguments = json.loads(line)
        print(json.dumps(getattr(rank, method)(**arguments)), file=replies)
    os._exit(0)  # tearing down the process groups would wait for ranks that have already gone


if __name__ == "__main__":
    serve(Rank)
