"""Stock DeepSpeed in two stages, until it is killed. The first is slow, so the second has the bubbles."""

import itertools
import os
import time

import deepspeed
import torch

RANK = int(os.environ["RANK"])


class Slow(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0.12 if RANK == 0 else 0.04)
        return super().forward(inputs)


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
backend = "nccl" if os.environ["DS_ACCELERATOR"] == "cuda" else "gloo"
torch.manual_seed(0)
deepspeed.init_distributed(backend, init_method=f"file://{os.getcwd()}/rendezvous", rank=RANK, world_size=2)
model = deepspeed.PipelineModule([Slow(8, 8), Slow(8, 8)], 2, loss_fn=torch.nn.MSELoss(), partition_method="uniform")
config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
while True:
    print("loss", engine.train_batch(itertools.repeat((torch.ones(4, 8), torch.zeros(4, 8)))).item())
