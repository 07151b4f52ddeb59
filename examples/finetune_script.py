"""A plain Hugging Face fine-tuning script that knows nothing of FreeRide. Run it in bubbles with

freeride submit -- python examples/finetune_script.py --model distilbert/distilgpt2 --out tuned
"""

import argparse
from pydoc_data.topics import topics

import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--out", required=True)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--length", type=int, default=512)
options = parser.parse_args()


class PrintLoss(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            print(f"step {state.global_step} loss {logs['loss']}", flush=True)


tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer("\n".join(topics.values())).input_ids
passages = [tokens[start : start + options.length] for start in range(0, len(tokens) - options.length, options.length)]
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(options.model),
    transformers.TrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        dataloader_drop_last=True,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    ),
    train_dataset=[{"input_ids": passage, "labels": passage} for passage in passages],
    callbacks=[PrintLoss()],
)
trainer.train()
trainer.save_model()
