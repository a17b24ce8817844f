"""Seeds the global random generators from a run's position, such as its seed, its step and the rank.

A resumed run derives the same seeds again, so the state of these generators never needs saving.
"""

import hashlib
import random
import sys
from collections.abc import Sequence

import torch

Key = tuple[int | str, ...]


def derive(*key: int | str) -> int:
    """The same key gives the same number in every release: stored runs resume by it."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest(), "little")


def seed_host(*key: int | str) -> int:
    """Seeds the generators one by one, since `torch.manual_seed` visits every device back end."""
    number = derive(*key)
    torch.default_generator.manual_seed(number)
    random.seed(number)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(number % 2**32)
    return number


def seed_all(devices: Sequence[torch.device], *key: int | str) -> None:
    number = seed_host(*key)
    for position, device in enumerate(devices):
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(number + position)
