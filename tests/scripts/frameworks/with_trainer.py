"""A Trainer script with dropout and a random collator. Each argument turns on one more thing that people use."""

import hashlib
import os
import random
import sys
from pathlib import Path

import numpy
import torch
import transformers
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

uses = set(sys.argv[1:])
results = Path(os.environ["RESULTS"])
transformers.set_seed(0)
texts = [torch.randint(3, 32, (random.randint(4, 8),)).tolist() for _ in range(66)]
rows = [{"input_ids": text} for text in texts[:54]]
held_out = [{"input_ids": text} for text in texts[54:]]
losses = []


def collate(examples):
    tokens = torch.tensor([each["input_ids"] + [0] * (8 - len(each["input_ids"])) for each in examples])
    noisy = tokens.masked_fill(torch.rand(tokens.shape) < 0.15, 1)
    noisy[:, random.randrange(8)] = numpy.random.randint(3, 32)
    return {"input_ids": noisy, "attention_mask": (tokens != 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


def own_part(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).cpu()


class Averaging(TrainerCallback):
    """It offers no way to save its state."""

    def __init__(self):
        self.steps, self.is_new_epoch = 0, False

    def on_train_begin(self, args, state, control, model, **_):
        self.average = {name: each.detach().clone() for name, each in model.named_parameters() if each.requires_grad}

    def on_epoch_begin(self, args, state, control, **_):
        self.is_new_epoch = True

    def on_step_end(self, args, state, control, model, **_):
        self.steps += 1
        for name, each in model.named_parameters():
            if name in self.average:
                self.average[name].lerp_(each.detach(), (1 + self.is_new_epoch) / (self.steps + 1))
        self.is_new_epoch = False

    def on_log(self, args, state, control, logs, **_):
        losses.append(logs.get("loss", 0))


if "seq2seq" in uses:
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    )
elif uses & {"loaded_as_fsdp", "loaded_as_tp"}:
    from transformers.distributed import DistributedConfig

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.distributed.init_process_group("nccl" if "gpu" in uses else "gloo")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained(
        base := results / "base"
    )
    torch.distributed.barrier()
    size = {"fsdp_size" if "loaded_as_fsdp" in uses else "tp_size": int(os.environ["WORLD_SIZE"])}
    model = transformers.LlamaForCausalLM.from_pretrained(base, distributed_config=DistributedConfig(**size))
else:
    sizes = {"n_embd": 192 if "lora" in uses else 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=32, bos_token_id=2, eos_token_id=2, **sizes)
    )
if "lora" in uses:
    import peft

    lora = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)

options = {
    "output_dir": str(results / "trainer"),
    "use_cpu": not uses & {"gpu", "no_use_cpu"},
    "full_determinism": "gpu" in uses,
    "per_device_train_batch_size": 3,
    "num_train_epochs": int(os.environ.get("EPOCHS", 3)),
    "learning_rate": float(os.environ.get("LEARNING_RATE", 0.01)),
    "warmup_steps": 2,
    "logging_steps": 4,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": "bar" not in uses,
    "bf16": "bf16" in uses,
    "fp16": "fp16" in uses,
    "ddp_find_unused_parameters": False,
    "dataloader_pin_memory": "gpu" in uses,
}
callbacks = [averaging := Averaging()]
if "accumulation" in uses:
    options |= {"gradient_accumulation_steps": 2, "logging_strategy": "epoch", "num_train_epochs": 5}
if "best" in uses:
    options |= {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 5, "save_steps": 5}
    options |= {"load_best_model_at_end": True, "save_total_limit": None if "keeps_all" in uses else 1}
if "by_epoch" in uses:
    options |= {"eval_strategy": "epoch", "save_strategy": "epoch", "eval_on_start": True}
if "early_stopping" in uses:
    options |= {"num_train_epochs": 6, "metric_for_best_model": "loss", "greater_is_better": False}
    callbacks.append(EarlyStoppingCallback(early_stopping_patience=4, early_stopping_threshold=1.0))
