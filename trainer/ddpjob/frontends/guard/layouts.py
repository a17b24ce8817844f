"""Finds out whether each rank holds a whole copy of the protected models and optimizers, or only a part of them.

A script that uses FSDP, ZeRO or a pipeline does not tell `ddpjob.protect` so, and its state must be saved differently.
"""

import sys
import zlib

from ddpjob.frontends.guard import census
from ddpjob.frontends.guard.objects import Protected
from ddpjob.session.group import Group
from ddpjob.state import weights
from ddpjob.state.shards import pieces


def is_sharded(protected: Protected, group: Group) -> bool:
    """Collective. In a pipeline the ranks hold different modules, which may even have the same names and shapes."""
    has_shards = pieces.is_sharded([*protected.models, *protected.optimizers]) or _has_pipeline_stage()
    shapes = [{name: each.shape for name, each in weights.own_parameters(model).items()} for model in protected.models]
    ranks = group.exchange((has_shards, zlib.crc32(repr(shapes).encode())))
    return any(theirs for theirs, _ in ranks) or len(set(ranks)) > 1


def _has_pipeline_stage() -> bool:
    stage = getattr(sys.modules.get("torch.distributed.pipelining.stage"), "_PipelineStageBase", None)
    return stage is not None and bool(census.find_all(lambda kind: issubclass(kind, stage)))
