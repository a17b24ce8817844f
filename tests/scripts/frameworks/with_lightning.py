"""A Lightning script with dropout and a random collator. Each argument turns on one more thing that people use."""

import importlib
import os
import random
import sys
from pathlib import Path

import numpy
import torch
import torchmetrics
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

uses = set(sys.argv[1:])
pl = importlib.import_module("pytorch_lightning" if "old_name" in uses else "lightning.pytorch")
results = Path(os.environ["RESULTS"])
workers, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
pl.seed_everything(0, verbose=False)
texts = torch.randint(2, 32, (66, 8))
rows, held_out = list(texts[:54]), list(texts[54:])


def collate(examples):
    tokens = torch.stack(examples)
    noisy = tokens.masked_fill(torch.rand(tokens.shape) < 0.15, 1)
    noisy[:, random.randrange(8)] = numpy.random.randint(2, 32)
    return noisy, tokens[:, 0] % 4


def own_part(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).cpu()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows[int(os.environ["RANK"]) :: workers])


def loader_of(data, **options):
    if uses & {"processes", "persistent"}:
        options |= {"num_workers": 1, "persistent_workers": "persistent" in uses}
    return DataLoader(data, batch_size=3, collate_fn=collate, **options)


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.loads = 0

    def train_dataloader(self):
        self.loads += 1
        if "stream" in uses:
            return loader_of(Stream())
        if "combined" in uses:
            return {"long": loader_of(rows, shuffle=True), "short": loader_of(rows[:30], shuffle=True)}
        return loader_of(random.sample(rows, 54 - 6 * (self.loads % 2)) if "reload" in uses else rows, shuffle=True)

    def val_dataloader(self):
        return loader_of(random.sample(held_out, 6) if "reload" in uses else held_out)

    test_dataloader = val_dataloader


class Model(pl.LightningModule):
    def __init__(self, rate, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = "manual" not in uses
        self.embedding, self.head = torch.nn.Embedding(32, width), torch.nn.Linear(width, 4)
        self.body = torch.nn.Sequential(torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)
        kinds = [torchmetrics.Precision, torchmetrics.Recall]
        self.scores = torchmetrics.MetricCollection(
            [each("multiclass", num_classes=4, sync_on_compute=False) for each in kinds]
        )
        self.losses, self.means, self.scale = [], [], 1.0

    def configure_model(self):
        if "fsdp" in uses and not isinstance(self.head, FSDPModule):
            for module in (self.embedding, self.body, self.head):
                fully_shard(module, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens).mean(1)))

    def on_train_epoch_start(self):
        if 0 < self.current_epoch < 20:  # a long run must keep a loss to learn from
            self.scale *= 0.9 + self.means[-1] / 100

    def training_step(self, batch, index):
        tokens, labels = map(torch.cat, zip(*batch.values(), strict=True)) if "combined" in uses else batch
        logits = self(tokens)
        loss = torch.nn.functional.cross_entropy(logits, labels) * self.scale
        self.accuracy(logits, labels)
        self.scores.update(logits, labels)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.losses.append(loss.detach())
        if "manual" in uses:
            self.manual_backward(loss)
            for optimizer in self.optimizers()[: 1 + (index % 3 == 2)]:
                optimizer.step()
                optimizer.zero_grad()
            self.lr_schedulers().step()
        return loss

    def on_train_epoch_end(self):
        self.means.append(torch.stack(self.losses).mean().item())
        self.losses.clear()
        self.log_dict(self.scores.compute())
        self.scores.reset()

    def validation_step(self, batch, _):
        self.log("val_loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        if "manual" in uses:
            first = torch.optim.Adam([*self.embedding.parameters(), *self.body.parameters()], self.hparams.rate)
            return [first, torch.optim.SGD(self.head.parameters(), 0.1, 0.9)], [lr_scheduler.StepLR(first, 4, 0.8)]
        if "zero" in uses:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=self.hparams.rate)
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate, weight_decay=0.01)
        if "plateau" in uses:
            schedule = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)}
        elif "one_cycle" in uses:
            steps = self.trainer.estimated_stepping_batches
            schedule = {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, steps), "interval": "step"}
        else:
            schedule = {"scheduler": lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)}
        return {"optimizer": optimizer, "lr_scheduler": {**schedule, "monitor": "val_loss"}}


class Averaging(pl.Callback):
    """It offers no way to save its state."""

    def __init__(self):
        self.batches, self.mean = 0, torchmetrics.MeanMetric(sync_on_compute=False)

    def on_fit_start(self, trainer, model):
        self.average = {name: each.detach().clone() for name, each in model.named_parameters()}

    def on_train_batch_end(self, trainer, model, output, *_):
        self.batches += 1
        self.mean.update(output["loss"].cpu())
        for name, each in model.named_parameters():
            self.average[name].lerp_(each.detach(), 1 / (self.batches + 1))


