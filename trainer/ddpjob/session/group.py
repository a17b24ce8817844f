"""The process group: which device a worker uses, and the few things that ranks tell each other outside a step."""

import contextlib
import dataclasses
import itertools
import os
import pickle
import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ddpjob.errors import Error
from ddpjob.linux.names import without_dns
from ddpjob.state.layout import as_bytes, as_tensor
from ddpjob.wire.channel import SOCKET_VARIABLE

_meetings = itertools.count()


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    local_rank: int
    local_size: int
    # More than one only under `data_parallel`.
    devices: tuple[torch.device, ...]
    # Kept, since a script may destroy its process group before it is done with ours.
    _store: Any = field(default=None, compare=False)
    _turns: Counter[str] = field(default_factory=Counter, compare=False)

    @classmethod
    def join(cls, gpus_per_node: int | None, takes_all_gpus: bool = False) -> "Group":
        """`gpus_per_node` is what the job asked for. Outside a job it is None, and a GPU is used if there is one."""
        local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        device = _choose_device(gpus_per_node, local_rank, local_size)
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            store, rank, size = _meet()
            backend, device_id = ("nccl", device) if on_gpu else ("gloo", None)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=device_id)
        others = (
            [torch.device("cuda", index) for index in range(1, torch.cuda.device_count())]
            if on_gpu and takes_all_gpus
            else []
        )
        return cls(dist.get_rank(), dist.get_world_size(), local_rank, local_size, (device, *others), _default_store())

    @classmethod
    def adopt(cls, device: torch.device) -> "Group":
        """The process group that the script has made, or none at all. Collective."""
        if not dist.is_initialized():
            if (workers := int(os.environ.get("WORLD_SIZE", 1))) > 1:
                raise Error(
                    f"this job has {workers} workers, and the script has no process group yet. "
                    "Call ddpjob.protect after torch.distributed.init_process_group."
                )
            return cls(0, 1, 0, 1, (device,))
        if device.type == "cpu" and dist.get_backend() == "nccl":
            device = torch.device("cuda", torch.cuda.current_device())
        group = cls(dist.get_rank(), dist.get_world_size(), 0, 1, (device,), _default_store())
        # A script that starts its own processes sets no LOCAL_WORLD_SIZE, and its ranks share a node's slots anyway.
        nodes = group.exchange(os.environ.get(SOCKET_VARIABLE) or socket.gethostname())
        local_rank = nodes[: group.rank].count(nodes[group.rank])
        return dataclasses.replace(group, local_rank=local_rank, local_size=nodes.count(nodes[0]))

    def for_run(self, number: int) -> "Group":
        """So that `main_first` does not take an earlier run's word for this one's."""
        if number == 1 or self._store is None:
            return self
        return dataclasses.replace(self, _store=dist.PrefixStore(f"run-{number}", self._store))  # type: ignore[attr-defined]

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def store(self) -> Any:
        """For what ranks tell each other without a collective."""
        return self._store

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. Collective. PyTorch's own object collectives need NumPy, which an image may lack."""
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        lengths = [int(length) for length in self._all_gather(torch.tensor([len(data)]))]
        padded = as_tensor(data.ljust(max(lengths), b"\0"))
        return [pickle.loads(as_bytes(part)) for part in self._all_gather(padded)]

    def decide(self, source: int, compute: Callable[[], Any]) -> Any:
        """Runs `compute` on one rank. Every rank gets its value, or raises its Error. Collective."""
        outcome = None
        if self.rank == source:
            try:
                outcome = compute()
            except Error as error:
                outcome = error
        if self.size > 1:
            data = bytearray(pickle.dumps(outcome))
            length = int(self.broadcast(torch.tensor([len(data)]), source))
            buffer = torch.frombuffer(data if self.rank == source else bytearray(length), dtype=torch.uint8)
            outcome = pickle.loads(as_bytes(self.broadcast(buffer, source)))
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def broadcast(self, tensor: torch.Tensor, source: int) -> torch.Tensor:
        """Fills `tensor`, wherever it lives, with that of rank `source`. Collective."""
        if self.size > 1 and tensor.numel():
            travelling = tensor.to(self.device).contiguous()
            dist.broadcast(travelling, source)
            if travelling is not tensor and self.rank != source:
                tensor.copy_(travelling)
        return tensor

    def main_first(self, key: str, action: Callable[[], None]) -> None:
        """Rank 0 acts, and other ranks that call this wait for it. Unlike a barrier, it is safe on rank 0 alone."""
        if self.is_main:
            action()
        if self.size == 1:
            return
        self._turns[key] += 1
        store, turn = self._store, f"ddpjob/{key}/{self._turns[key]}"
        if self.is_main:
            store.set(turn, "done")
        else:
            with contextlib.suppress(dist.DistNetworkError):  # rank 0 hosted the store, and has finished
                store.wait([turn])

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        tensor = tensor.to(self.device)
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor)
        return parts


def _default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _meet() -> tuple[Any, int, int]:
    if "RANK" not in os.environ:
        # Even a lone process gets a group, so that a script's own collectives work on a laptop too.
        return dist.HashStore(), 0, 1  # type: ignore[attr-defined]
    timeout = dist.default_pg_timeout
    # An agent gives the master as an address. Other launchers may give a name.
    with without_dns() if os.environ.get("DDPJOB_NODE_IPS") else contextlib.nullcontext():
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))  # type: ignore[attr-defined]
    # A script may destroy its group between two runs, and the store still has the addresses of that one.
    prefix = f"default_pg{next(_meetings) or ''}"
    return dist.PrefixStore(prefix, store), rank, size  # type: ignore[attr-defined]


def _choose_device(gpus_per_node: int | None, local_rank: int, local_size: int) -> torch.device:
    visible = 0 if gpus_per_node == 0 else torch.cuda.device_count()
    if not visible and not gpus_per_node:
        return torch.device("cpu")
    if visible >= local_size:
        return torch.device("cuda", local_rank)
    fix = "Check the node's driver and container runtime, or start fewer workers"
    if torch.version.cuda is None and torch.version.hip is None:
        fix = f"torch {torch.__version__} is built without CUDA: use an image with a CUDA build"
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        named = len(list(filter(None, chosen.split(","))))
        if named < local_size:
            fix = (
                f"CUDA_VISIBLE_DEVICES={chosen!r} leaves {named} for {local_size} worker(s): change it, or start fewer"
            )
    if not visible:
        raise Error(
            f"the job asked for {gpus_per_node} GPU(s) per node, but this worker finds none, and will not train on "
            f"the CPU instead. {fix}. To train on CPUs, set gpusPerNode: 0."
        )
    raise Error(f"{local_size} workers on this node need a GPU each, but only {visible} can be seen. {fix}.")
