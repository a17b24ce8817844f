"""Detects ranks that have called different layers of a sharded model, which FSDP does not notice.

FSDP pairs the ranks' collectives by their order alone. If two ranks call different layers of one size, it mixes up
those layers' weights and gradients without an error. So each rank keeps a checksum of the layers that it has called,
its course. The ranks compare these only before they save, so a step needs no extra collective.
"""

import zlib

MISMATCH = (
    "the ranks have called different layers, or used different parameters, in a step up to {step}, and FSDP has mixed "
    "those up. No checkpoint holds that state. Let every rank run all layers, and multiply what it does not need by 0. "
    "Or draw such a choice from a generator that is seeded alike on all ranks"
)


class Course:
    def __init__(self) -> None:
        self.digest = 0

    def note_call(self, unit: int) -> None:
        self.digest = zlib.crc32(f"{self.digest} {unit}".encode())

    def note_gradient(self, name: str, *_: object) -> None:
        """Their order within a backward pass does not matter."""
        self.digest += zlib.crc32(name.encode())
