"""A small GPT-2 under Hugging Face's Trainer, written as people do for torchrun. Its argument is the config."""

import json
import os
import sys

import torch
import workloads
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

config = json.loads(sys.argv[1])
log = workloads.StepLog(config, int(os.environ["RANK"]))


class Timing(TrainerCallback):
    def on_step_begin(self, *_, **__):
        log.begin()

    def on_step_end(self, args, state, control, **_):
        log.end(state.global_step)


set_seed(0)
model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_layer=2, n_embd=128, n_head=4, vocab_size=512))
if config["lora"]:
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(512, (4096, 64))]
arguments = TrainingArguments(
    "trainer",
    use_cpu=True,
    max_steps=10**6,
    save_steps=config["save_steps"],
    save_total_limit=2,
    report_to="none",
    disable_tqdm=True,
    ddp_find_unused_parameters=False,
)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Timing()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("trainer") if os.path.isdir("trainer") else None)  # noqa: PTH112
