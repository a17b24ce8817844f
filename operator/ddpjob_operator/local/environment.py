"""Builds the environment of a local run's agents, from this process's own variables and the job's `env`."""

import os
import sys
from pathlib import Path

from ddpjob_operator.errors import Error
from ddpjob_operator.spec.job import JobSpec
from ddpjob_operator.spec.kubernetes import REFERENCE


def environment_for(spec: JobSpec) -> dict[str, str]:
    own: dict[str, str] = {}
    for variable in spec.env:
        if variable.value_from is None:
            own[variable.name] = REFERENCE.sub(
                lambda found: "$" if found[1] is None else own.get(found[1], found[0]),
                variable.value or "",
            )
        elif variable.name in os.environ:
            own[variable.name] = os.environ[variable.name]
        else:
            raise Error(f"env {variable.name} has valueFrom, which needs a cluster. Export it in your shell instead")
    # So that `command: [torchrun, ...]` is found in a virtual environment that was not activated.
    environment = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:{Path(sys.executable).parent}", **own}
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        environment.setdefault(name, "lo")
    if spec.nodes > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")  # the nodes share this machine's cores
    return environment
