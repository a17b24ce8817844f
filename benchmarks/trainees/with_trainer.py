"""A workload under Hugging Face's Trainer, the same file for ddpjob and for torchrun. Its argument is the config."""

import json
import os
import sys
from pathlib import Path

import torch
import workloads
from transformers import Trainer, TrainerCallback, TrainingArguments

config = json.loads(sys.argv[1])
work, log = workloads.build(config), workloads.StepLog(config, int(os.environ["RANK"]))


class WithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = work.model

    def forward(self, x, labels):
        return {"loss": work.loss(self.model(x), labels)}


class Timing(TrainerCallback):
    def on_step_begin(self, *_, **__):
        log.begin()

    def on_step_end(self, args, state, control, **_):
        log.end(state.global_step)


def collate(examples):
    return dict(zip(("x", "labels"), torch.utils.data.default_collate(examples), strict=True))


arguments = TrainingArguments(
    "trainer",
    use_cpu=True,
    per_device_train_batch_size=work.batch_size,
    logging_steps=10,
    max_steps=10**6,
    save_strategy="steps" if config["save_steps"] else "no",
    save_steps=config["save_steps"] or 500,
    save_total_limit=2,
    report_to="none",
    disable_tqdm=True,
    ddp_find_unused_parameters=False,
)
# This file is written last. `get_last_checkpoint` would take a folder that a kill has cut short.
whole = [file.parent for file in Path("trainer").glob("*/trainer_state.json") if file.read_text().endswith("}\n")]
last = max(whole, key=lambda folder: int(folder.name.partition("-")[2]), default=None)
Trainer(WithLoss(), arguments, collate, work.dataset, callbacks=[Timing()]).train(last and str(last))
