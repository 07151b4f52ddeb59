"""A transformers Trainer that keeps two checkpoints: DEVICE STEPS. After each save, it idles until a line comes in."""

import hashlib
import select
import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import freeride

device, steps = sys.argv[1], int(sys.argv[2])


class Idles(TrainerCallback):
    def on_save(self, args, state, control, **_):
        checkpoint = Path(f"out/checkpoint-{state.global_step}")
        files = sorted(checkpoint.iterdir())
        digests = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files]
        Path(f"saved-{checkpoint.name}").write_text("".join(digests))
        is_told_to_go_on = False
        while not is_told_to_go_on:
            with freeride.bubble(device):
                is_told_to_go_on = bool(select.select([0], [], [], 0.05)[0])
        sys.stdin.buffer.raw.readline()


model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (16, 8))]
arguments = TrainingArguments("out", max_steps=steps, save_steps=1, save_total_limit=2, use_cpu=True, report_to=[])
Trainer(model, arguments, train_dataset=rows, callbacks=[Idles()]).train()
