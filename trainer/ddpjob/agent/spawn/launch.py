"""Builds the environment variables and the torchrun command for an attempt.

torchrun meets the other nodes, hosts the store and works out each rank's environment. But for each rank it starts only
a placeholder, a tiny process that calls the agent and waits. The agent then has the real worker forked, with the
placeholder's environment. So a worker gets exactly what that version of torchrun would give it, and repeats no import.
"""

import os
import pwd
import sys
from pathlib import Path

from ddpjob.agent.output import say
from ddpjob.agent.setup import network
from ddpjob.agent.spawn import hooks, tf_config
from ddpjob.wire.channel import SOCKET_VARIABLE, address_of, frame
from ddpjob.wire.messages import Placeholder
from ddpjob.wire.protocol import AgentConfig, Assignment
from ddpjob.wire.settings import JobSettings


def node_environment(config: AgentConfig, socket_name: str, address: str) -> dict[str, str]:
    """What holds for every attempt, and so can be set before torch is imported."""
    environment = {**os.environ, SOCKET_VARIABLE: socket_name, "PYTHONUNBUFFERED": "1"}
    environment |= network.interface_variables(address, environment)
    environment.setdefault("PYTHONBREAKPOINT", "ddpjob.debugger.set_trace")
    if config.workers_per_node > 1 and config.entry != "command":
        environment.setdefault("OMP_NUM_THREADS", "1")  # torchrun's default, which would come after the import
    if config.observes:
        environment.setdefault("PYTHONHASHSEED", "0")  # or a set of strings has another order on a replaced node
    if config.gpus_per_node:
        # End the worker when a collective fails. With torchrun's 1, torch first aborts the collective, and the
        # optimizer's queued kernels then run over gradients that are half summed.
        environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")
    else:
        environment.setdefault("ACCELERATE_USE_CPU", "true")  # or Accelerate trains separate copies, in silence
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        environment.setdefault("USER", "ddpjob")  # torch names its cache after the user
    return environment


def attempt_environment(config: AgentConfig, attempt: int, assignment: Assignment) -> dict[str, str]:
    # Only a script that resumes needs its first start again. Any other would repeat its first draws after each fault.
    seed = hooks.derive_seed(config.job_uid, 1 if assignment.furthest_step else attempt)
    settings = JobSettings(
        output_dir=config.output_dir,
        output_uri=config.output_uri,
        init_from=config.init_from,
        attempt=attempt,
        gpus_per_node=config.gpus_per_node,
        full_nodes=assignment.full_nodes,
        min_nodes=assignment.min_nodes,
        furthest_step=assignment.furthest_step,
        recent_faults=assignment.recent_faults,
        recent_seconds=assignment.recent_seconds,
        checkpoint_every_seconds=config.every_seconds,
        checkpoint_every_steps=config.every_steps,
        checkpoint_keep=config.keep,
        seed=seed if config.observes else None,
        from_step=config.from_step,
        job_id=config.job_uid[:8] if config.from_step else None,
    )
    if config.from_step and not config.observes and attempt == 1 and assignment.node_rank == 0:
        say(f"the job goes back to step {config.from_step} only if its program calls ddpjob.protect or ddpjob.init")
    environment = {**settings.as_environment(), "DDPJOB_NODE_IPS": ",".join(assignment.addresses)}
    if config.framework == "tensorflow":
        return environment | tf_config.environment(assignment)
    return environment | (_command_environment(config, assignment) if config.entry == "command" else {})


def _command_environment(config: AgentConfig, assignment: Assignment) -> dict[str, str]:
    """With these, both `python train.py` and a bare `torchrun train.py` join the other nodes."""
    master = {"MASTER_ADDR": assignment.addresses[0], "MASTER_PORT": str(assignment.master_port)}
    nodes, rank = str(len(assignment.addresses)), str(assignment.node_rank)
    options = {**master, "NNODES": nodes, "NODE_RANK": rank, "NPROC_PER_NODE": str(config.workers_per_node)}
    return {**master, "WORLD_SIZE": nodes, "RANK": rank, **{f"PET_{name}": value for name, value in options.items()}}


def torchrun_arguments(config: AgentConfig, assignment: Assignment, socket_name: str, log_dir: Path) -> list[str]:
    placeholder = (
        "import _socket; s = _socket.socket(_socket.AF_UNIX); "
        f"s.connect({address_of(socket_name)!r}); s.send({frame(Placeholder())!r}); s.recv(1)"
    )
    master = assignment.addresses[0]
    return [
        f"--nnodes={len(assignment.addresses)}",
        f"--node-rank={assignment.node_rank}",
        f"--nproc-per-node={config.workers_per_node}",
        "--rdzv-backend=static",
        f"--rdzv-endpoint={f'[{master}]' if ':' in master else master}:{assignment.master_port}",
        f"--rdzv-id={config.job}",
        "--max-restarts=0",
        "--monitor-interval=3600",  # the agent does the watching
        f"--log-dir={log_dir}",
        "--no-python",
        *(sys.executable, "-I", "-S", "-c", placeholder),
    ]


def environment_of(pid: int) -> dict[str, str]:
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}
