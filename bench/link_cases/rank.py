"""One rank, which trains over slow links as it is told. serving.py starts it."""

import copy
import dataclasses
import gc
import hashlib
import os
import time
from typing import Any

import psutil
import torch
import torch.distributed

import freeride
from freeride import hooks
from freeride.adapt import megatron_calls
from freeride.adapt.start import adaptation_of, start
from freeride.adapt.transfers import PlannedTransfers
from freeride.demo import gpt
from freeride.demo.plan import Plan
from freeride.demo.rank import Stopwatch
from freeride.hooks.patches import Patches
from freeride.system.devices import core_of
from link_cases.injection import SlowLinks
from link_cases.network import NAMESPACE_VARIABLE
from link_cases.ranks import WIDTH
from link_cases.serving import serve
from link_cases.trainers import Batch, DeepSpeedTrainer, Reshaping, SleepingStage, TorchTrainer


class Rank:
    def __init__(self) -> None:
        self.rank, self.ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.device = torch.device("cuda", 0) if os.environ["CUDA_VISIBLE_DEVICES"] else torch.device("cpu")
        self.links = SlowLinks()
        if NAMESPACE_VARIABLE in os.environ:  # its links are real
            self.links.patches.undo()
        self.trainer: Any = None
        self.hooks: Any = None
        self._for_megatron = Patches()
        self._is_real = False  # its stage computes, and does not sleep

    @property
    def adaptation(self) -> Any:
        """The latest, even after it has ended."""
        if self.trainer.engine is None:
            return adaptation_of(megatron_calls._pipelines.get(self.trainer.chunks[0]))
        return adaptation_of(self.trainer.engine)

    def build(
        self, kind: str, micro_batches: int, op_ms: float, message_bytes: int = 1024, real: dict[str, Any] | None = None
    ) -> None:
        """`real` is a demo plan: its one device runs GPT blocks in place of a sleeping stage."""
        self.drop()
        torch.manual_seed(0)
        modules: list[Any] = [SleepingStage(op_ms) for _ in range(self.ranks)]
        shape = (message_bytes // (4 * WIDTH), 1, WIDTH)
        if real:
            plan = Plan(**real)
            shape = (plan.rows, plan.sequence * plan.link_width // WIDTH, WIDTH)
            ((stage, device),) = plan.real_stages.items()
            self._is_real = stage == self.rank
            if self._is_real:
                middle = dataclasses.replace(plan, devices=[None, device, None])  # with no embedding and no head
                modules[stage] = Reshaping(gpt.Stage(middle, 1), plan.link_width)
            if (core := core_of(device)) is not None:
                cores = {core} if stage == self.rank else os.sched_getaffinity(0) - {core} or {core}
                for thread in psutil.Process().threads():
                    os.sched_setaffinity(thread.id, cores)
        if kind == "deepspeed":
            trainer = DeepSpeedTrainer(modules, micro_batches, shape[0])
        elif kind == "megatron":
            trainer = self.megatron_trainer(modules)
        else:
            trainer = TorchTrainer(kind, modules[self.rank].to(self.device), micro_batches, self.device)
        self.use(trainer, micro_batches, shape)
        gc.unfreeze()
        gc.collect()
        gc.freeze()  # a full collection takes over 100 ms, and would fall into one arm by chance

    def megatron_trainer(self, modules: list[Any], **options: Any) -> Any:
        from link_cases.megatron_trainer import MegatronTrainer

        return MegatronTrainer(modules, self.device, self._for_megatron, **options)

    def drop(self) -> None:
        self.detach()
        self.trainer = None
        self._for_megatron.undo()

    def use(self, trainer: Any, micro_batches: int, shape: tuple[int, ...]) -> None:
        self.trainer, self.iteration = trainer, 0
        random = torch.Generator().manual_seed(trainer.pipeline[0])
        self.batches: list[Batch] = [tuple(torch.randn(2, *shape, generator=random)) for _ in range(micro_batches)]

    def attach(self) -> None:
        self.hooks = freeride.attach(self.trainer.engine, adapt=True)

    def adapt_without_lending(self) -> None:
        start(self.trainer.engine)

    def name_interfaces(self, names: str) -> None:
        """For the next attach(). The trainer's own transport has chosen already."""
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = names

    def detach(self) -> None:
        if self.hooks:
            self.hooks.detach()
        self.hooks = None

    def train(self, delays_ms: list[list[float]], lends: bool = False) -> list[dict[str, Any]]:
        """An iteration for each list of delays."""
        lending = hooks.attach(self.trainer.engine) if lends and self._is_real else None
        iterations = []
        for delays in delays_ms:
            self.links.set_delays(self.trainer.pipeline, delays)
            start_s = time.perf_counter()
            losses = self.trainer.train(self.batches)
            elapsed_ms, adaptation = (time.perf_counter() - start_s) * 1000, self.adaptation
            plan = adaptation and adaptation.plan
            iterations.append(
                {
                    "number": self.iteration,
                    "ms": elapsed_ms,
                    "losses": losses,
                    "plan": plan.number if plan else 0,
                    "delegated": plan.delegated if plan else [],
                    "facts": adaptation and adaptation.status.facts,
                }
            )
            self.iteration += 1
        if lending:
            lending.detach()
        return iterations

    def idle_s(self, delays_ms: list[list[float]]) -> float:
        """An adapted iteration's time in waits, by the device's own clock."""
        stopwatch, patches = Stopwatch(self._read_device_clock), Patches()
        for holder, name in ((PlannedTransfers, "before"), (torch.distributed, "barrier")):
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


if __name__ == "__main__":
    serve(Rank)
