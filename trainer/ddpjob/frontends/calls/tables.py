"""Detects a change in any cell of a small list, dict or NumPy array, such as a callback's counts by class.

The usual check for changes reads only a sample of a container. It could miss a single cell, and the change would then
not be saved.
"""

import collections
import zlib
from typing import Any

from ddpjob.frontends.rewind import values
from ddpjob.frontends.rewind.digests import Digester

# A larger one is taken for data, and only sampled.
_MOST_ITEMS, _MOST_BYTES = 2**16, 2**20


class TableDigester(Digester):
    def _sample(self, value: Any, depth: int) -> Any:
        if values.is_numpy(value) and value.nbytes <= _MOST_BYTES:
            self._changes += zlib.crc32(value.tobytes())
        elif issubclass(type(value), dict | list | collections.deque) and len(value) <= _MOST_ITEMS:
            items = tuple(value.values() if isinstance(value, dict) else value)
            if values.PLAIN.issuperset(map(type, items)):
                self._changes += hash(items)
        return super()._sample(value, depth)
