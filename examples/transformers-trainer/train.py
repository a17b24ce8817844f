"""Teaches a tiny Llama to count, with Hugging Face's Trainer. All that it knows of ddpjob is where the output goes."""

import os
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

GLOBAL_BATCH_SIZE = 16
output = Path(os.environ.get("DDPJOB_OUTPUT_DIR", "output"))

set_seed(0)
config = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(config)
sequences = (torch.randint(32, (320, 1)) + torch.arange(8)) % 32
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]

arguments = TrainingArguments(
    output_dir=str(output),
    per_device_train_batch_size=GLOBAL_BATCH_SIZE // int(os.environ.get("WORLD_SIZE", 1)),
    max_steps=150,
    learning_rate=0.01,
    logging_steps=25,
    save_steps=25,
    save_total_limit=2,
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(model=model, args=arguments, train_dataset=dataset)

# After a fault the script starts again from the top. `resume_from_checkpoint=True` would fail at the first start, and
# on a checkpoint that a kill has cut short. Trainer writes this file last.
whole = [file.parent for file in output.glob("checkpoint-*/trainer_state.json") if file.stat().st_size]
newest = max(whole, key=lambda folder: int(folder.name.removeprefix("checkpoint-")), default=None)
if newest and trainer.is_world_process_zero():
    print(f"resuming from {newest.name}")
trainer.train(resume_from_checkpoint=newest and str(newest))
trainer.save_model(str(output / "model"))

norm = torch.nn.utils.parameters_to_vector(model.parameters()).double().norm().item()
print(f"rank {arguments.process_index} of {arguments.world_size} has learnt weights of norm {norm}")
trainer.accelerator.end_training()