if "group_by_length" in uses:
    is_4 = transformers.__version__.startswith("4")
    options |= {"group_by_length": True} if is_4 else {"train_sampling_strategy": "group_by_length"}
if "processes" in uses:
    options |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": "stream" not in uses}
if "stream" in uses:
    import datasets

    rows = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=8)
    options["max_steps"] = 26
if "fsdp" in uses:
    files = "FULL_STATE_DICT" if "gpu" in uses else "SHARDED_STATE_DICT"  # on CPUs the former hangs in plain Trainer
    options |= {"fsdp": True, "fsdp_config": {"version": 2, "reshard_after_forward": True, "state_dict_type": files}}
if "fsdp" in uses and "gpu" not in uses:
    # Accelerate shards only on GPUs. This takes it past that one test, and all that follows is its own code.
    from accelerate import state

    plain_init = state.AcceleratorState.__init__

    def init(own, *arguments, fsdp_plugin=None, **more):
        plain_init(own, *arguments, **more)
        if fsdp_plugin is not None:
            own.distributed_type, own.fsdp_plugin = state.DistributedType.FSDP, fsdp_plugin

    state.AcceleratorState.__init__ = init
if "undispatched" in uses:
    options["accelerator_config"] = {"dispatch_batches": False}

parts = {"model": model, "train_dataset": rows, "eval_dataset": held_out, "data_collator": collate}
if "seq2seq" in uses:
    arguments = transformers.Seq2SeqTrainingArguments(**options, predict_with_generate=True, generation_max_length=3)
    trainer = transformers.Seq2SeqTrainer(args=arguments, callbacks=callbacks, **parts)
elif "sft" in uses:
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(32)}, "1"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    parts |= {name: datasets.Dataset.from_list(parts[name]) for name in ("train_dataset", "eval_dataset")}
    trainer = trl.SFTTrainer(args=trl.SFTConfig(**options), callbacks=callbacks, processing_class=tokenizer, **parts)
else:
    trainer = Trainer(args=TrainingArguments(**options), callbacks=callbacks, **parts)

folder = trainer.args.output_dir
is_resuming = "resumes_itself" in uses and Path(folder).is_dir()
outputs = [trainer.train(is_resuming and transformers.trainer_utils.get_last_checkpoint(folder))]
history = list(trainer.state.log_history)
if "twice" in uses:
    print("between")
    # The second training depends on all that the first has left behind.
    rate = trainer.evaluate()["eval_loss"] * history[-2]["step"] * random.random() / 5000
    outputs.append(trainer.train())
    print("before the last")
    history += trainer.state.log_history
    arguments = TrainingArguments(**options | {"learning_rate": rate, "num_train_epochs": 1})
    vars(model).pop("_is_accelerate_prepared", None)  # or there would be no DDP
    trainer = Trainer(args=arguments, callbacks=callbacks, **parts)
    outputs.append(trainer.train())
    history += trainer.state.log_history
print("after")

best = trainer.state.best_model_checkpoint
is_main = trainer.is_world_process_zero()
weights_file = "pytorch_model_fsdp_0/__0_0.distcp" if "fsdp" in uses and "gpu" not in uses else "*model.safetensors"
result = {
    "weights": {key: own_part(tensor) for key, tensor in model.state_dict().items()},
    "average": {key: own_part(tensor) for key, tensor in averaging.average.items()},
    "history": [
        {key: value for key, value in line.items() if not key.endswith(("runtime", "second", "time"))}
        for line in history
    ],
    "best": best and Path(best).name,
    "best file": best and is_main and hashlib.sha256(next(Path(best).glob(weights_file)).read_bytes()).digest(),
    "checkpoints": is_main and sorted(each.name for each in Path(folder).glob("checkpoint-*")),
    "outputs": [(each.global_step, each.training_loss) for each in outputs],
    "losses": losses,
    "draws": [random.random(), numpy.random.rand(), torch.rand(1).item()],
}
torch.save(result, results / f"rank-{trainer.args.process_index}.pt")
