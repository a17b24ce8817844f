"""Checks that all nodes see the same output folder.

Every node writes its own shards. So unless the job uses a bucket, a checkpoint is complete only in a shared folder.
"""

import contextlib
import os
from pathlib import Path

from ddpjob.session.group import Group


def problem(group: Group, folder: Path) -> str | None:
    """Collective."""
    if group.size == group.local_size:
        return None

    def leave_probe() -> str | None:
        with contextlib.suppress(OSError):  # the first commit says what is wrong
            (probe := folder / f".probe-{os.urandom(4).hex()}").touch()
            return probe.name
        return None

    if (name := group.decide(0, leave_probe)) is None:
        return None
    sees_it = group.exchange((folder / name).exists())
    if group.is_main:
        (folder / name).unlink(missing_ok=True)
    if all(sees_it):
        return None
    return (
        f"rank {sees_it.index(False)} has another folder at {folder} than rank 0, so no sharded checkpoint can be "
        "whole and only snapshots protect this job. Give it a volume that all nodes share, or a bucket"
    )
