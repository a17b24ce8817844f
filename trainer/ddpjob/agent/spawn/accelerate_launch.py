"""Makes `accelerate launch` start the job's workers as one group. Left alone, it often trains separate copies.

The launcher works in one of two ways. Either it starts a single process, with ACCELERATE_USE_CPU overwritten and no
LOCAL_RANK, or it calls torchrun. In both cases we let it prepare its command and environment, and then correct them,
since only at that point has it merged its options with its config file.
"""

import functools
import itertools
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ddpjob import errors
from ddpjob.agent.spawn import hooks
from ddpjob.wire.last_words import LastWords
from ddpjob.wire.protocol import AgentConfig

_VARIABLE = "DDPJOB_ACCELERATE_LAUNCH"
MODULES = ("accelerate.commands.launch", "accelerate.commands.accelerate_cli")


@dataclass(frozen=True)
class _Job:
    nodes: int
    workers_per_node: int
    # The launcher is the job's own program. In a shell it may be a side task, such as an export on one node.
    is_direct: bool

    @property
    def workers(self) -> int:
        return self.nodes * self.workers_per_node


def environment(config: AgentConfig, program: Sequence[str], nodes: int) -> dict[str, str]:
    """For the agent. `program` is the job's module or command, with its arguments."""
    if config.framework != "pytorch" or nodes * config.workers_per_node == 1:
        return {}
    if config.entry != "command":
        return {_VARIABLE: f"{nodes} {config.workers_per_node} 1"} if config.target in MODULES else {}
    is_direct = any(
        word in MODULES or (Path(word).name, following) == ("accelerate", "launch")
        for word, following in itertools.pairwise(program)
    )
    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {
        _VARIABLE: f"{nodes} {config.workers_per_node} {is_direct:d}",
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
    }


def install() -> None:
    """In a process that may turn out to be the launcher."""
    if _VARIABLE in os.environ:
        nodes, workers_per_node, is_direct = map(int, os.environ[_VARIABLE].split())
        job = _Job(nodes, workers_per_node, bool(is_direct))
        # A shell that has set the ranks itself, or a worker that launches something, knows what it wants.
        if job.is_direct or (not _is_a_worker() and os.environ.get("WORLD_SIZE") == str(nodes)):
            hooks.after_import("accelerate.utils.launch", functools.partial(_patch, job))


def _patch(job: _Job, module: ModuleType) -> None:
    for name, mend in (
        ("prepare_simple_launcher_cmd_env", _start_the_workers),
        ("prepare_multi_gpu_env", _join_the_nodes),
        ("prepare_deepspeed_cmd_env", _join_the_nodes),
    ):
        if hasattr(module, name):
            setattr(module, name, functools.partial(mend, job, getattr(module, name)))


def _start_the_workers(job: _Job, prepare: Callable[..., Any], args: Namespace, *more: Any, **named: Any) -> Any:
    """Where the launcher would start one process."""
    os.environ.pop(_VARIABLE, None)  # what the script launches in turn is its own affair
    prepared = prepare(args, *more, **named)
    match prepared:
        case (list() as command, dict() as variables) if not getattr(args, "mpirun_hostfile", None):
            pass
        case _:
            return prepared
    is_given = "num_processes" in getattr(args, "nondefault", ())  # a config file's is likely for another machine
    asked = getattr(args, "num_processes", None) if is_given else None
    launchers = job.workers if _is_a_worker() else job.nodes
    if asked == 1 and (launchers == 1 or not job.is_direct):
        if launchers > 1 and not _is_on_cpus(variables):
            _say("has --num_processes 1, so it runs by itself. To train one model on all nodes, leave that out")
        return prepared
    if asked not in (None, job.workers):
        _say(f"has --num_processes {asked}, but the job has {job.workers} workers. They train one model")
    elif not job.is_direct:
        _say(f"joins the job's {job.workers} workers. To run a program by itself, give --num_processes 1")

    if _is_on_cpus(dict(os.environ)):
        variables["ACCELERATE_USE_CPU"] = "true"
    _restore(variables, "MASTER_ADDR", "MASTER_PORT")
    if launchers == job.workers:
        variables.setdefault("LOCAL_RANK", "0")  # without it, Accelerate forms no group on GPUs
        return command, variables
    _restore(variables, "OMP_NUM_THREADS", "KMP_AFFINITY")  # the launcher gives one process all the cores
    return [sys.executable, "-m", "torch.distributed.run", "--no-python", *command], variables


def _join_the_nodes(job: _Job, prepare: Callable[..., Any], args: Namespace, *more: Any, **named: Any) -> Any:
    """Where the launcher would call torchrun, which takes the nodes and the address from the job's PET_* variables."""
    os.environ.pop(_VARIABLE, None)
    if getattr(args, "num_machines", None) != 1:  # the user has told it how the nodes meet
        return prepare(args, *more, **named)
    if _is_a_worker():
        _fail(
            f"each of the job's {job.workers} workers runs `accelerate launch`, which would start a group of its own, "
            f"and so train a separate copy. Give {getattr(args, 'training_script', 'your program')} as the job's "
            "script or module, and leave `accelerate launch` out."
        )
    if job.nodes == 1 or "PET_MASTER_PORT" not in os.environ:
        return prepare(args, *more, **named)
    # On finding its port taken, as by node 0 on the same host, the launcher would go on without the other nodes.
    args.main_process_port = 0
    prepared = prepare(args, *more, **named)
    args.master_port, args.standalone = os.environ["PET_MASTER_PORT"], False
    return prepared


def _is_a_worker() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _is_on_cpus(variables: dict[str, str]) -> bool:
    return variables.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "t", "yes", "y", "on")


def _restore(variables: dict[str, str], *names: str) -> None:
    for name in names:
        variables.pop(name, None)
        variables.update({name: os.environ[name]} if name in os.environ else {})


def _say(text: str) -> None:
    print(f"ddpjob: accelerate launch {text}.", file=sys.stderr)


def _fail(message: str) -> None:
    """Not by raising it: the launcher may be no child of ours, and its frames would only hide the message."""
    error = errors.Error(message)
    LastWords().of_exception(error)
    sys.stderr.write(errors.describe(error))
    sys.exit(1)
