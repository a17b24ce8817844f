"""A workload under Ray Train, on a Ray instance of its own. Its one argument is the config, as JSON.

It reports only with a checkpoint, since Ray's `report` makes all workers wait for each other.
"""

import json
import sys
import tempfile
from pathlib import Path

import ray
import ray.train
import ray.train.torch
import torch
import workloads
from torch.utils.data import DataLoader


def train(config: dict) -> None:
    rank, every = ray.train.get_context().get_world_rank(), config["save_steps"]
    model, optimizer, dataset, batch_size, loss_of = workloads.build(config)
    step = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, moments, step = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    replica = ray.train.torch.prepare_model(model)
    loader = ray.train.torch.prepare_data_loader(DataLoader(dataset, batch_size, shuffle=config["shuffle"]))
    log = workloads.StepLog(config, rank)

    # A resume starts its epoch anew, but counts on from the checkpoint: it pays nothing to find its place in the data.
    for epoch in range(step // len(loader), config["epochs"]):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            log.begin()
            loss = loss_of(replica(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            log.end(step)
            if every and step % every == 0:
                checkpoint = None
                if rank == 0:
                    folder = tempfile.mkdtemp()
                    torch.save((model.state_dict(), optimizer.state_dict(), step), Path(folder, "state.pt"))
                    checkpoint = ray.train.Checkpoint.from_directory(folder)
                in_background = ray.train.CheckpointUploadMode.ASYNC
                ray.train.report({"loss": loss.item()}, checkpoint, checkpoint_upload_mode=in_background)
    if rank == 0:
        torch.save(model.state_dict(), Path(config["folder"], "model.pt"))


config = json.loads(sys.argv[1])
ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
ray.train.torch.TorchTrainer(
    train,
    train_loop_config=config,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(
        storage_path=config["folder"],
        failure_config=ray.train.FailureConfig(max_failures=config["restarts"]),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
    ),
).fit()
