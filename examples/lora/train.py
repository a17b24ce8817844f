"""Fine-tunes distilgpt2 on a text file, with LoRA under TRL's SFTTrainer. It knows nothing of ddpjob."""

import argparse
import hashlib
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="each paragraph is one example")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--tokens", type=int, default=32, help="of an example, at most")
parser.add_argument("--output", default="adapter")
options = parser.parse_args()

paragraphs = [" ".join(each.split()) for each in options.text.read_text(encoding="utf-8-sig").split("\n\n")]
set_seed(0)
trainer = SFTTrainer(
    "distilbert/distilgpt2",
    train_dataset=Dataset.from_dict({"text": [each for each in paragraphs if each]}),
    peft_config=LoraConfig(r=4, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"),
    args=SFTConfig(
        output_dir=options.output,
        max_steps=options.steps,
        max_length=options.tokens,
        per_device_train_batch_size=2,
        learning_rate=0.002,
        logging_steps=5,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
        report_to="none",
    ),
)
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    adapter = Path(options.output, "adapter_model.safetensors").read_bytes()
    print(f"the adapter's checksum is {hashlib.sha256(adapter).hexdigest()[:16]}")
