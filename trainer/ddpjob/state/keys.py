"""The keys under which a run's objects are stored, such as "model 0": a kind, and then a number or a name."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    """The values are stored in checkpoints."""

    MODEL = "model"
    OPTIMIZER = "optimizer"
    SCHEDULER = "scheduler"
    LOADER = "loader"
    SCALER = "scaler"
    REGISTERED = "registered"
    HOGWILD = "hogwild"
    BUCKETS = "buckets"
    BUFFERS = "buffers"
    # Under `ddpjob.init`: what leads a resume back into its epoch, and the script's own random generators.
    EPOCH = "epoch"
    GENERATORS = "generators"
    # One of the script's small objects under `ddpjob.protect`, and what the guard itself remembers.
    OBJECT = "object"
    GUARD = "guard"
    # One rank's state of a replicated object that has turned out to differ. Its name is that object's key.
    APART = "apart"

    @property
    def is_per_rank(self) -> bool:
        """Each rank has its own. All other kinds are replicated: equal on all ranks, and stored once."""
        return self in (Kind.BUFFERS, Kind.GENERATORS, Kind.OBJECT, Kind.GUARD, Kind.APART)


class Key(NamedTuple):
    kind: Kind
    name: str

    def __str__(self) -> str:
        """As in a checkpoint, such as "model 0"."""
        return f"{self.kind.value} {self.name}"

    @property
    def prefix(self) -> str:
        """How the stored names of the object's tensors begin."""
        return str(self).replace(" ", ".")

    @classmethod
    def parse(cls, text: str) -> "Key":
        """Raises ValueError."""
        kind, _, name = text.partition(" ")
        return cls(Kind(kind), name)


FIRST_MODEL = Key(Kind.MODEL, "0")
