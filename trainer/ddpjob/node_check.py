"""Tests one GPU or CPU of a node, so that the operator can keep a faulty machine out of a job.

The agent runs this program once for each device. It times the matrix product of `ddpjob doctor`, and then an all-reduce
with another node. It only measures: the operator compares the nodes' results, and decides.
"""

import dataclasses
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from ddpjob import doctor
from ddpjob.agent.spawn import processes
from ddpjob.errors import Error, headline_of
from ddpjob.linux.names import without_dns
from ddpjob.wire import protocol
from ddpjob.wire.protocol import Check, CheckResult

_PARTNER_TIMEOUT = timedelta(seconds=60)


def main() -> None:
    check, file = protocol.decode(Check, sys.argv[1]), Path(sys.argv[2])
    index, gpus = map(int, sys.argv[3:])
    processes.die_with_parent()
    processes.set_name("ddpjob-check")
    device = torch.device("cuda", index) if gpus else torch.device("cpu")
    # Left at once, so that the agent knows which part it was if the all-reduce never ends.
    _leave(result := _multiply(check, device, gpus), file)
    if result.problem is None and check.size > 1:
        _leave(_all_reduce(check, device, index, max(1, gpus), result), file)
    os._exit(0)  # a group that has failed may hang as it is destroyed


def _multiply(check: Check, device: torch.device, gpus: int) -> CheckResult:
    torch.set_num_threads(1)  # more would wait for each other wherever cores are crowded
    try:
        if gpus and (visible := torch.cuda.device_count()) < gpus:
            raise Error(f"only {visible} of its {gpus} GPU(s) can be seen")
        if gpus:
            torch.cuda.set_device(device)
        return CheckResult(check.number, product_seconds=doctor.time_product(device))
    except doctor.WrongValue:
        return CheckResult(check.number, problem=f"its matrix product on {device} is wrong", is_wrong=True)
    except (Error, RuntimeError) as error:
        return CheckResult(check.number, problem=f"its matrix product on {device} has failed: {headline_of(error)}")


def _all_reduce(check: Check, device: torch.device, index: int, devices: int, result: CheckResult) -> CheckResult:
    """Each device pairs with the one of the same index on the other node."""
    hosts = check.rank == index == 0
    try:
        with without_dns():
            store = dist.TCPStore(check.address, check.port, None, hosts, _PARTNER_TIMEOUT, wait_for_workers=False)  # type: ignore[attr-defined]
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=dist.PrefixStore(f"device-{index}", store),  # type: ignore[attr-defined]
                rank=check.rank,
                world_size=check.size,
                timeout=_PARTNER_TIMEOUT,
            )
        try:
            result = dataclasses.replace(result, all_reduce_seconds=min(doctor.time_all_reduce(device, large=True)))
        except doctor.WrongValue:
            result = dataclasses.replace(result, link_problem="gives a wrong sum")
        store.set(f"done-{check.rank}-{index}", "")
        if hosts:  # the store ends with this process
            store.wait([f"done-{rank}-{each}" for rank in range(check.size) for each in range(devices)])
    except RuntimeError as error:
        return dataclasses.replace(result, link_problem=f"has failed: {headline_of(error)}")
    return result


def _leave(result: CheckResult, file: Path) -> None:
    unfinished = file.with_suffix(".part")
    unfinished.write_text(protocol.encode(result))
    unfinished.replace(file)