class History(pl.loggers.Logger):
    name, version = "history", 0

    def __init__(self):
        super().__init__()
        self.lines = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.lines.append({"step": step, **metrics})


history = History()
callbacks = [averaging := Averaging()]
options = {
    "default_root_dir": results / "lightning",
    "accelerator": "gpu" if "gpu" in uses else "cpu",
    "deterministic": "gpu" in uses,
    "max_epochs": int(os.environ.get("EPOCHS", 3)),
    "logger": "no_logger" not in uses and [history],
    "log_every_n_steps": 2,
    "enable_progress_bar": "bar" in uses,
    "enable_model_summary": False,
}
if "default" not in uses:
    options |= {"devices": per_node, "num_nodes": workers // per_node}
if "fsdp" in uses:
    options["strategy"] = pl.strategies.ModelParallelStrategy(workers, 1, save_distributed_checkpoint=False)
if "bar" in uses:
    options["logger"].insert(0, pl.loggers.CSVLogger(options["default_root_dir"]))
    callbacks.append(pl.callbacks.LearningRateMonitor())
if "accumulation" in uses:
    options |= {"accumulate_grad_batches": 2, "max_epochs": 5, "gradient_clip_val": 0.5}
if "bf16" in uses:
    options["precision"] = "bf16-mixed"
if "scaler" in uses:
    device = "cuda" if "gpu" in uses else "cpu"
    scaler = torch.amp.GradScaler(device, init_scale=2.0**10, growth_interval=3)
    options["plugins"] = pl.plugins.MixedPrecision("16-mixed", device, scaler)
if "interval" in uses:
    options["val_check_interval"] = 4
if "rare_validation" in uses:
    options |= {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}
if "max_steps" in uses:
    options |= {"max_steps": 25, "max_epochs": None}
if "reload" in uses:
    options |= {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 5, "limit_train_batches": 0.7}
if "best" in uses:
    name = "best" if "one_name" in uses else None
    top = 1 if "twice" in uses else 2
    callbacks.append(pl.callbacks.ModelCheckpoint(filename=name, monitor="val_loss", save_top_k=top, save_last=True))
if "early_stopping" in uses:
    options["max_epochs"] = 9
    callbacks.append(pl.callbacks.EarlyStopping("val_loss", min_delta=9, patience=5 if "interval" in uses else 2))

model, data = Model(float(os.environ.get("LEARNING_RATE", 0.01))), Data()
trainer = pl.Trainer(callbacks=list(callbacks), **options)
if "tuner" in uses:
    pl.tuner.Tuner(trainer).lr_find(model, data, num_training=2, update_attr=False)
trainer.fit(model, data, ckpt_path=os.environ.get("CKPT_PATH"))
outputs = [dict(trainer.callback_metrics)]
if "twice" in uses:
    print("between")
    # The later trainings depend on all that the first has left behind.
    outputs += trainer.test(datamodule=data, ckpt_path="best", verbose=False)
    trainer.fit_loop.max_epochs += 2
    trainer.fit(model, data)
    print("before the last")
    outputs += trainer.validate(model, data, verbose=False)
    model.hparams.rate = outputs[1]["val_loss"] * random.random() / 100
    if "fsdp" in uses:
        options["strategy"] = pl.strategies.ModelParallelStrategy(workers, 1, save_distributed_checkpoint=False)
    trainer = pl.Trainer(callbacks=[averaging], **options | {"max_epochs": 1})
    trainer.fit(model, loader_of(rows, shuffle=True), loader_of(held_out))
    outputs.append(dict(trainer.callback_metrics))
print("after")

trainer.strategy.barrier()
saver, is_main = trainer.checkpoint_callback, trainer.is_global_zero
files = sorted(Path(saver.dirpath).iterdir()) if is_main else []
stored = {each.name: torch.load(each, "cpu", weights_only=False) for each in files}
result = {
    "weights": {key: own_part(tensor) for key, tensor in model.state_dict().items()},
    "average": {key: own_part(tensor) for key, tensor in averaging.average.items()},
    "means": [*model.means, averaging.mean.compute()],
    "history": history.lines,
    "csv": [each.read_text() for each in Path(options["default_root_dir"]).rglob("metrics.csv") if is_main],
    "best": [Path(saver.best_model_path).name, saver.best_model_score],
    "checkpoints": {name: [each["state_dict"], each["loops"]["fit_loop"]] for name, each in stored.items()},
    "outputs": outputs,
    "place": [trainer.current_epoch, trainer.global_step, trainer.should_stop],
    "scaler": trainer.precision_plugin.state_dict(),
    "draws": [random.random(), numpy.random.rand(), torch.rand(1).item()],
}
torch.save(result, results / f"rank-{os.environ['RANK']}.pt")
