"""A workload under torchft, with one replica for each worker. Its one argument is the config, as JSON.

It needs no checkpoint: a restarted replica gets the state from the other, which meanwhile trains on alone.
"""

import json
import os
import subprocess
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
import workloads
from torch.utils.data import DataLoader
from torchft._torchft import LighthouseServer
from torchft.checkpointing.pg_transport import PGTransport

HOST, TIMEOUT = "127.0.0.1", timedelta(seconds=5)


def train(config: dict, replica: int) -> None:
    model, optimizer, dataset, batch_size, loss_of = workloads.build(config)
    store, group = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False), torchft.ProcessGroupGloo(TIMEOUT)

    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=HOST,
        store_port=store.port,
        replica_id=f"replica{replica}",
        hostname=HOST,
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
        init_sync=False,
    )
    managed = torchft.Optimizer(manager, optimizer)
    log = workloads.StepLog(config, replica)
    while True:
        for x, y in DataLoader(dataset, batch_size, shuffle=True):
            log.begin()
            step = manager.current_step()
            managed.zero_grad()
            loss_of(model(x), y).backward()
            # Not through torchft's DDP, whose hook fails an assertion when a peer dies. Both replicas would be lost.
            for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
                work.wait()
            managed.step()
            if manager.current_step() == step + 1:  # or the step has failed, or has only fetched the state
                log.end(step + 1)


def keep_alive(replica: int) -> None:
    while True:
        subprocess.run([sys.executable, *sys.argv, str(replica)])


config = json.loads(sys.argv[1])
if sys.argv[2:]:
    train(config, int(sys.argv[2]))
lighthouse = LighthouseServer(f"{HOST}:0", 1, join_timeout_ms=100, quorum_tick_ms=10, heartbeat_timeout_ms=500)
os.environ["TORCHFT_LIGHTHOUSE"] = f"http://{HOST}:{lighthouse.address().rpartition(':')[2]}"
for index in range(config["workers"]):
    threading.Thread(target=keep_alive, args=(index,)).start()
threading.Event().wait()
