"""Two stages of a stock torch pipeline, with one micro-batch, whose passes only sleep. It never mentions FreeRide."""

import os
import time

import torch
from torch.distributed import pipelining

FORWARD_S, BACKWARD_S = 0.02, 0.04


class Layer(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(FORWARD_S)
        outputs = super().forward(inputs)
        if outputs.requires_grad:
            outputs.register_hook(lambda _: time.sleep(BACKWARD_S))
        return outputs


rank = int(os.fork() == 0)
os.environ |= {"FREERIDE_DEVICE": f"cpu:{rank}", "GLOO_SOCKET_IFNAME": "lo"}
torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)
stage = pipelining.PipelineStage(Layer(4, 4), rank, 2, torch.device("cpu"))
schedule, rows = pipelining.ScheduleGPipe(stage, 1, torch.nn.functional.mse_loss), torch.ones(2, 4)
for _ in range(25):
    schedule.step(target=rows) if rank else schedule.step(rows)
    torch.distributed.barrier()
os._exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
