"""Lifts torch's default timeouts for as long as the agent watches the job for hangs (`hangTimeoutSeconds`).

While one rank saves, or works inside `run.busy`, the others wait in a collective or on the process group's store. torch
would end that wait at its own timeout, however much time the script had asked for. The agent knows of such work, so it
decides instead.
"""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# Of NCCL, and of gloo, the store, Trainer and Lightning. Any other timeout is the script's own choice, and stays.
DEFAULTS = (timedelta(minutes=10), timedelta(minutes=30))
# Short enough for a count of milliseconds in 32 bits.
LIFTED = timedelta(days=14)


class Timeouts:
    def __init__(self, store: Any) -> None:
        self.are_lifted = False
        self._store = store
        self._of_store: timedelta | None = None
        # By name, since a reference would keep a destroyed group's connections open.
        self._of_backends: dict[str, timedelta] = {}

    def lift(self) -> None:
        self.are_lifted = True
        if self._store is not None and self._store.timeout in DEFAULTS:
            self._of_store = self._store.timeout
            self._store.set_timeout(LIFTED)
        for name, backend in _backends():
            if backend.options._timeout in DEFAULTS:
                self._of_backends[name] = backend.options._timeout
                backend._set_default_timeout(LIFTED)

    def put_back(self) -> None:
        """Where the hang rule stops watching. Otherwise nothing would end a deadlock there."""
        if self._of_store is not None and self._store.timeout == LIFTED:
            self._store.set_timeout(self._of_store)
        for name, backend in _backends() if self._of_backends else ():
            if name in self._of_backends and backend.options._timeout == LIFTED:
                backend._set_default_timeout(self._of_backends[name])
        self.are_lifted, self._of_store, self._of_backends = False, None, {}


def _backends() -> Iterator[tuple[str, Any]]:
    """Those of all process groups, where their timeout can be changed."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for group in groups:
        for device in group._device_types:
            backend = group._get_backend(device)
            backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
            if hasattr(backend, "_set_default_timeout") and hasattr(backend, "options"):
                yield f"{group.group_name} {device}", backend
