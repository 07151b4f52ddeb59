"""The slow-link benchmark's rank, with awkward models and ways to go wrong."""

import gc
import logging
import time
import weakref

import torch
import torch.distributed
from link_cases.rank import Rank, serve
from link_cases.ranks import WIDTH
from link_cases.trainers import DeepSpeedTrainer, SleepingStage, TorchTrainer
from torch import nn

from freeride.adapt import adaptation, coordinator, memory, op_clock
from freeride.hooks.patches import Patches

MICRO_BATCHES = 6
SHAPE = (2, 8, WIDTH)


class AwkwardStage(nn.Module):
    """It draws random numbers, uses one layer twice, and returns a view."""

    def __init__(self, op_ms, ballast_bytes):
        super().__init__()
        self.sleeper, self.norm = SleepingStage(op_ms), nn.LayerNorm(WIDTH)
        self.shared, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.ballast_bytes = ballast_bytes

    def forward(self, state):
        state = self.shared(nn.functional.dropout(self.shared(self.norm(self.sleeper(state))), 0.1))
        if self.ballast_bytes:  # the product keeps all of it until its backward
            state = state * torch.ones(self.ballast_bytes // 4, device=state.device)[:WIDTH]
        return self.last(state)


class TestedRank(Rank, logging.Handler):
    def __init__(self):
        Rank.__init__(self)
        logging.Handler.__init__(self)
        logging.getLogger("freeride").addHandler(self)
        self.warned, self.meddling = [], Patches()
        if torch.distributed.get_backend() == "nccl":
            self._keep_nccl()

    def _keep_nccl(self):
        """The injected links would replace NCCL's transfers, so here a sender sleeps instead."""

        def send(group, tensors, peer, tag):
            time.sleep(self.links._delays_s.get(peer, 0))
            return self.links._send(group, tensors, peer, tag)

        torch.distributed.ProcessGroup.send, torch.distributed.ProcessGroup.recv = send, self.links._receive

    def emit(self, record):
        self.warned.append(record.getMessage())

    def warnings(self):
        return self.warned

    def build(self, kind, replicas=None, op_ms=(2, 2, 2, 2), ballast_bytes=0):
        """With `replicas`, "ddp", "fsdp" or "own", there are two pipelines of two stages."""
        self.meddling.undo()
        torch.manual_seed(0)
        modules = [AwkwardStage(ms, ballast_bytes).to(self.device) for ms in op_ms[: 2 if replicas else 4]]
        if kind == "zero-bubble":  # torch's own split cannot take a view
            modules = [nn.Sequential(module, nn.Tanh()) for module in modules]
        if kind == "deepspeed":
            trainer = DeepSpeedTrainer(modules, MICRO_BATCHES, SHAPE[0])
        elif replicas:
            from torch.distributed.fsdp import fully_shard

            mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "replica"))
            module = modules[self.rank // 2]
            if replicas == "ddp":
                module = nn.parallel.DistributedDataParallel(module, process_group=mesh.get_group("replica"))
            else:
                fully_shard(module, mesh=mesh["replica"])
            trainer = TorchTrainer(kind, module, MICRO_BATCHES, self.device, mesh.get_group("stage"))
        else:
            trainer = TorchTrainer(kind, modules[self.rank], MICRO_BATCHES, self.device)
        self.use(trainer, MICRO_BATCHES, SHAPE)
        self.warned.clear()

    def on(self, ranks, order, **arguments):
        return getattr(self, order)(**arguments) if self.rank in ranks else None

    def train_replicas(self, delays_ms_by_replica):
        return self.train([delays_ms_by_replica[self.trainer.pipeline[0]]])

    def evaluate(self):
        return self.trainer.evaluate(self.batches)

    def reshape(self):
        self.trainer.engine.reset_activation_shape()
        self.batches = [tuple(part.repeat(1, 2, 1) for part in batch) for batch in self.batches]

    def leftovers(self):
        """What is still wrapped."""
        holders = [self.trainer.engine, getattr(self.trainer, "_stage", self)]
        names = ("_step_microbatches", "forward_one_chunk", "_exec_schedule", "reset_activation_shape")
        return [name for holder in holders for name in names if name in vars(holder)]

    def drop_trainer(self):
        """Whether the module is freed, with no detach."""
        module = weakref.ref(self.trainer.module)
        self.trainer = self.hooks = self.adaptation = None
        for _ in range(20):  # a report may still be under way
            gc.collect()
            if module() is None:
                return True
            time.sleep(0.1)
        return False

    def skew_clock(self):
        def now_ms():
            return time.monotonic() * 1000 + (-1) ** self.rank * self.rank * 3_600_000

        for module in (op_clock, coordinator):
            self.meddling.set(module, "now_ms", now_ms)

    def lose_patience(self):
        self.meddling.set(adaptation, "PATIENCE_S", 0.3)

    def pose_as_new_torch(self):
        self.meddling.set(torch, "__version__", "3.0.0")

    def break_monitor(self):
        self.meddling.set(op_clock.OpClock, "spans", lambda *_: 1 / 0)

    def leave_memory(self, spare_bytes):
        """Beyond the peak so far."""
        if self.device.type == "cuda":
            allowed_bytes = torch.cuda.max_memory_reserved() + spare_bytes
            torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
        else:
            peak_bytes = memory.HostGauge().peak_bytes()
            self.meddling.set(memory.HostGauge, "peak_bytes", lambda _: peak_bytes)
            self.meddling.set(memory.HostGauge, "limit_bytes", lambda _: peak_bytes + spare_bytes)

    def exchange(self, delay_ms, count):
        """Rank 0 sends a burst to rank 1, and gets one back. Returns when each was sent, and when each arrived."""
        self.links.set_delays(range(self.ranks), [delay_ms, 0, 0])
        times_s = {"sent": [], "arrived": []}
        for sender in (0, 1) if self.rank < 2 else ():
            for _ in range(count):
                if self.rank == sender:
                    times_s["sent"].append(time.monotonic())
                    torch.distributed.send(torch.zeros(1), 1 - sender)
                else:
                    torch.distributed.recv(torch.zeros(1), sender)
                    times_s["arrived"].append(time.monotonic())
        return times_s


if __name__ == "__main__":
    serve(TestedRank)
