"""Refuses the jobs and calls that Hogwild cannot support, each with a message that says why and what to change."""

from typing import NoReturn

import torch

from ddpjob.errors import Error
from ddpjob.frontends.loop.models import Mode
from ddpjob.session.group import Group

MAX_PROCESSES = 256


def refuse(call: str) -> NoReturn:
    raise Error(f"run.{call} cannot be called in a Hogwild process. Call it after run.hogwild.")


def refuse_unless_possible(group: Group, mode: Mode, train: object, model: object, processes: int) -> None:
    if not callable(train) or not isinstance(model, torch.nn.Module):
        raise Error("run.hogwild takes a function and then a model: run.hogwild(train, model, processes=4).")
    if processes > MAX_PROCESSES:
        raise Error(f"processes is {processes}. Hogwild runs up to {MAX_PROCESSES}, and gains nothing past the cores.")
    if group.size > group.local_size:
        raise Error("Hogwild's processes share one machine's memory, and this job has several nodes. Set nodes to 1.")
    if group.size > 1:
        raise Error(
            f"Hogwild starts its own processes, and this job has {group.size} workers. Set workersPerNode to 1."
        )
    if group.device.type != "cpu" or not all(parameter.is_cpu for parameter in model.parameters()):
        raise Error(
            "Hogwild needs its model in the CPU's shared memory, and a fork cannot use CUDA. "
            "Set gpusPerNode to 0, or CUDA_VISIBLE_DEVICES to '', or train with DDP."
        )
    if mode.half is not None:
        raise Error("Hogwild trains in full precision. Leave out precision= in ddpjob.init.")
