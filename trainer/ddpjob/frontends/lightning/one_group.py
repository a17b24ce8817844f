"""Makes all the job's workers train one model. Left alone, a default Trainer on CPUs trains a separate copy in each.

So this module fills in `devices` and `num_nodes` from the job, and refuses values that do not fit it. It does that in
`fit`, and not when the Trainer is made, because a Trainer that only predicts may well be meant for one worker.
"""

import functools
import os
from typing import Any

from ddpjob.errors import Error
from ddpjob.frontends.lightning.parts import is_a

_OPTIONS = "_ddpjob_options"


def remember_options(connector_class: Any) -> None:
    """A Trainer does not keep what it was given, so a default looks like a choice afterwards."""
    original = connector_class.__init__

    @functools.wraps(original)
    def init(connector: Any, *arguments: Any, **options: Any) -> None:
        original(connector, *arguments, **options)
        setattr(connector, _OPTIONS, options)

    connector_class.__init__ = init


def widen(trainer: Any) -> None:
    """Fills in `devices` and `num_nodes` from the job, where the script has left them open."""
    connector, strategy, (per_node, nodes) = trainer._accelerator_connector, trainer.strategy, _shape()
    options = getattr(connector, _OPTIONS, {})
    has_any_devices = options.get("devices") == "auto"
    devices = per_node if has_any_devices and is_a(trainer.accelerator, "CPUAccelerator") else trainer.num_devices
    if devices != per_node or trainer.num_nodes not in (1, nodes) or _size(trainer) == per_node * nodes:
        return
    if is_a(strategy, "ParallelStrategy") and not starts_processes(strategy):
        if devices != trainer.num_devices:
            strategy.parallel_devices = trainer.accelerator.get_parallel_devices(devices)
        strategy.num_nodes = nodes
        strategy._configure_launcher()  # it has its own copy of both numbers
    elif has_any_devices and options.get("strategy") == "auto":
        flags = {"benchmark": None, "deterministic": None}  # they are set, and the script may have changed them since
        wider = {**options, **flags, "devices": devices, "num_nodes": nodes}
        trainer._accelerator_connector = type(connector)(**wider)


def check(trainer: Any) -> None:
    per_node, nodes = _shape()
    workers, fix = per_node * nodes, f"Pass devices={per_node} and num_nodes={nodes} to the Trainer"
    if workers > 1 and is_a(trainer.strategy, "SingleDeviceStrategy"):
        raise Error(
            f"this job has {workers} workers, and Lightning would train a separate copy of the model in each. {fix}, "
            "with strategy='ddp'. If the copies are meant, set protect: 'off'."
        )
    is_parallel = is_a(trainer.strategy, "DDPStrategy", "ModelParallelStrategy")
    if is_parallel and not starts_processes(trainer.strategy) and _size(trainer) != workers:
        raise Error(
            f"this job has {workers} worker(s), and the Trainer has devices={trainer.num_devices} and "
            f"num_nodes={trainer.num_nodes}. {fix}, or give the job one worker for each device."
        )


def starts_processes(strategy: Any) -> bool:
    if strategy.launcher is None:
        return False
    is_spawning = getattr(strategy, "_start_method", "popen") != "popen"
    return is_spawning or not strategy.cluster_environment.creates_processes_externally


def _size(trainer: Any) -> int:
    return int(trainer.num_devices * trainer.num_nodes)


def _shape() -> tuple[int, int]:
    """Workers per node, and nodes."""
    workers = int(os.environ.get("WORLD_SIZE", 1))
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", workers))
    return per_node, workers // per_node
