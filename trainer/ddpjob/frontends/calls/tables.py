"""Sees a change in any cell of a table, such as counts by class. A sample would miss it, and it would not be saved."""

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
