"""A leaf stands for a stored tensor that has not been read yet.

With leaves, a rank can load a state one tensor at a time, and keep only the block that it needs. It never holds more
than one whole tensor for that.
"""

import abc
from collections.abc import Callable
from typing import Any

import torch

from ddpjob.state import dtensors, trees


class Leaf(abc.ABC):
    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, torch.Size(shape)
        # This very rank has stored it as a plain tensor, whatever its parameter is.
        self.stays_plain = False

    @abc.abstractmethod
    def fill(self, target: torch.Tensor) -> torch.Tensor:
        """Gives `target`, which may be a DTensor, its block. Returns it."""

    @abc.abstractmethod
    def skip(self) -> None:
        """In place of `fill`, on a rank that needs none of it."""

    def whole(self) -> torch.Tensor:
        return self.fill(torch.empty(self.shape, dtype=self.dtype, device="cpu"))


class Fetched(Leaf):
    """One that comes whole. If `fetch` is collective, all ranks must take the same leaves in the same order."""

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...], fetch: Callable[[], torch.Tensor]) -> None:
        super().__init__(dtype, shape)
        self._fetch = fetch

    def fill(self, target: torch.Tensor) -> torch.Tensor:
        return dtensors.take_part(target, self._fetch())

    def skip(self) -> None:
        self._fetch()


def each_leaf(outline: Any, read: Callable[[Leaf], Any] = Leaf.whole) -> Any:
    """An outline is a state with leaves in the place of its tensors. This gives the state."""
    return trees.map_values(outline, lambda value: read(value) if isinstance(value, Leaf) else value)
