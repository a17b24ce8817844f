"""Sorts a worker's environment variables by whether a standby can know them before the worker is forked.

Some, such as MASTER_PORT, change with each attempt, so no standby can run an import that reads them. Others, such as
RANK, stay the same for one rank, so that rank's own standby can.
"""

import os

_OF_ATTEMPT = ("MASTER_", "DDPJOB_", "TORCHELASTIC_ERROR_FILE")
_OF_RANK = ("TORCHELASTIC_", "TORCH_NCCL_", "TORCH_FR_", "ROLE_", "GROUP_")
_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
FROM_TORCHRUN = (*_PLACE, "MASTER_ADDR", "MASTER_PORT")
_get = type(os.environ).__getitem__


def is_of_attempt(name: str) -> bool:
    return name.startswith(_OF_ATTEMPT)


def is_of_rank(name: str) -> bool:
    """Only a worker has it, and it stays the same while the node keeps its place in the job."""
    return name in _PLACE or name.startswith(_OF_RANK)


def peek(name: str) -> str | None:
    """Without counting as a read."""
    try:
        return _get(os.environ, name)
    except KeyError:
        return None
