"""`ddpjob.load_weights`."""

import os
from typing import Any

from ddpjob.session.session import Session
from ddpjob.state import weights


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The state dict of a checkpoint's first model, on the CPU, for `model.load_state_dict`. Needs no job.

    `path` is a checkpoint's folder, an output folder (for its newest whole checkpoint), or an exported `.pt` or
    `.safetensors` file. Not collective.
    """
    if Session.active is not None:
        Session.active.wait_for_rank_0()
    return weights.read(path)
