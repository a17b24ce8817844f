"""Carries `run.report` values to the agent, on a thread, so that a step never waits for the agent or the GPU."""

import logging
import threading
from collections.abc import Mapping
from typing import Any

import torch

from ddpjob.errors import Error
from ddpjob.training.host import Host

MAX_NAMES = 64
MAX_NAME_LENGTH = 128
_SEND_SECONDS = 0.25


class Reports:
    def __init__(self, host: Host, log: logging.Logger) -> None:
        self._host = host
        self._log = log
        self._latest: dict[str, float | torch.Tensor] = {}
        self._changed = self._dropped = False
        self._closing = threading.Event()
        self._sending = threading.Lock()
        self._thread = threading.Thread(target=self._send_regularly, name="ddpjob-reports", daemon=True)
        self._thread.start()

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name in self._latest or self._admit(name):
                self._latest[name] = _as_number(name, value)
        self._changed = True

    def flush(self) -> None:
        with self._sending:
            if self._changed and self._host.has_agent:
                self._changed = False
                values = {name: float(value) for name, value in self._latest.copy().items()}
                self._host.tell({"event": "metrics", "values": values})

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.flush()

    def _admit(self, name: str) -> bool:
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise Error(
                f"{name[:40]!r} cannot name a reported value. Use up to {MAX_NAME_LENGTH} printable characters."
            )
        if len(self._latest) >= MAX_NAMES and not self._dropped:
            self._dropped = True
            self._log.warning("run.report keeps %d names. %r and later new names are dropped", MAX_NAMES, name)
        return len(self._latest) < MAX_NAMES

    def _send_regularly(self) -> None:
        while not self._closing.wait(_SEND_SECONDS):
            self.flush()


def _as_number(name: str, value: Any) -> float | torch.Tensor:
    try:
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            return float(value.item()) if value.is_cpu else value.detach().clone()
        if not isinstance(value, str | bytes | torch.Tensor):
            return float(value)
    except (TypeError, ValueError):
        pass
    found = f"a tensor of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
    raise Error(f"run.report({name}=...) got {found}. Give it one number, for example with .mean().")
