"""A stock DeepSpeed pipeline, with the one line that FreeRide needs. On two cores:

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 examples/deepspeed_trainer.py --steps 200
"""

import argparse
import itertools

import deepspeed
import torch

import freeride

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU, this saves a minute of compiling
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
layers = [torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Tanh()) for _ in range(8)]
model = deepspeed.PipelineModule(layers, torch.distributed.get_world_size(), loss_fn=torch.nn.MSELoss())
config = {
    "train_micro_batch_size_per_gpu": 256,
    "gradient_accumulation_steps": 4,
    "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

freeride.attach(engine)

inputs = torch.randn(256, 512)
batches = itertools.repeat((inputs, inputs.roll(1, 1).tanh()))
for step in range(1, options.steps + 1):
    loss = engine.train_batch(batches)
    if step % 10 == 0:
        held_out_loss = engine.eval_batch(batches)
        if engine.global_rank == 0:
            print(f"step {step} loss {loss.item()!r} evaluation {held_out_loss.item()!r}")
torch.distributed.barrier()  # without it, gloo now and then aborts a process as it exits
torch.distributed.destroy_process_group()
