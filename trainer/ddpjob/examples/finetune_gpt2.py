"""Fine-tunes a small language model on a text file. Needs `transformers`, which the extra of that name installs."""

import argparse
import codecs
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import ddpjob

try:
    from transformers import AutoModelForCausalLM, AutoTokenizer
except ImportError:
    raise ddpjob.Error("this example needs one more package: pip install transformers") from None


def read_text(path: Path) -> str:
    try:
        is_utf16 = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return path.read_text(encoding="utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise ddpjob.Error(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ddpjob.Error(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on huggingface.co, or a folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=128, help="per sample")
    parser.add_argument("--batch-size", type=int, default=4, help="per worker")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp", help="fsdp shards it over the workers")
    options = parser.parse_args()

    run = ddpjob.init(seed=0, precision=options.precision, strategy=options.strategy)

    text = read_text(options.text)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < options.tokens:
        raise ddpjob.Error(f"{options.text} has {len(tokens)} tokens. Give more text, or lower --tokens.")
    blocks = tokens[: len(tokens) // options.tokens * options.tokens].view(-1, options.tokens)
    samples: Any = [{"input_ids": block, "labels": block} for block in blocks]

    loader = DataLoader(samples, batch_size=options.batch_size, shuffle=True)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=options.steps)
    model, optimizer, loader, scheduler = run.prepare(model, optimizer, loader, scheduler)

    model.train()
    for batch in run.steps(loader, options.steps):
        loss = model(**batch).loss
        # The loss is a mean over the predicted tokens: all but each sample's first, and those labelled -100.
        run.backward(loss, weight=(batch["labels"][:, 1:] != -100).sum())
        run.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        run.report(loss=loss)
        if run.stepped:
            run.log.info("step %d: loss %.3f", run.step + 1, loss.item())

    path = run.export(model, "model/model.safetensors")
    if run.is_main:
        model.config.save_pretrained(path.parent)
        tokenizer.save_pretrained(path.parent)
        run.log.info("AutoModelForCausalLM.from_pretrained(%r) loads the result", str(path.parent))


if __name__ == "__main__":
    main()
