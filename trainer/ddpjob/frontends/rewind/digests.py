"""Tells cheaply whether one of the script's values has changed, by a checksum of a sample of it: its digest.

That shows a change in place within one process, and also whether a restarted script has the same value as before.
"""

import collections
import contextlib
import itertools
import zlib
from typing import Any, NamedTuple, Protocol

import torch

from ddpjob.frontends.rewind import feeds, origins, values
from ddpjob.state import dtensors, layout, randomness, weights

# Of a container, from each end.
_SAMPLED = 32
_DEPTH = 3


class Digest(NamedTuple):
    # From a sample. It is the same in every process.
    content: int
    # torch counts a tensor's changes, also those outside the sample.
    changes: int
    has_tensors: bool


class Saved(Protocol):
    """The objects that a resume restores anyway."""

    def covers(self, item: object) -> bool: ...

    def tensors(self) -> list[torch.Tensor]: ...


class Digester:
    def __init__(self, protected: Saved) -> None:
        self._protected = protected
        self._weights = {each.data_ptr() for each in map(dtensors.local, protected.tensors()) if layout.can_hold(each)}
        self._changes, self._has_tensors = 0, False

    def digest(self, value: Any) -> Digest | None:
        """None for a value that it cannot look into, or that is protected."""
        self._changes, self._has_tensors = 0, False
        sample = None
        with contextlib.suppress(RuntimeError):  # another thread is changing it
            sample = self._sample(value, _DEPTH)
        if sample is None:
            return None
        return Digest(zlib.crc32(repr(sample).encode(errors="backslashreplace")), self._changes, self._has_tensors)

    def _sample(self, value: Any, depth: int) -> Any:
        kind = type(value)  # `isinstance` would run the code of proxies and lazy modules
        if kind in values.PLAIN:
            return [value[:4096] if kind is str else value]
        if issubclass(kind, torch.Tensor) or values.is_numpy(value):
            return self._sample_numbers(value)
        if issubclass(kind, torch.nn.Module):
            own = (each for each in weights.unwrap(value).parameters() if not self._protected.covers(each))
            return self._sample(list(own) or None, depth=1) if not self._protected.covers(value) else None
        if randomness.is_generator(value):
            return None if self._protected.covers(value) else randomness.state_of(value)
        if issubclass(kind, set | frozenset):
            return None if self._protected.covers(value) else len(value)
        if is_record(kind) and not self._protected.covers(value):
            value = getattr(value, "__dict__", {})
        elif not issubclass(kind, dict | list | tuple | collections.deque) or self._protected.covers(value):
            return None
        items = value.values() if isinstance(value, dict) else value
        ends = itertools.chain(itertools.islice(items, _SAMPLED), itertools.islice(reversed(items), _SAMPLED))
        return len(items), [self._sample(each, depth - 1) for each in itertools.islice(ends, len(items) * bool(depth))]

    def _sample_numbers(self, value: Any) -> int | None:
        if self._protected.covers(value):
            return None
        if isinstance(value, torch.Tensor):
            value = dtensors.local(value)
            if (
                value.is_meta
                or not layout.can_hold(value)
                or value.data_ptr() in self._weights
                or dtensors.is_freed(value)
            ):
                return None
            self._changes += 0 if value.is_inference() else value._version
        self._has_tensors |= value.ndim > 0
        return feeds.fingerprint(value)


def is_record(kind: type) -> bool:
    """A class of the script's own, such as a meter, whose attributes are as good as variables."""
    if issubclass(kind, type | torch.utils.data.Dataset | torch.utils.data.Sampler | torch.utils.data.DataLoader):
        return False  # the feeds find the place in the data
    return origins.is_own(kind)
