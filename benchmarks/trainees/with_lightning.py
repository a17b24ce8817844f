"""A workload under Lightning, the same file for ddpjob and for torchrun. Its one argument is the config, as JSON."""

import json
import os
import sys

import lightning
import workloads
from torch.utils.data import DataLoader

config = json.loads(sys.argv[1])
work, log = workloads.build(config), workloads.StepLog(config, int(os.environ["RANK"]))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = work.model

    def on_train_batch_start(self, *_):
        log.begin()

    def training_step(self, batch, _):
        self.log("loss", loss := work.loss(self.model(batch[0]), batch[1]))
        return loss

    def on_train_batch_end(self, *_):
        log.end(self.global_step)

    def configure_optimizers(self):
        return work.optimizer


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=config["epochs"], **quiet)
trainer.fit(Module(), DataLoader(work.dataset, work.batch_size, shuffle=True))
